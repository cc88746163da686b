"""Passing an engine's reply to the client, and noting how that went."""

import time

import aiohttp

from fma_ray import asgi
from fma_ray.errors import FmaError
from fma_ray.gateway.stream_errors import ErrorScanner
from fma_ray.protocol.engine import StartKind

PER_HOP = {b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade"}
# Serve adds the last three itself.
_NOT_SENT_BACK = PER_HOP | {b"date", b"server", b"x-request-id"}
_CORS = b"access-control-"  # The gateway decides that. vLLM would allow every origin.
_UNBUFFERED = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


def outcome_of(status: int) -> str:
    if status == 429:
        return "queue_full"
    return "ok" if status < 400 else "rejected" if status < 500 else "failed"


class Relay:
    def __init__(self, send: asgi.Send, path: str) -> None:
        self.outcome = "cancelled"
        self.is_stream = False
        self.first_byte_s: float | None = None
        self._send, self._path = send, path
        self._began_s = time.monotonic()
        self._start, self._waited_s = StartKind.AWAKE, 0.0

    @property
    def has_begun(self) -> bool:
        return self.first_byte_s is not None

    def waited(self, seconds: float, start: StartKind = StartKind.AWAKE) -> None:
        self._waited_s += seconds
        self._start = self._start if start == StartKind.AWAKE else start

    async def copy(self, reply: aiohttp.ClientResponse) -> None:
        """Nothing is sent until some of the body has come, so that until then a retry is safe."""
        send, waited_ms = self._send, round(self._waited_s * 1000)
        headers = [(b"x-fma-start", self._start.encode()), (b"x-fma-wait-ms", b"%d" % waited_ms)]
        received = ((name.lower(), value) for name, value in reply.raw_headers)
        headers += [h for h in received if not (h[0] in _NOT_SENT_BACK or h[0].startswith(_CORS))]
        self.is_stream = asgi.header(headers, b"content-type").startswith(asgi.EVENT_STREAM)
        if self.is_stream:
            headers = list(dict(headers + _UNBUFFERED).items())
        chunk = await (reply.content.readany() if self.is_stream else reply.read())
        self.first_byte_s = time.monotonic() - self._began_s
        await asgi.send_head(send, reply.status, headers)
        errors = ErrorScanner()
        while self.is_stream and chunk:
            # Clients leave at an error and at [DONE], without waiting for the end.
            if errors.feed(chunk):
                self.outcome = "failed"
            elif self.outcome != "failed" and chunk.endswith(b"data: [DONE]\n\n"):
                self.outcome = outcome_of(reply.status)
            await asgi.send_chunk(send, chunk)
            chunk = await reply.content.readany()
        if self.outcome != "failed":
            self.outcome = outcome_of(reply.status)
        await asgi.send_chunk(send, chunk, last=True)

    async def break_off(self) -> None:
        """A reply that is no stream falls short of its length, which its client will notice."""
        self.outcome = "failed"
        if self.is_stream:
            error = FmaError("engine_failed", "The engine ended in the middle of its reply.")
            await asgi.end_stream_with_error(self._send, error, self._path)
