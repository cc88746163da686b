"""The gateway uses uvicorn's HTTP/1.1 protocol with two changes.

It sends a response's head together with its first chunk, which saves a packet and a wake-up.

It ignores offers to upgrade the connection, which Java's HttpClient and `curl --http2` make on an
ordinary request. httptools would take all that follows the headers for the new protocol, and so
drop the body. uvicorn's other parser, h11, keeps the body and is slower for every request. The
one offer that it takes is of a WebSocket for /v1/realtime.
"""

import asyncio
from typing import Any, cast

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from fma_ray.gateway import paths
from fma_ray.protocol.realtime import REALTIME_PATH

_UPGRADE_HEADERS = (b"upgrade", b"http2-settings")
_INVALID_REQUEST = "Invalid HTTP request received."


# This process's open connections. Under Serve, their event loop is not the gateway's.
_connections: set["GatewayProtocol"] = set()


def close_idle_connections(idle_s: float) -> None:
    """Close the keep-alive connections that have had no request for `idle_s`."""
    for connection in list(_connections):
        connection.loop.call_soon_threadsafe(connection.close_if_idle, idle_s)


class _HeadBuffer:
    """A transport that holds back a 200 response's head until the next write or loop iteration."""

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport = transport
        self._loop = loop
        self._head = b""
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if self._head:
            self._transport.writelines((self._head, data))
            self._head = b""
        elif data.startswith(b"HTTP/1.1 200"):
            self._head = data
            self._loop.call_soon(self._flush)
        else:
            self._transport.write(data)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        if self._head and not self.is_closing():
            self.write(b"")


class GatewayProtocol(HttpToolsProtocol):
    """The class to give uvicorn as its `http` setting."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.transport = cast(asyncio.Transport, _HeadBuffer(transport, self.loop))
        _connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        _connections.discard(self)
        super().connection_lost(exc)

    def close_if_idle(self, idle_s: float) -> None:
        timer = self.timeout_keep_alive_task  # uvicorn sets it at the end of each response.
        if timer and self.loop.time() >= timer.when() - self.timeout_keep_alive + idle_s:
            self.transport.close()

    def data_received(self, data: bytes) -> None:
        """Parse incoming data. If a request offers an upgrade, parse it again without the offer."""
        self._unset_keepalive_if_required()
        while True:
            try:
                self.parser.feed_data(data)
                return None
            except httptools.HttpParserError:
                return self.send_400_response(_INVALID_REQUEST)
            except httptools.HttpParserUpgrade as upgrade:
                # httptools treats CONNECT as an upgrade whatever its headers are.
                if self.parser.get_method() == b"CONNECT":
                    return self.send_400_response(_INVALID_REQUEST)
                if self._opens_realtime_session():
                    _connections.discard(self)  # Another protocol takes the connection over.
                    return self.handle_websocket_upgrade()
                data = self._head_without_offer() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)

    def _should_upgrade(self) -> bool:
        """Keep uvicorn from starting a request on its first parse.

        uvicorn calls this only for a request that offers an upgrade.
        """
        return True

    def _opens_realtime_session(self) -> bool:
        path = paths.canonical(self.url.partition(b"?")[0].decode("latin-1"))
        return path == REALTIME_PATH and self._get_upgrade() == b"websocket"

    def _head_without_offer(self) -> bytes:
        version = self.parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
        lines += [
            b"%s: %s" % header for header in self.headers if header[0] not in _UPGRADE_HEADERS
        ]
        return b"\r\n".join([*lines, b"", b""])
