"""What the gateway and the gate share for /v1/realtime, vLLM's WebSocket for transcription."""

import json
from contextlib import suppress

from fma_ray import asgi
from fma_ray.protocol import sse

REALTIME_PATH = "/v1/realtime"
# A switch or a drain leaves a new session this long to begin. Its client may have waited.
FIRST_UTTERANCE_S = 5.0
# Quotes within a JSON string are escaped, so no event's text can match these.
PART_OF_UTTERANCE = '"input_audio_buffer.'
END_OF_UTTERANCE = '"transcription.done"'

_POLICY_VIOLATION = 1008
_INTERNAL_ERROR = 1011


class ErrorTranslator:
    """A wrapper for a WebSocket's `send` that also takes an HTTP error, at any time.

    Before the handshake the error is its answer. Afterwards it becomes an `error` event in vLLM's
    form, and closes the WebSocket. So the code that refuses a request can refuse a session too.
    """

    def __init__(self, send: asgi.Send) -> None:
        self._send = send
        self._is_accepted = False
        self._is_closed = False
        self._status = 500

    async def __call__(self, message: asgi.Message) -> None:
        kind = message["type"]
        if self._is_closed:
            return
        if not kind.startswith("http."):
            self._is_accepted |= kind == "websocket.accept"
            self._is_closed = kind == "websocket.close"
            await self._send(message)
        elif not self._is_accepted:
            await self._send({**message, "type": f"websocket.{kind}"})
        elif kind == "http.response.start":
            self._status = message["status"]
        else:  # This is the error's body, or the last event of what was taken for a stream.
            body = message["body"]
            await self._close_with(json.loads(sse.data_of(body) or body)["error"])

    async def _close_with(self, error: dict[str, str]) -> None:
        self._is_closed = True
        event = {"type": "error", "error": error["message"], "code": error["code"]}
        code = _POLICY_VIOLATION if self._status < 500 else _INTERNAL_ERROR
        with suppress(OSError):  # The peer may have left.
            await self._send({"type": "websocket.send", "text": json.dumps(event)})
            await self._send({"type": "websocket.close", "code": code, "reason": error["code"]})
