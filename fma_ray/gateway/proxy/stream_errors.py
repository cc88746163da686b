"""This module finds error events in a stream, so that the metrics count the request as failed.

A stream's status cannot show an error, because it was sent as 200 before anything went wrong. A
model's own text cannot match the patterns here, because JSON escapes its line breaks and quotes.
"""

import re

# The Anthropic and Responses streams name their events. The others send OpenAI's error object.
_ERROR_EVENT = re.compile(
    rb"\n(?:event: ?(?:error|response\.failed)[\r\n]"
    rb'|data: ?\{ ?"(?:error": ?["{]|(?:type|object)": ?"(?:error|response\.failed)"))'
)
_ERROR_FINISH = re.compile(rb'"finish_reason": ?"(?:error|ERROR)"')  # Cohere uses upper case.
_OVERLAP_BYTES = 40  # This is longer than any match.


class ErrorScanner:
    """Searches a stream of server-sent events, however it is cut into chunks."""

    def __init__(self) -> None:
        self._tail = b"\n"

    def feed(self, chunk: bytes) -> bool:
        """Return whether `chunk` holds an error, or completes one that began in earlier chunks."""
        text = self._tail + chunk
        self._tail = text[-_OVERLAP_BYTES:]
        return bool(_ERROR_EVENT.search(text) or _ERROR_FINISH.search(text))
