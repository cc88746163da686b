"""The store client calls the gate that holds a response. No call of it wakes an engine."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict
from itertools import chain

import aiohttp

from fma_ray import asgi, engine_proxy
from fma_ray.errors import FmaError, UnreachableError
from fma_ray.gateway.proxy.wait_comments import UNBUFFERED
from fma_ray.gateway.route_cache import RouteCache
from fma_ray.protocol.engine_http import REFUSED_HEADER, SECRET_HEADER
from fma_ray.protocol.gateway import RoutingApi
from fma_ray.protocol.routing import Route
from fma_ray.protocol.stored_responses import (
    RESPONSES_PATH,
    STORE_CALL_PATH,
    StoreCall,
    engine_of,
    not_found_error,
)

_MAX_KNOWN_ROUTES = 4096
_CONTROLLER_TIMEOUT_S = 15.0
# A gate that streams sends a comment every few seconds.
_GATE_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=60)
_STREAM_HEADERS = [(b"content-type", asgi.EVENT_STREAM), *UNBUFFERED.items()]


class StoreClient:
    """Sends `StoreCall`s. Create it inside a running event loop.

    It asks the controller only for a sleeper's route, and only once. A gate takes any secret that
    it has ever had for these calls, so a route is good for as long as its engine lives.
    """

    def __init__(self, routing_api: RoutingApi, route_cache: RouteCache) -> None:
        self._routing_api = routing_api
        self._route_cache = route_cache
        self._routes = OrderedDict[str, Route]()  # By engine, the least recently used first.
        self._session = engine_proxy.open_session()

    def remember(self, route: Route) -> None:
        self._routes[route.engine] = route
        self._routes.move_to_end(route.engine)
        if len(self._routes) > _MAX_KNOWN_ROUTES:
            self._routes.popitem(last=False)

    def route_if_awake(self, response_id: str, model: str) -> Route | None:
        """Return the route to the engine that holds a response, if that is awake as `model`."""
        engine, routes = engine_of(response_id), self._route_cache.routes.get(model, ())
        return next((route for route in routes if route.engine == engine), None)

    async def read(self, call: StoreCall) -> bytes:
        """Return the gate's answer, which is JSON."""
        async with self._open(call) as response:
            return await response.read()

    async def stream(self, call: StoreCall, send: asgi.Send) -> None:
        """Send the gate's events to a client. Raise FmaError only before the first byte."""
        async with self._open(call) as response:
            await asgi.send_head(send, 200, _STREAM_HEADERS)
            try:
                await engine_proxy.copy_body(response, lambda chunk: asgi.send_chunk(send, chunk))
                last_chunk = b""
            except aiohttp.ClientError:
                last_chunk = engine_proxy.broken_stream_event(RESPONSES_PATH)
            await asgi.send_chunk(send, last_chunk, last=True)

    async def close(self) -> None:
        await self._session.close()

    @asynccontextmanager
    async def _open(self, call: StoreCall) -> AsyncIterator[aiohttp.ClientResponse]:
        route = await self._route_to(call.id)
        try:
            async with self._session.post(
                engine_proxy.url(route.url, STORE_CALL_PATH, ""),
                json=asdict(call),
                headers={SECRET_HEADER: route.secret},
                timeout=_GATE_TIMEOUT,
            ) as response:
                if REFUSED_HEADER in response.headers:  # Another engine has its port now.
                    raise not_found_error(call.id)
                if response.status != 200:
                    error = (await response.json())["error"]
                    raise FmaError(error["code"], error["message"])
                yield response
        except aiohttp.ClientError as error:
            self._routes.pop(route.engine, None)
            if isinstance(getattr(error, "os_error", None), ConnectionRefusedError):
                raise not_found_error(call.id) from None
            await self._route_to(call.id)  # This raises the same if the engine is known to be gone.
            message = "The engine that holds this response does not answer. Try again shortly."
            raise FmaError("unavailable", message, retry_after_s=1) from None

    async def _route_to(self, response_id: str) -> Route:
        engine = engine_of(response_id)
        route = engine and (self._routes.get(engine) or await self._look_up(engine))
        if not route:
            raise not_found_error(response_id)
        self.remember(route)
        return route

    async def _look_up(self, engine: str) -> Route | None:
        for route in chain.from_iterable(self._route_cache.routes.values()):
            if route.engine == engine:
                return route
        try:
            async with asyncio.timeout(_CONTROLLER_TIMEOUT_S):
                return await self._routing_api.route_to(engine)
        except TimeoutError:
            message = "The controller, which knows where this response is, does not answer."
            raise UnreachableError(message) from None
