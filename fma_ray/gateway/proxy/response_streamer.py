"""The response streamer sends an engine's response to the client, and records how that went."""

import re

import aiohttp

from fma_ray import asgi, engine_proxy
from fma_ray.gateway.proxy.request_trace import RequestTrace
from fma_ray.gateway.proxy.stream_errors import ErrorScanner
from fma_ray.protocol.engine_http import PAUSE_COMMENT, QUEUED_HEADER
from fma_ray.protocol.request_metrics import RequestOutcome
from fma_ray.protocol.request_record import WaitCause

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


class ResponseStreamer:
    """The client's side of one inference request, across all attempts to send it to an engine."""

    def __init__(self, send: asgi.Send, trace: RequestTrace) -> None:
        self.trace = trace
        self.has_begun = False  # Once the client has been sent anything, a retry is impossible.
        self._send = send

    async def send_response(self, response: aiohttp.ClientResponse) -> None:
        """Send the engine's response to the client.

        Nothing is sent until a stream's first event or comment, or all of any other body, has
        arrived. Until then a retry is safe.
        """
        headers = self._headers_for(response)
        trace = self.trace
        trace.is_stream = asgi.header(headers, b"content-type").startswith(asgi.EVENT_STREAM)
        if trace.is_stream:
            await self._send_stream(response, list((dict(headers) | _UNBUFFERED).items()))
            return
        body = await response.read()
        if response.status < 400:
            trace.first_token_s = trace.elapsed_s
        self.has_begun = True
        await asgi.send_head(self._send, response.status, headers)
        trace.end(response.status)
        await asgi.send_chunk(self._send, body, last=True)

    async def end_broken_response(self) -> None:
        """End a response whose engine has died part of the way through it.

        A stream gets an error event. Any other response falls short of its Content-Length, which
        its client will notice.
        """
        self.trace.end(502, "engine_failed")
        if self.trace.is_stream:
            event = engine_proxy.broken_stream_event(self.trace.path)
            await asgi.send_chunk(self._send, event, last=True)

    def _headers_for(self, response: aiohttp.ClientResponse) -> list[tuple[bytes, bytes]]:
        queued = _MILLISECONDS.fullmatch(response.headers.get(QUEUED_HEADER, ""))
        waits = self.trace.waits
        if queued:
            waits.add(WaitCause.ENGINE, int(queued[0]) / 1000)
        headers = [
            (b"x-fma-start", waits.start.encode()),
            (b"x-fma-wait-ms", b"%d" % waits.total_ms()),
        ]
        for raw_name, value in response.raw_headers:
            name = raw_name.lower()
            if name not in _NOT_RETURNED and not name.startswith(_CORS_PREFIX):
                headers.append((name, value))
        return headers

    async def _send_stream(self, response: aiohttp.ClientResponse, headers: asgi.Headers) -> None:
        scanner, trace = ErrorScanner(), self.trace

        async def send_events(chunk: bytes) -> None:
            if trace.first_token_s is None and chunk.replace(PAUSE_COMMENT, b""):
                trace.first_token_s = trace.elapsed_s
            # Clients leave at an error or at [DONE] without waiting for the stream's end, so the
            # outcome is set before the chunk is sent.
            if scanner.feed(chunk):
                trace.end(500)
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
        if self.trace.outcome != RequestOutcome.FAILED:
            self.trace.end(status)
