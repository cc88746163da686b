"""The gateway's ASGI application: it checks each request, and hands it to its route."""

import asyncio
from collections.abc import Awaitable, Collection, Mapping
from typing import TypeVar

from fma_ray import asgi, ui
from fma_ray.errors import FmaError, UnreachableError, http_status
from fma_ray.gateway import admin, bodies, origins, paths, unread_body
from fma_ray.gateway.auth import Access
from fma_ray.gateway.forwarder import Forwarder
from fma_ray.gateway.intake import Body, Intake
from fma_ray.gateway.pulse import Pulse
from fma_ray.gateway.relay import Relay, outcome_of
from fma_ray.gateway.table import LocalTable
from fma_ray.protocol.engine_http import INFERENCE_PATHS
from fma_ray.protocol.gateway import AdminApi, RoutingApi
from fma_ray.tasks import Tasks

# OpenAI's clients would try twice more, which holds back the error and may crash more engines.
_NOT_TO_RETRY = {"engine_start_failed", "engine_failed"}
_PROMETHEUS_TEXT = b"text/plain; version=0.0.4; charset=utf-8"
_READ_TIMEOUT_S = 10.0

T = TypeVar("T")


class Gateway:
    """Create it inside a running event loop. `names` maps every name and alias to its model."""

    def __init__(
        self,
        control: RoutingApi,
        admin_api: AdminApi,
        names: Mapping[str, str],
        access: Access,
        cors_origins: Collection[str] = (),
    ) -> None:
        self._control = admin_api
        self._table = LocalTable(control, names)
        self._access = access
        self._cors_origins = cors_origins
        self._intake = Intake()
        self._requests = 0  # Those that a stop waits for: inference, once its body has arrived.
        self._pulse = Pulse(control)
        self._forwarder = Forwarder(control, self._table, self._pulse)
        self._tasks = Tasks()
        self._tasks.spawn(self._table.follow())
        self._tasks.spawn(self._pulse.run())

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        if scope["type"] == "lifespan":
            return await self._lifespan(receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        path, headers = paths.canonical(scope["path"]), scope["headers"]
        is_admin = path in admin.METHODS
        receive, send = unread_body.guard(scope, receive, send)
        try:
            if not is_admin and (origin := asgi.header(headers, b"origin")):
                if self._access.allows_origin(headers, self._cors_origins):
                    send = origins.with_cors_headers(send, origin)
                    if scope["method"] == "OPTIONS":  # A preflight carries no key.
                        return await origins.answer_preflight(headers, send)
                elif path not in paths.PUBLIC:
                    raise origins.refusal(origin)
            if is_admin:
                self._access.check_administration(headers, is_apply=path == "/fma/v1/apply")
            elif path not in paths.PUBLIC:
                self._access.check_inference(headers)
            return await self._route(path, scope, receive, send)
        except FmaError as error:
            final = [(b"x-should-retry", b"false")] if error.code in _NOT_TO_RETRY else []
            shown = error.for_administrator() if is_admin else error
            return await asgi.send_error(send, shown, final)

    async def close(self) -> None:
        await self._tasks.cancel()
        await self._forwarder.close()

    async def _route(
        self, path: str, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send
    ) -> None:
        if scope["method"] not in (allowed := paths.allowed_methods(path)):
            message = f"{path[:200]} takes {allowed[0]}, not {scope['method']}."
            allow = [(b"allow", ", ".join(allowed).encode())]
            await asgi.send_error(send, FmaError("method_not_allowed", message), allow)
        elif path in INFERENCE_PATHS:
            await self._infer({**scope, "path": path}, receive, send)
        elif path in admin.METHODS:
            await asgi.send_json(send, await self._administer({**scope, "path": path}, receive))
        elif path == "/metrics":
            await _soon(self._pulse.report())
            await asgi.send_whole(send, await _soon(self._control.metrics()), _PROMETHEUS_TEXT)
        elif path == "/health" and self._table.closing:
            await asgi.send_json(send, {"status": "stopping", "requests": self._requests}, 503)
        elif path in ui.PATHS:
            await ui.send(path, scope["path"], send)
        elif path == "/health":
            await asgi.send_json(send, {"status": "ok"})
        elif path == "/v1/models":
            await asgi.send_json(send, self._table.catalog.listing())
        else:
            catalog, name = self._table.catalog, path.removeprefix(paths.ONE_MODEL)
            await asgi.send_json(
                send, catalog.describe(name if name in catalog else name.strip("/"))
            )

    async def _administer(self, scope: asgi.Scope, receive: asgi.Receive) -> object:
        if scope["method"] != "POST":
            return await _soon(admin.answer(self._control, self._table, scope, receive))
        with Body(self._intake, scope, receive) as incoming:
            receive = asgi.replaying(await incoming.read(), receive)
            return await admin.answer(self._control, self._table, scope, receive)

    async def _infer(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        model, relay = "", Relay(send, scope["path"])  # Only a known name may become a label.
        try:
            if self._table.closing:
                raise FmaError("unavailable", "This server is stopping.", retry_after_s=1)
            with Body(self._intake, scope, receive) as incoming:
                body = await incoming.read()
                self._requests += 1
                try:
                    content_type = asgi.header(scope["headers"], b"content-type")
                    if is_form := bodies.is_form(content_type):
                        name = await asyncio.to_thread(bodies.model_name, body, content_type)
                    else:
                        name = bodies.model_name(body, content_type)
                    model = await self._table.resolve(name)
                    if scope["path"] == "/v1/embeddings" and not is_form:
                        bodies.check_embedding_input(body, scope["headers"])
                    await self._forwarder.forward(model, scope, body, relay)
                finally:
                    self._requests -= 1
        except FmaError as error:
            relay.outcome = outcome_of(http_status(error))
            raise
        finally:
            usage = self._pulse.usage
            usage.requests[model, relay.outcome] += 1
            if relay.first_byte_s is not None and relay.outcome in ("ok", "cancelled"):
                stream = "true" if relay.is_stream else "false"
                usage.first_token[model, stream].observe(relay.first_byte_s)

    async def _lifespan(self, receive: asgi.Receive, send: asgi.Send) -> None:
        await receive()
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await self.close()
        await send({"type": "lifespan.shutdown.complete"})


async def _soon(answer: Awaitable[T]) -> T:
    try:
        return await asyncio.wait_for(answer, _READ_TIMEOUT_S)
    except TimeoutError:
        raise UnreachableError("The controller does not answer.") from None
