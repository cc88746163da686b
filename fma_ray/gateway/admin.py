"""The admin API, under /fma/v1, passes administrators' calls on to the controller.

A model's name goes in the query or the body and never in the path, so that any name works.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable, Container
from functools import partial
from typing import TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fma_ray.config import from_data
from fma_ray.errors import FmaError, UnreachableError
from fma_ray.gateway import admin_body, async_commands, model_field
from fma_ray.gateway.body_limits import BodyBudget, BodyReader
from fma_ray.gateway.keys.endpoints import KEYS_PATH, REVOKE_PATH, KeyEndpoints
from fma_ray.gateway.request_routes import RequestRoutes
from fma_ray.gateway.responses import json_response
from fma_ray.gateway.route_cache import RouteCache
from fma_ray.protocol.gateway import AdminApi

APPLY_PATH = "/fma/v1/apply"
# Only reads have a timeout. A wake or an apply may take as long as a download does.
READ_TIMEOUT_S = 10.0

_EVENT_NUMBER = re.compile(r"[0-9]{1,18}")
_UNIX_TIME = re.compile(r"[0-9]{1,12}(\.[0-9]{1,20})?")
_LOG_AND_OFFSET = re.compile(r"([\w-]{1,64}):(\d{1,18})")

T = TypeVar("T")


class _ApplyRequest(msgspec.Struct, forbid_unknown_fields=True):
    config: dict[str, object]
    dry_run: bool = False


class _DrainRequest(msgspec.Struct, forbid_unknown_fields=True):
    node: str
    undo: bool = False


async def with_read_timeout(call: Awaitable[T]) -> T:
    """Await a read from the controller, and raise UnreachableError if it takes too long."""
    try:
        return await asyncio.wait_for(call, READ_TIMEOUT_S)
    except TimeoutError:
        raise UnreachableError("The controller does not answer. Try again shortly.") from None


class AdminEndpoints:
    """The handlers of the admin API. Each returns the JSON value of its response."""

    def __init__(
        self,
        admin_api: AdminApi,
        route_cache: RouteCache,
        body_budget: BodyBudget,
        keys: KeyEndpoints,
        request_routes: RequestRoutes,
    ) -> None:
        self._admin_api = admin_api
        self._route_cache = route_cache
        self._body_budget = body_budget
        self._keys = keys
        self._request_routes = request_routes
        self._async_commands = async_commands.AsyncCommands()

    def routes(self) -> list[Route]:
        # One route has all of a path's methods, so that a 405 names them all.
        tables: dict[str, Container[str]] = {"GET": _GET_HANDLERS, "POST": _POST_HANDLERS}
        return [
            Route(
                path,
                partial(self._serve, path),
                methods=[method for method, handlers in tables.items() if path in handlers],
            )
            for path in METHODS
        ]

    async def status(self, _: Request) -> object:
        return (await self._admin_api.status()).model_dump()

    async def logs(self, request: Request) -> object:
        """Return the output of a model's engines since the cursor.

        The cursor holds an offset for each log that the client has begun to read. Any other log
        begins with a title line.
        """
        model = await self._model_of(request.query_params.get("model", ""))
        cursor = request.query_params.get("cursor", "")
        offsets = {log: int(offset) for log, offset in _LOG_AND_OFFSET.findall(cursor)}
        chunks = [each for each in await self._admin_api.logs(model, offsets) if each.next_offset]
        text = "".join(
            chunk.text if chunk.log in offsets else f"==> {chunk.log} <==\n{chunk.text}"
            for chunk in chunks
        )
        next_cursor = ",".join(f"{chunk.log}:{chunk.next_offset}" for chunk in chunks)
        return {"model": model, "text": text, "cursor": next_cursor or cursor}

    async def events(self, request: Request) -> object:
        name = request.query_params.get("model")
        model = await self._model_of(name) if name else None
        after = request.query_params.get("after") or "0"
        if not _EVENT_NUMBER.fullmatch(after):
            raise FmaError("invalid_request", "`after` should be the number of an event.")
        events = await self._admin_api.events(int(after), model)
        return {"events": [event.model_dump() for event in events]}

    async def timeline(self, request: Request) -> object:
        after = request.query_params.get("after") or "0"
        if not _UNIX_TIME.fullmatch(after):
            raise FmaError("invalid_request", "`after` should be a Unix time, in seconds.")
        return (await self._admin_api.timeline(float(after))).model_dump()

    async def apply(self, body: bytes) -> object:
        """Apply a new config, and return its changes. The rollout goes on if the client leaves."""
        request = admin_body.decode(body, _ApplyRequest, "`config` and optionally `dry_run`")
        config = await asyncio.to_thread(from_data, request.config, ask_hub=True)
        changes = await self._admin_api.apply(config, request.dry_run)
        await self._route_cache.refresh_models()
        return {"changes": [change.model_dump() for change in changes]}

    async def wake(self, body: bytes) -> object:
        model = await self._model_in(body)
        return {"model": model, "state": "awake", "start": await self._admin_api.wake(model)}

    async def sleep(self, body: bytes) -> object:
        model = await self._model_in(body)
        return {"model": model, "state": await self._admin_api.sleep(model)}

    async def stop(self, body: bytes) -> object:
        model = await self._model_in(body)
        return {"model": model, "state": await self._admin_api.stop(model)}

    async def drain(self, body: bytes) -> object:
        """Begin or undo a node's drain. It answers at once, so a client calls again to wait."""
        request = admin_body.decode(body, _DrainRequest, "`node` and optionally `undo`")
        waiting_for = await with_read_timeout(self._admin_api.drain(request.node, request.undo))
        return {"node": request.node, "waiting_for": waiting_for}

    async def _model_in(self, body: bytes) -> str:
        return await self._model_of(model_field.from_json(body))

    async def _model_of(self, name: str) -> str:
        """Return the model whose engines serve `name`, which may be an adapter or a preset."""
        return (await self._route_cache.resolve(name)).model

    async def _serve(self, path: str, request: Request) -> Response:
        if request.method != "POST":
            return json_response(await with_read_timeout(_GET_HANDLERS[path](self, request)))
        with BodyReader(self._body_budget, request.scope, request.receive) as reader:
            command = _POST_HANDLERS[path](self, await reader.read())
            if path in async_commands.PATHS and async_commands.is_preferred(request):
                return await self._async_commands.respond(command)
            return json_response(await command)


_GetHandler = Callable[[AdminEndpoints, Request], Awaitable[object]]
_PostHandler = Callable[[AdminEndpoints, bytes], Awaitable[object]]

_GET_HANDLERS: dict[str, _GetHandler] = {
    "/fma/v1/status": AdminEndpoints.status,
    "/fma/v1/logs": AdminEndpoints.logs,
    "/fma/v1/events": AdminEndpoints.events,
    KEYS_PATH: lambda endpoints, _: endpoints._keys.listing(),
    "/fma/v1/requests": lambda endpoints, request: endpoints._request_routes.requests(request),
    "/fma/v1/usage": lambda endpoints, request: endpoints._request_routes.usage(request),
    "/fma/v1/timeline": AdminEndpoints.timeline,
}
_POST_HANDLERS: dict[str, _PostHandler] = {
    APPLY_PATH: AdminEndpoints.apply,
    "/fma/v1/wake": AdminEndpoints.wake,
    "/fma/v1/sleep": AdminEndpoints.sleep,
    "/fma/v1/stop": AdminEndpoints.stop,
    "/fma/v1/drain": AdminEndpoints.drain,
    KEYS_PATH: lambda endpoints, body: endpoints._keys.create(body),
    REVOKE_PATH: lambda endpoints, body: endpoints._keys.revoke(body),
}

# A method of each admin path. The gateway requires an admin credential on exactly these paths.
METHODS = dict.fromkeys(_GET_HANDLERS, "GET") | dict.fromkeys(_POST_HANDLERS, "POST")
