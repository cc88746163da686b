"""An HTTP load generator that is cheap enough to share two cores with what it measures."""

import asyncio
import json
import re
import time
from collections.abc import Iterator, Mapping
from typing import Self
from urllib.parse import urlsplit

import httptools

_RESPONSE_TIMEOUT_S = 600
# A stream that waits for long begins with comments, some of which stand in for headers.
_COMMENTS = re.compile(rb"(?::.*\n+)*")
_HEADER_IN_COMMENT = re.compile(rb"^: (x-fma-[\w-]+): (.*)", re.MULTILINE)
_ERROR_EVENT = b'\n\ndata: {"error"'


def post(path: str, fields: object, headers: Mapping[str, str] | None = None) -> bytes:
    """Return the bytes of a POST with a JSON body."""
    body = json.dumps(fields).encode()
    extra = "".join(f"{name}: {value}\r\n" for name, value in (headers or {}).items())
    # Ollama refuses a host name that is not local.
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n{extra}"
    return f"{head}content-length: {len(body)}\r\n\r\n".encode() + body


class StatusError(RuntimeError):
    """A response whose status is not 200."""

    def __init__(self, status: int, body: str) -> None:
        super().__init__(f"{status}: {body}")
        self.status = status


class Connection(asyncio.Protocol):
    """An HTTP/1.1 connection that sends one request at a time. Any status but 200 is an error."""

    @classmethod
    async def open(cls, url: str) -> Self:
        address = urlsplit(url)
        assert address.hostname == "127.0.0.1"
        assert address.port is not None
        loop = asyncio.get_running_loop()
        return (await loop.create_connection(cls, address.hostname, address.port))[1]

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._done = asyncio.Future[None]()
        self.headers: dict[bytes, bytes] = {}
        self.body = bytearray()
        self._first_byte_at = 0.0

    async def send(self, request: bytes) -> float:
        """Read the whole response, and return the seconds to the first byte that is no comment."""
        self._done, self.headers, self.body = asyncio.Future(), {}, bytearray()
        began = time.perf_counter()
        self._transport.write(request)
        async with asyncio.timeout(_RESPONSE_TIMEOUT_S):
            await self._done
        if self._parser.get_status_code() != 200:
            raise StatusError(self._parser.get_status_code(), self.body.decode())
        if self.body.startswith(_ERROR_EVENT):
            raise RuntimeError(f"A stream failed before its first token: {self.body.decode()}")
        return self._first_byte_at - began

    def close(self) -> None:
        self._done.cancel()
        self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport: asyncio.Transport = transport  # type: ignore[assignment]

    def connection_lost(self, exc: Exception | None) -> None:
        if not self._done.done():
            self._done.set_exception(exc or ConnectionResetError())

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_body(self, body: bytes) -> None:
        if not self.body:
            if body.startswith(b":") and (comments := _COMMENTS.match(body)):
                self.headers.update(_HEADER_IN_COMMENT.findall(comments[0]))
                body = body[comments.end() :]
            self._first_byte_at = time.perf_counter()
        self.body += body

    def on_message_complete(self) -> None:
        self._done.set_result(None)


async def requests_per_second(
    url: str, requests: Iterator[bytes], connections: int, seconds: float
) -> float:
    """Keep each connection busy with the next of `requests` for `seconds`. Return the rate."""
    opened = [await Connection.open(url) for _ in range(connections)]
    began = time.perf_counter()

    async def repeat(connection: Connection) -> int:
        count = 0
        while time.perf_counter() < began + seconds:
            await connection.send(next(requests))
            count += 1
        connection.close()
        return count

    counts = await asyncio.gather(*map(repeat, opened))
    return sum(counts) / (time.perf_counter() - began)


async def seconds_for_streams(url: str, request: bytes, streams: int, events: int) -> float:
    """Return how long some concurrent streams take. Each must have `events` events."""
    opened = [await Connection.open(url) for _ in range(streams)]
    began = time.perf_counter()
    await asyncio.gather(*(connection.send(request) for connection in opened))
    took = time.perf_counter() - began
    for connection in opened:
        connection.close()
        if connection.body.count(b"data: ") != events:
            raise RuntimeError("A stream was cut short.")
    return took
