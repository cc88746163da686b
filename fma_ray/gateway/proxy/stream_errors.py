"""This module finds errors in an engine's response, so that the request is recorded as failed.

A stream's status cannot show an error, because it was sent as 200 before anything went wrong. A
model's own text cannot match the patterns here, because JSON escapes its line breaks and quotes.
"""

import json
import re

from fma_ray.errors import HTTP_STATUS, FmaError

# The Anthropic and Responses streams name their events. The others send OpenAI's error object.
_ERROR_EVENT = re.compile(
    rb"\n(?:event: ?(?:error|response\.failed)[\r\n]"
    rb'|data: ?\{ ?"(?:error": ?["{]|(?:type|object)": ?"(?:error|response\.failed)"))'
)
_ERROR_FINISH = re.compile(rb'"finish_reason": ?"(?:error|ERROR)"')  # Cohere uses upper case.
_OVERLAP_BYTES = 40  # This is longer than any match.
_CODE = re.compile(rb'"code": ?"([a-z_]{1,40})"')
_CODES = {404: "not_found", 413: "body_too_large", 429: "queue_full", 503: "unavailable"}
_MAX_MESSAGE_CHARS = 4000  # vLLM's error for an invalid field may quote the whole request.


class ErrorScanner:
    """Searches a stream of server-sent events, however it is cut into chunks."""

    def __init__(self) -> None:
        self._tail = b"\n"

    def feed(self, chunk: bytes) -> bool:
        """Return whether `chunk` holds an error, or completes one that began in earlier chunks."""
        text = self._tail + chunk
        self._tail = text[-_OVERLAP_BYTES:]
        return bool(_ERROR_EVENT.search(text) or _ERROR_FINISH.search(text))


def error_code(chunk: bytes) -> str | None:
    """Return the code of fma-ray's own error in an event or a body, if it holds one."""
    found = _CODE.search(chunk)
    return found[1].decode() if found and found[1].decode() in HTTP_STATUS else None


def error_in_place_of_stream(status: int, body: bytes) -> FmaError:
    """Return the error for a stream that has begun, and whose engine has given a whole response."""
    if status < 400:
        message = "The model's engine answered without a stream. Send the request without `stream`."
        return FmaError("engine_failed", message)
    code = error_code(body) or _CODES.get(status)
    code = code or ("invalid_request" if status < 500 else "engine_failed")
    return FmaError(code, _message(body)[:_MAX_MESSAGE_CHARS] or f"The engine answered {status}.")


def _message(body: bytes) -> str:
    """Return the message of an error in OpenAI's, Anthropic's or Cohere's form, else the body."""
    text = body.decode(errors="replace")
    try:
        error = json.loads(text)
    except (ValueError, RecursionError):
        return text
    for key in ("error", "message"):
        if isinstance(error, dict):
            error = error.get(key, error)
    return error if isinstance(error, str) else text
