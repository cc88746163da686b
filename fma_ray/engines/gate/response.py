"""One request's response on its way out, to which the gate may add comments or an error."""

import asyncio
import time
from collections.abc import Callable

from fma_ray import asgi
from fma_ray.errors import FmaError
from fma_ray.protocol.engine_http import PAUSE_COMMENT

_COMMENT_INTERVAL_S = 3.0
_EVENT_ENDS = (b"\n\n", b"\r\n\r\n")


class TrackedResponse:
    """A wrapper for `send` that knows how far the response has got.

    It calls `on_sent` whenever the connection has taken a piece of the body.
    """

    def __init__(self, send: asgi.Send, on_sent: Callable[[], None]) -> None:
        self.is_blocked = False  # Whether the engine is waiting for the client to read.
        self._send = send
        self._on_sent = on_sent
        self._content_type: bytes | None = None  # None until the headers have been sent.
        self._is_complete = False
        self._is_between_events = True
        self._comment: asyncio.Task[None] | None = None
        self._next_comment_s = 0.0

    async def send(self, message: asgi.Message) -> None:
        if self._comment:
            self.drop_comment()
        self.is_blocked = True
        try:
            await self._send(message)
        finally:
            self.is_blocked = False
        if message["type"] == "http.response.start":
            self._content_type = asgi.header(message.get("headers", ()), b"content-type")
            return
        self._is_complete = not message.get("more_body")
        if body := message.get("body"):
            self._is_between_events = bytes(body[-4:]).endswith(_EVENT_ENDS)
            self._on_sent()

    def keep_alive(self, *, at_once: bool = False) -> None:
        """Send a comment if one is due, and the response is a stream that is between two events.

        A task sends it, because the client may not be reading.
        """
        is_due = at_once or time.monotonic() >= self._next_comment_s
        if is_due and self._is_open_stream() and self._is_between_events and not self.is_blocked:
            self.drop_comment()
            self._comment = asyncio.create_task(self._send_comment())

    def drop_comment(self) -> None:
        """Give up a comment that has yet to be sent, so that it cannot land inside what follows."""
        if self._comment:
            self._comment.cancel()
            self._comment = None

    async def fail(self, error: FmaError, path: str, headers: asgi.Headers) -> None:
        """Send `error` as the response, or as the last event of a stream that has begun.

        Any other response that has begun has no place for an error, and is left unfinished.
        """
        if self._content_type is None:
            await asgi.send_error(self._send, error, headers)
        elif self._is_open_stream():
            await asgi.end_stream_with_error(self._send, error, path)

    def _is_open_stream(self) -> bool:
        return (self._content_type or b"").startswith(asgi.EVENT_STREAM) and not self._is_complete

    async def _send_comment(self) -> None:
        await asgi.send_chunk(self._send, PAUSE_COMMENT)
        self._next_comment_s = time.monotonic() + _COMMENT_INTERVAL_S
