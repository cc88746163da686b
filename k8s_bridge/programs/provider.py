"""`fma provider`: while its Pod is bound, it forwards inference to its engine.

It has only the engine's inference secret, so it could not control the engine if it tried.
"""

import asyncio
import hashlib
import hmac
import os
from contextlib import suppress
from pathlib import Path

import aiohttp
from aiohttp import web
from yarl import URL

from fma_ray import asgi
from fma_ray.errors import FmaError, http_status, openai_body
from fma_ray.protocol.engine_http import INFERENCE_PATHS, READ_PATHS, REFUSED_HEADER, SECRET_HEADER
from k8s_bridge import names
from k8s_bridge.programs.server import port_from, serve

_PER_HOP = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"}
_NOT_SENT_ON = _PER_HOP | {"host", "expect", "authorization", "proxy-authorization", "cookie"}
_IDLE = FmaError("unavailable", "No requester is bound to this provider.")
_NO_ENGINE = FmaError("engine_failed", "This provider's engine does not answer.")


class Provider:
    """`folder` holds its Secret. Create it inside a running event loop."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._engine: tuple[str, str] | None = None  # Its URL and secret, while bound.
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=30),
            timeout=aiohttp.ClientTimeout(sock_connect=10),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=["accept-encoding"],
        )
        self.app = web.Application(handler_args={"auto_decompress": False})
        self.app.router.add_route("*", "/{path:.*}", self._route)
        self.app.on_cleanup.append(lambda _: self._session.close())

    async def _route(self, request: web.Request) -> web.StreamResponse:
        path, reading = request.path, request.method == "GET"
        if path == names.PROVIDER_READY:
            return web.Response()
        if path == names.PROVIDER_SERVING and request.method in ("PUT", "DELETE"):
            return self._told(request)
        if not (
            path in (*READ_PATHS, "/health")
            if reading
            else request.method == "POST" and path in INFERENCE_PATHS
        ):
            return _error(
                FmaError("not_found", f"There is no route {request.method} {path[:200]!r}.")
            )
        if self._engine is None:
            return _error(_IDLE)
        return web.Response() if path == "/health" else await self._forward(request, *self._engine)

    def _told(self, request: web.Request) -> web.Response:
        """The token also shows whether the kubelet has brought the current Secret yet."""
        try:
            url, secret = ((self._folder / key).read_text() for key in ("url", "secret"))
        except OSError:
            return web.Response(status=503)
        token = request.headers.get("authorization", "").encode(errors="replace")
        if not hmac.compare_digest(
            token, f"Bearer {hashlib.sha256(secret.encode()).hexdigest()}".encode()
        ):
            return web.Response(status=403)
        self._engine = (url, secret) if request.method == "PUT" else None
        return web.Response()

    async def _forward(self, request: web.Request, url: str, secret: str) -> web.StreamResponse:
        headers = [
            (name, value)
            for name, value in request.headers.items()
            if name.lower() not in _NOT_SENT_ON and not name.lower().startswith("x-fma-")
        ]
        # The path is one from the allow-list, whichever way the client spelled it.
        query = request.rel_url.raw_query_string
        target = URL(f"{url}{request.path}{query and '?'}{query}", encoded=True)
        try:
            upstream = await self._session.request(
                request.method,
                target,
                data=request.content if request.body_exists else None,
                headers=[*headers, (SECRET_HEADER, secret)],
                allow_redirects=False,
            )
        except aiohttp.ClientError:
            return _error(_NO_ENGINE)
        async with upstream:
            skipped = {*_PER_HOP, REFUSED_HEADER}
            kept = [(k, v) for k, v in upstream.headers.items() if k.lower() not in skipped]
            reply = web.StreamResponse(status=upstream.status, headers=kept)
            with suppress(ConnectionError):  # The client has left.
                await reply.prepare(request)
                await _copy(upstream, reply, request)
            return reply


async def _copy(
    upstream: aiohttp.ClientResponse, reply: web.StreamResponse, request: web.Request
) -> None:
    try:
        async for chunk in upstream.content.iter_any():
            await reply.write(chunk)
    except aiohttp.ClientPayloadError:
        if upstream.content_type.encode() == asgi.EVENT_STREAM:
            await reply.write(b"\n\n" + asgi.event(openai_body(_NO_ENGINE)))
        elif request.transport:  # So that half a body is not taken for a whole one.
            request.transport.abort()


def _error(error: FmaError) -> web.Response:
    return web.json_response(openai_body(error), status=http_status(error))


def main() -> None:
    port = port_from("PROVIDER_PORT", 8000)
    if not (folder := os.environ.get("PROVIDER_SECRET")):
        raise SystemExit("PROVIDER_SECRET is not set. This runs in Pods that the bridge makes.")

    async def run() -> None:
        await serve({port: Provider(Path(folder)).app})

    asyncio.run(run())
