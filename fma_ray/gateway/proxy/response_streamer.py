"""The response streamer sends an engine's response to the client, and records how that went."""

import re

from fma_ray import asgi, engine_proxy
from fma_ray.errors import HTTP_STATUS
from fma_ray.gateway.proxy import stream_errors
from fma_ray.gateway.proxy.engine_connections import EngineConnection
from fma_ray.gateway.proxy.request_trace import RequestTrace
from fma_ray.gateway.proxy.usage_reader import UsageReader
from fma_ray.gateway.proxy.wait_comments import UNBUFFERED, WaitComments, wait_headers
from fma_ray.protocol.engine_http import PAUSE_COMMENT, QUEUED_HEADER
from fma_ray.protocol.request_metrics import RequestOutcome
from fma_ray.protocol.waits import WaitCause

# The gateway's server adds the last three headers itself.
_NOT_RETURNED = {
    name.encode() for name in (*engine_proxy.NOT_RETURNED, "date", "server", "x-request-id")
}
# The gateway writes its own CORS headers. Those of vLLM would allow every origin.
_CORS_PREFIX = b"access-control-"
_DONE_EVENT = b"data: [DONE]\n\n"
# These routes name their last event instead. A model's own text cannot hold the line break.
_LAST_EVENTS = {
    "/v1/messages": b"event: message_stop\n",
    "/v1/responses": b"event: response.completed\n",
}
_QUEUED_HEADER = QUEUED_HEADER.encode()
_MILLISECONDS = re.compile(rb"[0-9]{1,12}")


class ResponseStreamer:
    """The client's side of one inference request, across all attempts to send it to an engine."""

    def __init__(self, send: asgi.Send, trace: RequestTrace, comments: WaitComments) -> None:
        self.trace = trace
        # Once the client has been sent anything of an engine's, a retry is impossible.
        self.has_begun = False
        self._send = send
        self._comments = comments

    async def send_response(self, response: EngineConnection, usage: UsageReader) -> None:
        """Send the engine's response to the client.

        Nothing of it is sent until a stream's first event or comment, or all of any other body,
        has arrived. Until then a retry is safe.
        """
        received = dict(response.headers)
        usage.read_headers(received)
        if (queued_ms := received.get(_QUEUED_HEADER)) and _MILLISECONDS.fullmatch(queued_ms):
            self.trace.waits.add(WaitCause.ENGINE, int(queued_ms) / 1000)
        headers = self._headers_for(response)
        if received.get(b"content-type", b"").startswith(asgi.EVENT_STREAM):
            self.trace.is_stream = True
            await self._send_stream(response, list((dict(headers) | UNBUFFERED).items()), usage)
        else:
            await self._send_whole(response.status, headers, await response.read())

    async def end_broken_response(self) -> None:
        """End a response whose engine has died part of the way through it.

        A stream gets an error event. Any other response falls short of its Content-Length, which
        its client will notice.
        """
        self.trace.end(HTTP_STATUS["engine_failed"], "engine_failed")
        if self.trace.is_stream:
            event = engine_proxy.broken_stream_event(self.trace.path)
            await asgi.send_chunk(self._send, event, last=True)

    def _headers_for(self, response: EngineConnection) -> list[tuple[bytes, bytes]]:
        headers = wait_headers(self.trace.waits.start, self.trace.waits.total_ms())
        for name, value in response.headers:
            if name not in _NOT_RETURNED and not name.startswith(_CORS_PREFIX):
                headers.append((name, value))
        return headers

    async def _send_whole(self, status: int, headers: asgi.Headers, body: bytes) -> None:
        trace = self.trace
        self.has_begun = True
        if await self._comments.stop():
            error = stream_errors.error_in_place_of_stream(status, body)
            trace.end(status if status >= 400 else HTTP_STATUS[error.code], error.code)
            return await asgi.end_stream_with_error(self._send, error, trace.path)
        if status < 400:
            trace.first_token_s = trace.elapsed_s
        await asgi.send_head(self._send, status, headers)
        trace.end(status, stream_errors.error_code(body) if status >= 400 else None)
        return await asgi.send_chunk(self._send, body, last=True)

    async def _send_stream(
        self, response: EngineConnection, headers: asgi.Headers, usage: UsageReader
    ) -> None:
        scanner, trace = stream_errors.ErrorScanner(), self.trace
        last_event = _LAST_EVENTS.get(trace.path)
        while received := await response.read_chunk():
            if not (chunk := usage.filter(received)):
                continue
            if not self.has_begun:
                await self._begin_stream(response.status, headers)
            # Clients leave at an error or at the last event without waiting for the stream's end,
            # so the outcome is set before the chunk is sent.
            if scanner.feed(chunk):
                self._mark_failed(stream_errors.error_code(chunk))
            else:
                if trace.first_token_s is None and chunk.replace(PAUSE_COMMENT, b""):
                    trace.first_token_s = trace.elapsed_s
                if chunk.endswith(_DONE_EVENT) or (last_event and last_event in chunk):
                    self._mark_complete(response.status)
            await self._send({"type": "http.response.body", "body": chunk, "more_body": True})
        if not self.has_begun:
            await self._begin_stream(response.status, headers)
        self._mark_complete(response.status)
        await asgi.send_chunk(self._send, b"", last=True)

    async def _begin_stream(self, status: int, headers: asgi.Headers) -> None:
        """Send the headers. If a long wait has sent them, give their final values in a comment."""
        self.has_begun = True
        if not await self._comments.stop():
            return await asgi.send_head(self._send, status, headers)
        final = wait_headers(self.trace.waits.start, self.trace.waits.total_ms())
        comment = b"".join(b": %s: %s\n" % header for header in final) + b"\n"
        return await asgi.send_chunk(self._send, comment)

    def _mark_failed(self, code: str | None) -> None:
        if self.trace.outcome != RequestOutcome.FAILED:
            self.trace.end(HTTP_STATUS[code or "internal_error"], code)
            self.trace.outcome = RequestOutcome.FAILED

    def _mark_complete(self, status: int) -> None:
        if self.trace.outcome != RequestOutcome.FAILED:
            self.trace.end(status)
