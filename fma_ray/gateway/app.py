"""The gateway's routes."""

from collections.abc import Mapping

from fma_ray import asgi, ui
from fma_ray.engines.gate import INFERENCE_PATHS
from fma_ray.errors import FmaError
from fma_ray.gateway import admin, bodies
from fma_ray.gateway.access import Access
from fma_ray.gateway.control import Control
from fma_ray.gateway.forwarder import Forwarder
from fma_ray.gateway.table import LocalTable

_ONE_MODEL = "/v1/models/"
_METHODS = {
    "/health": "GET",
    "/v1/models": "GET",
    **dict.fromkeys(INFERENCE_PATHS, "POST"),
    **dict.fromkeys(ui.PATHS, "GET"),
    **admin.METHODS,
}


class Gateway:
    """Create it inside a running event loop. `names` maps every name and alias to its model."""

    def __init__(self, control: Control, names: Mapping[str, str], access: Access) -> None:
        self._control = control
        self._table = LocalTable(control, names)
        self._access = access
        self._forwarder = Forwarder(control, self._table)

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

    async def _route(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        path, headers = scope["path"], scope["headers"]
        if path in admin.METHODS:
            self._access.check_administration(headers)
        elif path != "/health" and path not in ui.PATHS:
            self._access.check_inference(headers)
        _check_method(scope["method"], path)
        if path in INFERENCE_PATHS:
            body = await asgi.read_body(receive)
            name = bodies.model_name(body, asgi.header(headers, b"content-type"))
            await self._forwarder.forward(await self._table.resolve(name), scope, body, send)
        elif path in admin.METHODS:
            await asgi.send_json(
                send, await admin.answer(self._control, self._table, scope, receive)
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

    async def _lifespan(self, receive: asgi.Receive, send: asgi.Send) -> None:
        await receive()
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await self._forwarder.close()
        await send({"type": "lifespan.shutdown.complete"})


def _check_method(method: str, path: str) -> None:
    allowed = "GET" if path.startswith(_ONE_MODEL) else _METHODS.get(path)
    if allowed is None:
        hint = "" if path.startswith(("/v1/", "/fma/")) else " The base URL should end in /v1."
        raise FmaError("not_found", f"There is no route {path[:200]!r}.{hint}")
    if method != allowed:
        raise FmaError("method_not_allowed", f"{path[:200]} takes {allowed}, not {method}.")
