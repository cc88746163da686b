"""The response streamer sends an engine's response to the client, and records how that went."""

import re
import time

import aiohttp

from fma_ray import asgi, engine_proxy
from fma_ray.gateway.proxy.stream_errors import ErrorScanner
from fma_ray.protocol.engine import StartKind
from fma_ray.protocol.engine_http import PAUSE_COMMENT, QUEUED_HEADER
from fma_ray.protocol.request_metrics import RequestOutcome

# Serve adds the last three headers itself.
_NOT_RETURNED = {
    name.encode() for name in (*engine_proxy.NOT_RETURNED, "date", "server", "x-request-id")
}
# The gateway writes its own CORS headers. Those of vLLM would allow every origin.
_CORS_PREFIX = b"access-control-"
# These headers tell caches and reverse proxies, such as nginx, not to buffer a stream.
_UNBUFFERED = {b"cache-control": b"no-cache", b"x-accel-buffering": b"no"}
_DONE_EVENT = b"data: [DONE]\n\n"
_MILLISECONDS = re.compile(r"[0-9]{1,12}")


def outcome_of(status: int) -> RequestOutcome:
    """Return the outcome of a request whose response had this HTTP status."""
    if status < 400:
        return RequestOutcome.OK
    if status == 429:
        return RequestOutcome.QUEUE_FULL
    return RequestOutcome.REJECTED if status < 500 else RequestOutcome.FAILED


class ResponseStreamer:
    """The client's side of one inference request, across all attempts to send it to an engine."""

    def __init__(self, send: asgi.Send, path: str) -> None:
        self.outcome = RequestOutcome.CANCELLED  # This stands if the client leaves early.
        self.is_stream = False
        self.has_begun = False  # Once the client has been sent anything, a retry is impossible.
        # This is counted from the request's arrival. A paused stream's comments are left out.
        self.first_byte_s: float | None = None
        self._send = send
        self._path = path
        self._arrived_s = time.monotonic()
        self._start_kind = StartKind.AWAKE
        self._waited_s = 0.0

    def add_wait(self, seconds: float, start_kind: StartKind = StartKind.AWAKE) -> None:
        """Record a wait for an engine, for the x-fma-wait-ms and x-fma-start headers."""
        self._waited_s += seconds
        if start_kind != StartKind.AWAKE:
            self._start_kind = start_kind

    async def send_response(self, response: aiohttp.ClientResponse) -> None:
        """Send the engine's response to the client.

        Nothing is sent until a stream's first event or comment, or all of any other body, has
        arrived. Until then a retry is safe.
        """
        headers = self._headers_for(response)
        self.is_stream = asgi.header(headers, b"content-type").startswith(asgi.EVENT_STREAM)
        if self.is_stream:
            await self._send_stream(response, list((dict(headers) | _UNBUFFERED).items()))
            return
        body = await response.read()
        self.first_byte_s = time.monotonic() - self._arrived_s
        self.has_begun = True
        await asgi.send_head(self._send, response.status, headers)
        self.outcome = outcome_of(response.status)
        await asgi.send_chunk(self._send, body, last=True)

    async def end_broken_response(self) -> None:
        """End a response whose engine has died part of the way through it.

        A stream gets an error event. Any other response falls short of its Content-Length, which
        its client will notice.
        """
        self.outcome = RequestOutcome.FAILED
        if self.is_stream:
            event = engine_proxy.broken_stream_event(self._path)
            await asgi.send_chunk(self._send, event, last=True)

    def _headers_for(self, response: aiohttp.ClientResponse) -> list[tuple[bytes, bytes]]:
        queued = _MILLISECONDS.fullmatch(response.headers.get(QUEUED_HEADER, ""))
        waited_ms = round(self._waited_s * 1000) + (int(queued[0]) if queued else 0)
        headers = [
            (b"x-fma-start", self._start_kind.encode()),
            (b"x-fma-wait-ms", b"%d" % waited_ms),
        ]
        for raw_name, value in response.raw_headers:
            name = raw_name.lower()
            if name not in _NOT_RETURNED and not name.startswith(_CORS_PREFIX):
                headers.append((name, value))
        return headers

    async def _send_stream(self, response: aiohttp.ClientResponse, headers: asgi.Headers) -> None:
        scanner = ErrorScanner()

        async def send_events(chunk: bytes) -> None:
            if self.first_byte_s is None and chunk.replace(PAUSE_COMMENT, b""):
                self.first_byte_s = time.monotonic() - self._arrived_s
            # Clients leave at an error or at [DONE] without waiting for the stream's end, so the
            # outcome is set before the chunk is sent.
            if scanner.feed(chunk):
                self.outcome = RequestOutcome.FAILED
            elif chunk.endswith(_DONE_EVENT):
                self._mark_complete(response.status)
            await self._send({"type": "http.response.body", "body": chunk, "more_body": True})

        first_chunk = await response.content.readany()
        self.has_begun = True
        await asgi.send_head(self._send, response.status, headers)
        if first_chunk:
            await send_events(first_chunk)
            await engine_proxy.copy_body(response, send_events)
        self._mark_complete(response.status)
        await asgi.send_chunk(self._send, b"", last=True)

    def _mark_complete(self, status: int) -> None:
        if self.outcome != RequestOutcome.FAILED:
            self.outcome = outcome_of(status)
