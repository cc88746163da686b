"""A stream that has waited for long gets its headers, and comments that say what is going on.

Without them, proxies and clients time out while a model loads. A comment is no part of the answer,
so the request can still be retried. But its status is then 200, and an error has to be an event.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Self

import msgspec
from python_multipart.multipart import Field

from fma_ray import asgi
from fma_ray.gateway import model_field
from fma_ray.gateway.proxy.request_trace import RequestTrace
from fma_ray.gateway.proxy.wait_notice import Notice

FIRST_COMMENT_S = 10.0
COMMENT_INTERVAL_S = 3.0

# These headers tell caches and reverse proxies, such as nginx, not to buffer a stream.
UNBUFFERED = {b"cache-control": b"no-cache", b"x-accel-buffering": b"no"}
# On other routes, engines ignore the field `stream`.
_STREAMING_PATHS = frozenset(
    {
        "/v1/chat/completions",
        "/v1/completions",
        "/v1/responses",
        "/v1/messages",
        "/cohere/v2/chat",
        "/inference/v1/generate",
        "/v1/audio/transcriptions",
        "/v1/audio/translations",
    }
)
_TRUE_IN_A_FORM = frozenset({b"true", b"t", b"yes", b"y", b"on", b"1"})  # As pydantic reads it.


class _BodyWithStream(msgspec.Struct):
    stream: bool | None = None


_decode = msgspec.json.Decoder(_BodyWithStream, strict=False).decode


def wait_headers(start: str, wait_ms: int) -> list[tuple[bytes, bytes]]:
    return [(b"x-fma-start", start.encode()), (b"x-fma-wait-ms", b"%d" % wait_ms)]


def asks_for_stream(path: str, body: bytes, content_type: bytes) -> bool:
    """Return whether a request's answer will be a stream. Its body must have a valid syntax."""
    if path not in _STREAMING_PATHS:
        return False
    if model_field.is_form(content_type):
        fields = [p for p in model_field.parse_form(body, content_type) if isinstance(p, Field)]
        values = [field.value or b"" for field in fields if field.field_name == b"stream"]
        return bool(values) and values[-1].lower() in _TRUE_IN_A_FORM
    with suppress(msgspec.ValidationError):
        return bool(_decode(body).stream)
    return False


class WaitComments:
    """Sends one request's comments in the background, from within a `with` block until `stop`.

    Until the first is due, that costs one timer, and the body is not looked at. `find_notice` says
    what is going on.
    """

    def __init__(
        self,
        send: asgi.Send,
        trace: RequestTrace,
        body: bytes,
        find_notice: Callable[[], Awaitable[Notice]],
    ) -> None:
        self._send = send
        self._trace = trace
        self._body = body
        self._find_notice = find_notice
        self._has_sent_head = False
        self._task: asyncio.Task[None] | None = None

    def __enter__(self) -> Self:
        self._timer = asyncio.get_running_loop().call_later(FIRST_COMMENT_S, self._begin)
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        if self._task:
            self._task.cancel()

    async def stop(self) -> bool:
        """Send no more comments. Return whether the client has had a stream's headers."""
        self._timer.cancel()
        if self._task:
            async with self._sending:
                self._task.cancel()
        return self._has_sent_head

    def _begin(self) -> None:
        self._sending = asyncio.Lock()
        self._task = asyncio.create_task(self._comment_periodically())

    async def _comment_periodically(self) -> None:
        trace = self._trace
        # A large form is slow to parse.
        if not await asyncio.to_thread(asks_for_stream, trace.path, self._body, trace.content_type):
            return
        while True:
            notice = await self._find_notice()
            if self._has_sent_head or notice.may_begin_stream:
                async with self._sending:
                    await self._send_comment(notice)
            await asyncio.sleep(COMMENT_INTERVAL_S)

    async def _send_comment(self, notice: Notice) -> None:
        trace = self._trace
        if not self._has_sent_head:
            self._has_sent_head = trace.is_stream = True
            headers = [
                (b"content-type", asgi.EVENT_STREAM + b"; charset=utf-8"),
                *UNBUFFERED.items(),
                *wait_headers(notice.start, trace.waits.total_ms()),
            ]
            await asgi.send_head(self._send, 200, headers)
        comment = f": waiting {trace.elapsed_s:.0f} s: {notice.text}\n\n"
        await asgi.send_chunk(self._send, comment.encode())
