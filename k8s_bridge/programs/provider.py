"""`fma provider` is the program of a provider Pod. While bound, it proxies inference to its engine.

The engine itself runs under a launcher, in another Pod. The provider has only the engine's
inference secret, so it cannot put the engine to sleep or control it in any other way.
"""

import asyncio
import hashlib
import hmac
import json
import os
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

import aiohttp
from aiohttp import web

from fma_ray import asgi, engine_proxy
from fma_ray.errors import FmaError, http_status, openai_body
from fma_ray.protocol.engine_http import ADAPTER_HEADER, INFERENCE_PATHS, READ_PATHS, SECRET_HEADER
from fma_ray.protocol.routing import Target
from k8s_bridge import names
from k8s_bridge.programs import targets
from k8s_bridge.programs.server import port_from, serve

_HEALTH_PATH = "/health"
_ALLOWED_PATHS = {"GET": READ_PATHS | {_HEALTH_PATH}, "POST": INFERENCE_PATHS}
# With these routes of vLLM's, any client could have the engine read a path of its choice.
_ADAPTER_LOADING_PATHS = ("/v1/load_lora_adapter", "/v1/unload_lora_adapter")
_NO_ADAPTER_LOADING = (
    "Adapters cannot be loaded through a provider. List them in the annotation "
    f"{names.MODEL_CONFIG} of its InferenceServerConfig, which restarts nothing."
)
# A body is read whole only if it may name an adapter or a preset. This fits the Pod's memory.
_MAX_PARSED_MIB = 16


@dataclass(frozen=True, kw_only=True)
class _EngineAddress:
    url: str
    secret: str = field(repr=False)


class Provider:
    """The web application of a provider Pod. Create it inside a running event loop.

    `secret_directory` is where the Pod mounts the Secret with its engine's URL and secret.
    """

    def __init__(self, secret_directory: Path) -> None:
        self._secret_directory = secret_directory
        self._engine: _EngineAddress | None = None  # It is set only while a requester is bound.
        self._targets: dict[str, Target] = {}  # Its model's adapters and presets, by name.
        self._session = engine_proxy.open_session()
        self.app = web.Application(
            client_max_size=_MAX_PARSED_MIB * 2**20, handler_args={"auto_decompress": False}
        )
        self.app.router.add_route("*", "/{path:.*}", self._handle)
        self.app.on_cleanup.append(lambda _: self._session.close())

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        path = request.path
        if path == names.PROVIDER_READY:
            return web.Response()
        if path == names.PROVIDER_SERVING and request.method in ("PUT", "DELETE"):
            return await self._set_forwarding(request)
        if path in _ADAPTER_LOADING_PATHS:
            return _error("not_found", _NO_ADAPTER_LOADING)
        if path not in _ALLOWED_PATHS.get(request.method, ()):
            return _error("not_found", f"There is no route {request.method} {path[:200]!r}.")
        if self._engine is None:
            return _error("unavailable", "No requester is bound to this provider.")
        if path == _HEALTH_PATH:
            return web.Response()
        return await self._forward(request, self._engine)

    async def _set_forwarding(self, request: web.Request) -> web.Response:
        """Start forwarding on the bridge's PUT, or stop on its DELETE.

        The bridge's token is a digest of the engine's secret. So a match also shows that the
        kubelet has mounted the current version of the Secret. The body of a PUT lists the model's
        adapters and presets, and the bridge sends another when they change.
        """
        try:
            engine = _EngineAddress(
                url=(self._secret_directory / "url").read_text(),
                secret=(self._secret_directory / "secret").read_text(),
            )
        except OSError:
            return web.Response(status=503)
        given = request.headers.get("authorization", "").encode(errors="replace")
        expected = f"Bearer {hashlib.sha256(engine.secret.encode()).hexdigest()}".encode()
        if not hmac.compare_digest(given, expected):
            return web.Response(status=403)
        listed = json.loads(await request.read() or "{}")
        self._targets = {name: Target(**fields) for name, fields in listed.items()}
        self._engine = engine if request.method == "PUT" else None
        return web.Response()

    async def _forward(self, request: web.Request, engine: _EngineAddress) -> web.StreamResponse:
        headers = engine_proxy.forwarded_headers(
            (name.lower(), value) for name, value in request.headers.items()
        )
        headers.append((SECRET_HEADER, engine.secret))
        body: AsyncIterable[bytes] | None = request.content if request.body_exists else None
        if body and self._targets and not request.content_type.startswith("multipart/"):
            try:
                body, more_headers = await self._resolve_target(request)
            except FmaError as error:
                return _error(error.code, error.message)
            headers += more_headers
        elif request.content_length is not None:  # The body is streamed on unchanged.
            headers.append(("content-length", str(request.content_length)))
        try:
            upstream = await self._session.request(
                request.method,
                engine_proxy.url(engine.url, request.path, request.rel_url.raw_query_string),
                data=body,
                headers=headers,
                allow_redirects=False,
            )
        except aiohttp.ClientError:
            return _error("engine_failed", "This provider's engine does not answer.")
        async with upstream:
            return await _send_response(request, upstream)

    async def _resolve_target(
        self, request: web.Request
    ) -> tuple[AsyncIterable[bytes], list[tuple[str, str]]]:
        """Return the body and the further headers for a request that may name an adapter or preset.

        The body is freed once it has been sent. `request.read` would keep it until the answer ends,
        and the Pod's memory does not hold many requests' images.
        """
        received = bytearray()
        async for chunk in request.content.iter_any():
            received += chunk
            if len(received) > _MAX_PARSED_MIB * 2**20:
                message = f"The body is over {_MAX_PARSED_MIB} MiB. Send it to fma-ray's gateway."
                raise FmaError("body_too_large", message)
        adapter, body = targets.resolve(self._targets, request.path, bytes(received))
        headers = [("content-length", str(len(body)))]
        if adapter:
            headers.append((ADAPTER_HEADER, quote(adapter, safe="")))
        return _yield_once(body), headers


async def _yield_once(body: bytes) -> AsyncIterator[bytes]:
    yield body


async def _send_response(
    request: web.Request, upstream: aiohttp.ClientResponse
) -> web.StreamResponse:
    """Stream the engine's response to the client."""
    headers = [
        (name, value)
        for name, value in upstream.headers.items()
        if name.lower() not in engine_proxy.NOT_RETURNED
    ]
    response = web.StreamResponse(status=upstream.status, headers=headers)
    with suppress(ConnectionError):  # The client has left.
        await response.prepare(request)
        try:
            await engine_proxy.copy_body(upstream, response.write)
        except aiohttp.ClientPayloadError:
            if upstream.content_type.encode() == asgi.EVENT_STREAM:
                await response.write(engine_proxy.broken_stream_event(request.path))
            elif request.transport:
                # A clean end would let the client take half a body for a whole one.
                request.transport.abort()
    return response


def _error(code: str, message: str) -> web.Response:
    error = FmaError(code, message)
    return web.json_response(openai_body(error), status=http_status(error))


def main() -> None:
    """Serve on PROVIDER_PORT until the Pod is stopped."""
    port = port_from("PROVIDER_PORT", 8000)
    secret_directory = os.environ.get("PROVIDER_SECRET")
    if not secret_directory:
        raise SystemExit("PROVIDER_SECRET is not set. This runs in Pods that the bridge makes.")

    async def run() -> None:
        await serve({port: Provider(Path(secret_directory)).app})

    asyncio.run(run())
