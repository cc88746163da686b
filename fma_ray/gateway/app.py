"""The gateway's routes."""

import asyncio
from collections.abc import Awaitable, Mapping
from typing import TypeVar

from fma_ray import asgi, ui
from fma_ray.engines.gate import INFERENCE_PATHS
from fma_ray.errors import FmaError, UnreachableError, http_status
from fma_ray.gateway import admin, bodies
from fma_ray.gateway.access import Access
from fma_ray.gateway.control import Control
from fma_ray.gateway.forwarder import Forwarder
from fma_ray.gateway.intake import Body, Intake
from fma_ray.gateway.pulse import Pulse
from fma_ray.gateway.relay import Relay, outcome_of
from fma_ray.gateway.table import LocalTable
from fma_ray.tasks import Tasks

_ONE_MODEL = "/v1/models/"
_METHODS = {
    "/health": "GET",
    "/metrics": "GET",
    "/v1/models": "GET",
    **dict.fromkeys(INFERENCE_PATHS, "POST"),
    **dict.fromkeys(ui.PATHS, "GET"),
    **admin.METHODS,
}
_PROMETHEUS_TEXT = b"text/plain; version=0.0.4; charset=utf-8"
_READ_TIMEOUT_S = 10.0

T = TypeVar("T")


class Gateway:
    """Create it inside a running event loop. `names` maps every name and alias to its model."""

    def __init__(self, control: Control, names: Mapping[str, str], access: Access) -> None:
        self._control = control
        self._table = LocalTable(control, names)
        self._access = access
        self._intake = Intake()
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
        try:
            return await self._route(scope, receive, send)
        except FmaError as error:
            # OpenAI's clients would otherwise try twice more, and so hold back the error.
            final = [(b"x-should-retry", b"false")] if error.code == "engine_start_failed" else []
            return await asgi.send_error(send, error, final)

    async def close(self) -> None:
        await self._tasks.cancel()
        await self._forwarder.close()

    async def _route(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        path, headers = scope["path"], scope["headers"]
        if path in admin.METHODS:
            self._access.check_administration(headers)
        elif path != "/health" and path not in ui.PATHS:
            self._access.check_inference(headers)
        _check_method(scope["method"], path)
        if path in INFERENCE_PATHS:
            await self._infer(scope, receive, send)
        elif path in admin.METHODS:
            answer = admin.answer(self._control, self._table, scope, receive)
            await asgi.send_json(
                send, await (_soon(answer) if scope["method"] == "GET" else answer)
            )
        elif path == "/metrics":
            await _soon(self._pulse.report())
            await asgi.send_whole(send, await _soon(self._control.metrics()), _PROMETHEUS_TEXT)
        elif path == "/health" and self._table.closing:
            await asgi.send_json(
                send, {"status": "stopping", "requests": self._intake.requests}, 503
            )
        elif path in ui.PATHS:
            await ui.send(path, send)
        elif path == "/health":
            await asgi.send_json(send, {"status": "ok"})
        elif path == "/v1/models":
            await asgi.send_json(send, self._table.catalog.listing())
        else:
            name = path.removeprefix(_ONE_MODEL)
            await asgi.send_json(send, self._table.catalog.describe(name))

    async def _infer(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        model, relay = "", Relay(send)  # Only a name from the catalog may become a label.
        try:
            if self._table.closing:
                raise FmaError("unavailable", "This server is stopping.", retry_after_s=1)
            with Body(self._intake, scope, receive) as incoming:
                body = await incoming.read()
                name = bodies.model_name(body, asgi.header(scope["headers"], b"content-type"))
                model = await self._table.resolve(name)
                await self._forwarder.forward(model, scope, body, relay)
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


def _check_method(method: str, path: str) -> None:
    allowed = "GET" if path.startswith(_ONE_MODEL) else _METHODS.get(path)
    if allowed is None:
        hint = "" if path.startswith(("/v1/", "/fma/")) else " The base URL should end in /v1."
        raise FmaError("not_found", f"There is no route {path[:200]!r}.{hint}")
    if method != allowed:
        raise FmaError("method_not_allowed", f"{path[:200]} takes {allowed}, not {method}.")
