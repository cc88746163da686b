"""A gateway drains when its node's hook asks for that, or when the whole cluster ends.

It reports to the controller, which takes the engines off the node and says when the node may end.
If the controller stays away, the gateway asks the node's engines for their requests itself.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import suppress

import aiohttp

from fma_ray import engine_proxy
from fma_ray.errors import FmaError
from fma_ray.gateway.draining import clients, hook_socket
from fma_ray.gateway.draining.clients import Clients
from fma_ray.gateway.http_protocol import close_idle_connections
from fma_ray.gateway.outbox import Outbox
from fma_ray.gateway.proxy.inference import InferenceEndpoint
from fma_ray.gateway.route_cache import RouteCache
from fma_ray.protocol.drain import DRAINED, DrainApi, DrainProgress, DrainReport, DrainRequest
from fma_ray.protocol.engine_http import IN_FLIGHT_PATH, SECRET_HEADER
from fma_ray.protocol.routing import Route
from fma_ray.units import plural

logger = logging.getLogger(__name__)

INTERVAL_S = 0.25
CONTROLLER_PATIENCE_S = 15.0  # A controller that restarts is back within this time.
_RETRY_S = 1.0
_FLUSH_TIMEOUT_S = 5.0
_ENGINE_TIMEOUT_S = 5.0


class NodeDrain:
    """The drain of one gateway's node, which cannot be undone."""

    def __init__(
        self,
        api: DrainApi,
        *,
        node: str,
        gateway_id: str,
        clients: Clients,
        inference: InferenceEndpoint,
        outbox: Outbox,
        route_cache: RouteCache,
    ) -> None:
        self._api = api
        self._node = node
        self._gateway_id = gateway_id
        self._clients = clients
        self._inference = inference
        self._outbox = outbox
        self._route_cache = route_cache
        self._request = DrainRequest()
        self._progress = DrainProgress(waiting_for="the controller")
        self._answered_s = 0.0
        self._status = "The node is draining."

    async def run(self, socket_path: str) -> None:
        """Serve the hook, and carry out the drain when it comes, until cancelled."""
        async with asyncio.TaskGroup() as group:
            group.create_task(hook_socket.serve(socket_path, self._follow))
            asking = group.create_task(self._await_cluster_drain())
            await self._clients.draining.wait()
            asking.cancel()
            group.create_task(self._report())
            await self._finish()

    def _begin(self, request: DrainRequest) -> None:
        if not self._clients.draining.is_set():
            logger.warning("This gateway's node is draining.")
            self._answered_s = time.monotonic()
            self._clients.begin_drain()
        self._request = request

    async def _follow(self, request: DrainRequest) -> AsyncIterator[str]:
        self._begin(request)
        while self._status != DRAINED:
            yield self._status
            await asyncio.sleep(INTERVAL_S)
        yield DRAINED

    async def _await_cluster_drain(self) -> None:
        while True:
            try:
                if request := await self._api.await_drain(self._node):
                    return self._begin(request)
            except FmaError:
                await asyncio.sleep(_RETRY_S)

    async def _report(self) -> None:
        while True:
            requests, has_left = self._requests(), self._clients.have_left
            if has_left and not requests:  # The head may end as soon as it has this report.
                await self._outbox.flush(_FLUSH_TIMEOUT_S)
            report = DrainReport(
                node=self._node,
                gateway=self._gateway_id,
                request=self._request,
                elapsed_s=self._clients.elapsed_s,
                has_left=has_left,
                requests=requests,
            )
            with suppress(FmaError):
                self._progress = await self._api.report_drain(report)
                self._answered_s = time.monotonic()
            await asyncio.sleep(INTERVAL_S)

    async def _finish(self) -> None:
        while True:
            close_idle_connections(clients.QUIET_S)
            if not (waiting_for := await self._waiting_for()):
                break
            self._status = f"Waiting for {waiting_for}."
            await asyncio.sleep(INTERVAL_S)
        self._clients.refuse_more()
        close_idle_connections(0)
        await self._outbox.flush(_FLUSH_TIMEOUT_S)
        self._status = DRAINED

    async def _waiting_for(self) -> str | None:
        if time.monotonic() < self._answered_s + CONTROLLER_PATIENCE_S:
            if self._progress.waiting_for:
                return self._progress.waiting_for
        elif requests := await self._requests_on_engines():
            return f"{plural(requests, 'request')} on its engines, without the controller"
        if requests := self._requests():
            return f"{plural(requests, 'request')} through its gateway"
        return None if self._clients.have_left else "its gateway's clients to leave"

    def _requests(self) -> int:
        # A background response is active, though its client's request has been answered.
        return max(self._clients.open_requests, self._inference.active_requests)

    async def _requests_on_engines(self) -> int:
        awake = (route for routes in self._route_cache.routes.values() for route in routes)
        known = (*self._progress.engines, *awake)
        local = {route.engine: route for route in known if route.node == self._node}
        async with engine_proxy.open_session() as session:
            return sum(await asyncio.gather(*(_in_flight(session, r) for r in local.values())))


async def _in_flight(session: aiohttp.ClientSession, route: Route) -> int:
    """Ask an engine's gate for its running and paused requests. One that has ended has none."""
    url, headers = route.url + IN_FLIGHT_PATH, {SECRET_HEADER: route.secret}
    try:
        async with asyncio.timeout(_ENGINE_TIMEOUT_S), session.get(url, headers=headers) as answer:
            answer.raise_for_status()
            return int((await answer.json())["in_flight"])
    except aiohttp.ClientError:
        return 0
    except TimeoutError:  # It may be too busy to answer.
        return 1
