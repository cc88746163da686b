"""Corrections to how a Serve replica takes HTTP requests on its own port (direct ingress).

Serve has no setting for any of them. They replace names that are private to Ray 2.61, inside the
gateway's own process only.
"""

import asyncio
from functools import partial
from types import SimpleNamespace
from typing import Any

import uvicorn
from ray.serve._private import http_util, replica
from ray.serve._private.direct_ingress_http_util import ASGIDIReceiveProxy

from fma_ray import asgi
from fma_ray.gateway.http_protocol import GatewayProtocol


def correct_requests() -> None:
    """Call from the deployment's constructor, which runs before the replica listens."""
    server_module: Any = http_util
    replica_module: Any = replica
    # Nothing here uses the client's address, so X-Forwarded-For need not be parsed.
    config = partial(uvicorn.Config, http=GatewayProtocol, proxy_headers=False, server_header=False)
    server_module.uvicorn = SimpleNamespace(**{**vars(uvicorn), "Config": config})
    replica_module.start_asgi_http_server = _start_server
    replica_module.ASGIDIReceiveProxy = _receiver


async def _start_server(app: Any, *args: Any, **options: Any) -> Any:
    """Hand Serve only UTF-8 headers. It decodes several, and answers 500 if it cannot."""

    async def with_utf8_headers(scope: Any, receive: Any, send: Any) -> None:
        scope["headers"] = [(n, v if v.isascii() else _utf8(v)) for n, v in scope["headers"]]
        await app(scope, receive, send)

    return await http_util.start_asgi_http_server(with_utf8_headers, *args, **options)


def _utf8(value: bytes) -> bytes:
    try:
        return value.decode().encode()
    except UnicodeDecodeError:
        return value.decode("latin-1").encode()


def _receiver(scope: Any, receive: Any, loop: asyncio.AbstractEventLoop) -> ASGIDIReceiveProxy:
    kind = _ReceiveOnDemand if asgi.header(scope["headers"], b"expect") else ASGIDIReceiveProxy
    return kind(scope, receive, loop)


class _ReceiveOnDemand(ASGIDIReceiveProxy):
    """Reads a body only once the gateway asks for it.

    Serve reads ahead, and the first read sends `100 Continue`. The client would then upload a body
    that the gateway refuses by its headers alone.
    """

    def __init__(self, scope: Any, receive: Any, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(scope, receive, loop)
        self._server_loop = asyncio.get_running_loop()
        self._wanted = asyncio.Event()

    async def _fetch_until_disconnect(self) -> Any:
        await self._wanted.wait()
        return await super()._fetch_until_disconnect()  # type: ignore[no-untyped-call]

    async def __call__(self) -> asgi.Message:
        self._server_loop.call_soon_threadsafe(self._wanted.set)
        return await super().__call__()
