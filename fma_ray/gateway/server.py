"""This module is the HTTP server of a gateway that is not a Serve replica.

It does what Serve does for the first gateway: it runs uvicorn with the same protocol, answers the
readiness probe, and cancels a request whose client has left.
"""

import asyncio
import os
import socket

import uvicorn

from fma_ray import asgi
from fma_ray.gateway import paths
from fma_ray.gateway.app import Gateway
from fma_ray.gateway.draining.clients import closing_connection
from fma_ray.gateway.http_protocol import GatewayProtocol
from fma_ray.gateway.request_id import with_request_id
from fma_ray.protocol.node_gateway import NodeGatewayApi
from fma_ray.tasks import Tasks

READINESS_PATH = "/-/healthz"  # Serve's name for it, so that one probe suits every Pod.
# A kubelet needs this long to see the probe fail, and the Service to drop the Pod.
LEAVE_SERVICE_S = 10.0
_KEEP_ALIVE_S = 90  # As in Serve.
_IDLE_POLL_S = 0.1


class GatewayServer(NodeGatewayApi):
    """Serves `gateway` on `listener`, until it is stopped. Create it inside a running loop."""

    def __init__(self, gateway: Gateway, listener: socket.socket) -> None:
        self._gateway = gateway
        self._is_retiring = False
        settings = uvicorn.Config(
            with_request_id(self._handle),
            interface="asgi3",
            http=GatewayProtocol,
            lifespan="off",
            proxy_headers=False,
            server_header=False,
            access_log=False,
            log_config=None,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=1,
        )
        self._server = uvicorn.Server(settings)
        self._tasks = Tasks()
        self._serving = self._tasks.spawn(self._serve(listener))

    async def pid(self) -> int:
        return os.getpid()

    async def active_requests(self) -> int:
        return self._gateway.active_requests

    async def wait_stopped(self) -> None:
        await asyncio.wait([self._serving])

    async def retire(self) -> None:
        self._is_retiring = True
        await asyncio.sleep(LEAVE_SERVICE_S)
        while self._gateway.active_requests:
            await asyncio.sleep(_IDLE_POLL_S)
        await self.stop()

    async def stop(self) -> None:
        self._server.should_exit = True
        await self.wait_stopped()

    async def _serve(self, listener: socket.socket) -> None:
        try:
            await self._server.serve([listener])
        finally:
            await self._gateway.close()

    async def _handle(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        if scope["path"] == READINESS_PATH:
            if self._is_retiring:
                return await asgi.send_json(send, {"status": "stopping"}, 503)
            scope["path"] = paths.HEALTH
        if self._is_retiring:
            send = closing_connection(send)
        return await cancel_when_client_leaves(self._gateway, scope, receive, send)


async def cancel_when_client_leaves(
    app: asgi.App, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send
) -> None:
    """Run `app` for one request, and cancel it if the client leaves before the response ends.

    Until the body has been read, `app` sees the disconnect by itself. So does a WebSocket's.
    """
    request = asyncio.current_task()
    assert request
    watcher: asyncio.Task[None] | None = None
    has_left = False

    async def watch() -> None:
        nonlocal has_left
        await receive()
        has_left = request.cancel()

    async def receive_then_watch() -> asgi.Message:
        nonlocal watcher
        if unread:
            return unread.pop()
        message = await receive()
        if message["type"] == "http.request" and not message.get("more_body"):
            watcher = asyncio.create_task(watch())
        return message

    async def send_and_stop_watching(message: asgi.Message) -> None:
        # uvicorn also reports a disconnect once the response is complete.
        if watcher and message["type"] == "http.response.body" and not message.get("more_body"):
            watcher.cancel()
        await send(message)

    unread: list[asgi.Message] = []
    try:
        if scope["type"] == "http" and not _has_body(scope["headers"]):  # `app` may never read it.
            unread.append(await receive_then_watch())
        await app(scope, receive_then_watch, send_and_stop_watching)
    except asyncio.CancelledError:
        if not has_left:
            raise
    finally:
        if watcher:
            watcher.cancel()


def _has_body(headers: asgi.Headers) -> bool:
    length = asgi.header(headers, b"content-length")
    return length not in (b"", b"0") or bool(asgi.header(headers, b"transfer-encoding"))
