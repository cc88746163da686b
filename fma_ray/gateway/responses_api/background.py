"""The client's side of a background response, which goes on after that client has gone."""

import asyncio

import msgspec

from fma_ray import asgi
from fma_ray.errors import FmaError
from fma_ray.protocol import sse

_JSON = (b"content-type", b"application/json")
_NOT_CREATED = FmaError("engine_failed", "The engine ended its stream before it had a response.")


class _Error(msgspec.Struct):
    message: str
    code: object = None


class _Event(msgspec.Struct):
    response: msgspec.Raw = msgspec.Raw()
    error: _Error | None = None


class BackgroundRelay:
    """Takes the engine's stream as fast as it comes, and passes on what the client asked for.

    That is the whole stream if `is_stream`, and otherwise the response in its first event. Any
    answer that is no stream, such as an error, is passed on as it is.
    """

    def __init__(self, *, is_stream: bool) -> None:
        self._has_response = False
        self._is_stream = is_stream
        self._splitter: sse.EventSplitter | None = None
        self._headers: asgi.Headers = ()
        self._messages: asyncio.Queue[asgi.Message | None] | None = asyncio.Queue()

    async def take(self, message: asgi.Message) -> None:
        """This is the `send` of the request to the engine. It never waits."""
        if message["type"] == "http.response.start":
            self._headers = message["headers"]
            if asgi.header(self._headers, b"content-type").startswith(asgi.EVENT_STREAM):
                self._splitter = sse.EventSplitter()
        if self._is_stream or not self._splitter:
            await self._put(message)
        if self._splitter and not self._has_response and message["type"] == "http.response.body":
            await self._look_for_response(self._splitter, message)

    def finish(self) -> None:
        """Record that the request to the engine has ended."""
        if self._messages:
            self._messages.put_nowait(None)

    async def send_to_client(self, send: asgi.Send) -> bool:
        """Send the client its answer, and return whether that is complete."""
        assert self._messages
        try:
            while message := await self._messages.get():
                await send(message)
                if message["type"] == "http.response.body" and not message.get("more_body"):
                    return True
            return False
        finally:
            self._messages = None

    async def _put(self, message: asgi.Message) -> None:
        if self._messages:
            self._messages.put_nowait(message)

    async def _look_for_response(self, splitter: sse.EventSplitter, chunk: asgi.Message) -> None:
        error = None if chunk.get("more_body") else _NOT_CREATED
        for data in filter(None, map(sse.data_of, splitter.feed(chunk["body"]))):
            event = _decode(data)
            if event.response:
                self._has_response = True
                if not self._is_stream:
                    headers = [pair for pair in self._headers if pair[0] != b"content-type"]
                    await asgi.send_head(self._put, 200, [*headers, _JSON])
                    await asgi.send_chunk(self._put, bytes(event.response), last=True)
                return
            if event.error:
                error = FmaError(str(event.error.code), event.error.message)
        if error and not self._is_stream:
            await asgi.send_error(self._put, error)


def _decode(data: bytes) -> _Event:
    try:
        return msgspec.json.decode(data, type=_Event)
    except msgspec.DecodeError:
        return _Event()
