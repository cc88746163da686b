"""The connections on which inference requests go to engines.

A general HTTP client would take half of the gateway's time for a request. This one only has to POST
to uvicorn, so it has no TLS, redirects, cookies or compression. httptools parses the responses.
Errors are aiohttp's, as for the gateway's other calls to engines.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import cast
from urllib.parse import urlsplit

import aiohttp
import httptools

from fma_ray.engine_proxy import CONNECT_TIMEOUT_S, MAX_IDLE_S

# Reading stops above this, so a slow client slows its engine down, and does not fill the memory.
_MAX_UNREAD_BYTES = 2**17


class NotConnectedError(aiohttp.ClientConnectionError):
    """No connection could be made, so the engine has not seen the request."""


class EngineConnection(asyncio.Protocol):
    """A connection to an engine, and the response to its latest request."""

    def __init__(self, engine_url: str) -> None:
        self.engine_url = engine_url
        self.status = 0  # Until all of the headers have arrived.
        self.headers: list[tuple[bytes, bytes]] = []  # With their names in lower case.
        self._host = urlsplit(engine_url).netloc
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._unread = bytearray()
        self._is_complete = self._keeps_alive = self._is_lost = False
        self._arrival: asyncio.Future[None] | None = None

    async def post(self, target: str, headers: Iterable[tuple[str, str]], body: bytes) -> None:
        """Send a request, and wait for its response's headers. No text may have a line break."""
        self.status, self.headers = 0, []
        self._is_complete = self._keeps_alive = False
        own_headers = ("host", self._host), ("content-length", str(len(body)))
        lines = "\r\n".join(map(": ".join, chain(own_headers, headers)))
        self._transport.writelines((f"POST {target} HTTP/1.1\r\n{lines}\r\n\r\n".encode(), body))
        while not self.status:
            await self._next_arrival()

    async def read_chunk(self) -> bytes:
        """Return what has arrived of the body since the last call, which is b"" only at its end."""
        while not (self._unread or self._is_complete):
            await self._next_arrival()
        chunk = bytes(self._unread)
        self._unread.clear()
        if len(chunk) > _MAX_UNREAD_BYTES and not self.is_closing:
            self._transport.resume_reading()
        return chunk

    async def read(self) -> bytes:
        """Return the whole body."""
        chunks = []
        while self._unread or not self._is_complete:
            chunks.append(await self.read_chunk())
        return b"".join(chunks)

    @property
    def is_closing(self) -> bool:
        return self._transport.is_closing()

    @property
    def is_reusable(self) -> bool:
        """Whether it is open, and nothing is left of its last request or response."""
        transport = self._transport
        return self._keeps_alive and not (
            self._unread or transport.is_closing() or transport.get_write_buffer_size()
        )

    def close(self) -> None:
        """Disconnect at once, which makes the engine abort an unfinished request."""
        self._unread.clear()
        self._transport.abort()

    # asyncio calls these three, and the parser calls the `on_` methods.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._transport.abort()
        if len(self._unread) > _MAX_UNREAD_BYTES and not self.is_closing:
            self._transport.pause_reading()
        self._wake_reader()

    def connection_lost(self, _error: Exception | None) -> None:
        self._is_lost = True
        self._wake_reader()

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()

    def on_body(self, chunk: bytes) -> None:
        self._unread += chunk

    def on_message_complete(self) -> None:
        self._is_complete = True
        self._keeps_alive = self._parser.should_keep_alive()

    def _next_arrival(self) -> asyncio.Future[None]:
        if self._is_lost:
            raise aiohttp.ServerDisconnectedError
        self._arrival = self._loop.create_future()
        return self._arrival

    def _wake_reader(self) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)


class ConnectionPool:
    """Opens connections to engines, and keeps idle ones. Create it inside a running event loop."""

    def __init__(self) -> None:
        self._idle = defaultdict[str, list[EngineConnection]](list)  # By the engine's URL.
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(MAX_IDLE_S, self._close_idle_periodically)

    async def take(self, engine_url: str) -> EngineConnection:
        """Return a connection for one request. However that ends, call `give_back`."""
        idle = self._idle[engine_url]
        while idle:
            if (connection := idle.pop()).is_reusable:
                return connection
            connection.close()
        address, connection = urlsplit(engine_url), EngineConnection(engine_url)
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                await self._loop.create_connection(
                    lambda: connection, address.hostname or "", address.port or 0
                )
        except OSError as error:  # That includes TimeoutError.
            raise NotConnectedError(repr(error)) from None
        if connection.is_closing:
            raise NotConnectedError("The engine closed a new connection.")
        return connection

    def give_back(self, connection: EngineConnection) -> None:
        if connection.is_reusable:
            self._idle[connection.engine_url].append(connection)
        else:
            connection.close()

    def close(self) -> None:
        """Close the connections that are idle."""
        self._timer.cancel()
        for connection in chain.from_iterable(self._idle.values()):
            connection.close()
        self._idle.clear()

    def _close_idle_periodically(self) -> None:
        self.close()
        self._timer = self._loop.call_later(MAX_IDLE_S, self._close_idle_periodically)
