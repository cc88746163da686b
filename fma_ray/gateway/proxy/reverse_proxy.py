"""The reverse proxy finds an awake engine for a request, and retries while that is safe.

There are two kinds of retry, and both happen only before the client has seen any of the answer:

- If the engine never took the request, because its gate or its port was closed, the proxy tries
  the model's other replicas. It then asks the controller for a route, many times if need be.
- If the engine died while it had the request, the proxy resends the request once, unless the
  request seems to have caused the crash. See `crash_attribution.py`.
"""

import asyncio
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from urllib.parse import quote

import aiohttp
import msgspec

from fma_ray import asgi, engine_proxy
from fma_ray.errors import FmaError, log_hint
from fma_ray.gateway.balancing.balancer import Balancer
from fma_ray.gateway.balancing.prefixes import prefix_hashes
from fma_ray.gateway.inflight import InFlightTracker
from fma_ray.gateway.proxy.controller_queue import ControllerQueue
from fma_ray.gateway.proxy.crash_attribution import CrashAttribution, InterruptedRequest
from fma_ray.gateway.proxy.engine_connections import ConnectionPool, NotConnectedError
from fma_ray.gateway.proxy.exchange import Attempt, Exchange
from fma_ray.gateway.proxy.response_streamer import ResponseStreamer
from fma_ray.gateway.proxy.usage_reader import ASK_FOR_USAGE, UsageReader
from fma_ray.gateway.route_cache import RouteCache
from fma_ray.protocol.engine_http import (
    ADAPTER_HEADER,
    LOAD_HEADER,
    REQUEST_HEADER,
    SECRET_HEADER,
    TICKET_HEADER,
)
from fma_ray.protocol.gateway import RoutingApi
from fma_ray.protocol.request_metrics import RequestOutcome
from fma_ray.protocol.routing import Route, Target
from fma_ray.protocol.waits import WaitCause

# The retries must outlast the time in which the controller still names a dead engine. It learns of
# a crash only once the engine's processes are gone, which takes seconds, and of a lost node only
# once that has been silent for a while.
_RETRY_DELAYS_S = (0, 0.02, 0.1, 0.3, 0.5, 1, 1, *[2] * 12)
_CRASH_REPORT_TIMEOUT_S = 15.0  # Longer than the controller itself waits for the launchers.
_CONNECT_ERRORS = (NotConnectedError, aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)


class _ProxiedRequest(msgspec.Struct, kw_only=True):
    id: str
    model: str
    adapter: str | None  # For ADAPTER_HEADER.
    scope: asgi.Scope
    body: bytes
    streamer: ResponseStreamer
    exchange: Exchange
    prefixes: Sequence[int]  # They are found only if the model has several replicas.


@dataclass(frozen=True, kw_only=True)
class _FailedAttempt:
    """An attempt that ended before any of a response had been sent to the client."""

    engine: str
    cause: str  # A clause for the client's error message.
    reached_engine: bool  # The engine may have begun to work on the request.
    duration_s: float
    was_refused: bool = False  # The engine is alive, and its gate is closed.


class ReverseProxy:
    """Sends inference requests to engines. Create it inside a running event loop.

    It does not watch for a client that leaves. Serve then cancels the request's task, which closes
    the connection to the engine too.
    """

    def __init__(
        self,
        routing_api: RoutingApi,
        route_cache: RouteCache,
        in_flight: InFlightTracker,
        balancer: Balancer,
        gateway_id: str,
    ) -> None:
        self.queue = ControllerQueue(routing_api, in_flight, gateway_id)
        self._routing_api = routing_api
        self._route_cache = route_cache
        self._in_flight = in_flight
        self._balancer = balancer
        self._ask_for_load = (LOAD_HEADER, gateway_id)
        self._ids = (f"{gateway_id}-{number}" for number in count())
        self._connections = ConnectionPool()
        self._session = engine_proxy.open_session()
        self._crashes = CrashAttribution()

    async def forward(
        self,
        target: Target,
        scope: asgi.Scope,
        body: bytes,
        streamer: ResponseStreamer,
        exchange: Exchange,
    ) -> None:
        """Send a request to an engine of the target's model, and its response to the client."""
        prefixes: Sequence[int] = ()
        if self._has_replicas(target.model):
            prefixes = prefix_hashes(scope["path"], body, target.served_name)
        request = _ProxiedRequest(
            id=next(self._ids),
            model=target.model,
            adapter=None if target.from_flag else target.adapter,
            scope=scope,
            body=body,
            streamer=streamer,
            exchange=exchange,
            prefixes=prefixes,
        )
        if prefixes:
            self._balancer.add_request(request.model, request.id, prefixes)
        try:
            if failure := await self._deliver(request):
                with self._crashes.add_request(failure.engine) as interrupted:
                    with streamer.trace.waits.timing(WaitCause.RETRY):
                        await self._wait_to_resend(request, failure.engine, interrupted)
                    streamer.trace.waits.add(WaitCause.RETRY, failure.duration_s)
                    await self._resend(request, interrupted)
        finally:
            if prefixes:
                self._balancer.remove_request(request.model, request.id)

    async def close(self) -> None:
        await self.queue.close()
        self._connections.close()
        await self._session.close()

    async def _deliver(
        self, request: _ProxiedRequest, interrupted: InterruptedRequest | None = None
    ) -> _FailedAttempt | None:
        """Try routes until an engine takes the request. Return the failure if that engine dies.

        Each replica in the cache is tried once, which needs no controller. After that, the
        controller chooses. `interrupted` is given when the request is resent after a crash.
        """
        trace = request.streamer.trace
        failed = set(interrupted.dead_engines) if interrupted else set()  # Engines.
        delays_s = iter(_RETRY_DELAYS_S)
        while True:
            route = self._cached_route(request, failed)
            has_ticket = route is None
            if route is None:
                trace.engine = trace.usage = None
                route = await self.queue.acquire(request.model, trace)
                self._route_cache.add(request.model, route)
            # Until the controller learns that an engine has died, it may name that engine again.
            is_known_dead = interrupted is not None and route.engine in interrupted.dead_engines
            if interrupted and not is_known_dead:
                interrupted.mark_resent()

            failure = await self._attempt(request, route, has_ticket)
            if failure is None:
                return None
            self._route_cache.drop(request.model, route)
            if failure.reached_engine and not is_known_dead:
                return failure

            failed.add(route.engine)
            trace.engine = trace.usage = None
            # A request that waits for its adapter's download is refused at every sleep of the
            # base, and a download may outlast any number of those.
            awaits_adapter = bool(request.adapter and failure.was_refused)
            cause = WaitCause.ADAPTER if awaits_adapter else WaitCause.RETRY
            trace.waits.add(cause, failure.duration_s)
            if self._untried_routes(request.model, failed):
                continue
            delay_s = next(delays_s, _RETRY_DELAYS_S[-1] if awaits_adapter else None)
            if delay_s is None:
                raise _engine_failed_error(request.model, failure.cause)
            with trace.waits.timing(WaitCause.RETRY):
                await asyncio.sleep(delay_s)

    def _has_replicas(self, model: str) -> bool:
        return len(self._route_cache.routes.get(model, ())) > 1

    def _untried_routes(self, model: str, failed: Collection[str]) -> Sequence[Route]:
        routes = self._route_cache.routes.get(model, ())
        return [route for route in routes if route.engine not in failed] if failed else routes

    def _cached_route(self, request: _ProxiedRequest, failed: Collection[str]) -> Route | None:
        """Return the route to an awake replica that has not `failed`, if one is known."""
        routes = self._untried_routes(request.model, failed)
        if len(routes) > 1:
            holder = request.exchange.preferred_route
            return self._balancer.choose(request.model, routes, request.prefixes, holder)
        return routes[0] if routes else None

    async def _attempt(
        self, request: _ProxiedRequest, route: Route, has_ticket: bool
    ) -> _FailedAttempt | None:
        """Send the request once. Return None if the client has had a response, even a cut one."""
        trace, began_s = request.streamer.trace, time.monotonic()
        trace.engine = route.engine
        trace.usage = usage = UsageReader(route, request.id)
        try:
            async with self._in_flight.track(route.engine):
                if await request.exchange.run(self._describe(request, route, has_ticket, usage)):
                    return None
        except asyncio.CancelledError:
            if trace.outcome is RequestOutcome.CANCELLED:
                trace.follow_up = partial(usage.look_up, self._session)
            raise
        except (aiohttp.ClientError, TimeoutError) as error:
            if request.streamer.has_begun:
                await request.streamer.end_broken_response()
                return None
            return _FailedAttempt(
                engine=route.engine,
                # The TimeoutError with which the heartbeat aborts a request has no message.
                cause="its connection broke" if str(error) else "it stopped responding",
                reached_engine=not isinstance(error, _CONNECT_ERRORS),
                duration_s=time.monotonic() - began_s,
            )
        return _FailedAttempt(
            engine=route.engine,
            cause="it keeps refusing requests",
            reached_engine=False,
            duration_s=time.monotonic() - began_s,
            was_refused=True,
        )

    def _describe(
        self, request: _ProxiedRequest, route: Route, has_ticket: bool, usage: UsageReader
    ) -> Attempt:
        own_headers = [(SECRET_HEADER, route.secret), (REQUEST_HEADER, request.id), ASK_FOR_USAGE]
        if has_ticket:
            own_headers.append((TICKET_HEADER, "1"))
        if request.adapter:
            own_headers.append((ADAPTER_HEADER, quote(request.adapter, safe="")))
        if has_replicas := self._has_replicas(request.model):
            own_headers.append(self._ask_for_load)
        scope = request.scope
        client_headers = [  # They are sent in UTF-8.
            (name.decode("latin-1"), value.decode(errors="replace"))
            for name, value in scope["headers"]
        ]
        return Attempt(
            connections=self._connections,
            session=self._session,
            route=route,
            target=engine_proxy.request_target(
                scope["path"], scope["query_string"].decode("latin-1")
            ),
            body=request.body,
            headers=engine_proxy.forwarded_headers(client_headers) + own_headers,
            streamer=request.streamer,
            usage=usage,
            on_load_report=self._balancer.on_gate_report if has_replicas else None,
        )

    async def _wait_to_resend(
        self, request: _ProxiedRequest, dead_engine: str, interrupted: InterruptedRequest
    ) -> None:
        """Wait until the request may be resent. Raise an error if it caused the crash."""
        blamed_id = await self._blamed_request(dead_engine)
        if blamed_id == request.id:
            if not await interrupted.wait_for_another_cause():
                raise _crashed_on_request_error(request.model)
        elif blamed_id:
            await interrupted.wait_for_earlier_requests()

    async def _resend(self, request: _ProxiedRequest, interrupted: InterruptedRequest) -> None:
        """Send the request to one more engine.

        If that dies too, the request may be the cause whether it is blamed or not, so it fails.
        """
        if failure := await self._deliver(request, interrupted):
            interrupted.record_crash(failure.engine)
            if await self._blamed_request(failure.engine) == request.id:
                raise _crashed_on_request_error(request.model)
            raise _engine_failed_error(request.model, failure.cause)

    async def _blamed_request(self, engine: str) -> str | None:
        """Return the id of the request that the launcher blames for the engine's crash, if any."""
        with suppress(FmaError, TimeoutError):
            call = self._routing_api.crashing_request(engine)
            return await asyncio.wait_for(call, _CRASH_REPORT_TIMEOUT_S)
        return None


def _crashed_on_request_error(model: str) -> FmaError:
    message = f"The engine of {model} crashed on this request, so it was not sent to another."
    return FmaError("engine_failed", f"{message} {log_hint(model)}")


def _engine_failed_error(model: str, cause: str) -> FmaError:
    return FmaError("engine_failed", f"The engine of {model} failed: {cause}. {log_hint(model)}")
