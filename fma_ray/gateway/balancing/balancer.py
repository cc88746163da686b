"""The balancer knows each replica's load from all gateways, and applies the rule in `choice.py`.

A gateway counts its own requests. It learns of the others' in two ways, and no request waits for
either. A replica's gate reports them with each response, which is fresh and needs no controller.
The gateways also exchange their counts through the controller every second, which covers the
replicas that have not just answered this gateway.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain
from random import Random

from fma_ray.errors import FmaError
from fma_ray.gateway.balancing.choice import Replica, choose
from fma_ray.gateway.inflight import InFlightTracker
from fma_ray.gateway.route_cache import RouteCache
from fma_ray.protocol.gateway import RoutingApi
from fma_ray.protocol.routing import LOAD_INTERVAL_S, LOAD_LIFETIME_S, ModelLoad, Route

_NO_REPORT = (0, -math.inf)


class Balancer:
    """Chooses among the replicas of the models that have several. `node` is the gateway's."""

    def __init__(self, route_cache: RouteCache, in_flight: InFlightTracker, node: str) -> None:
        self._route_cache = route_cache
        self._in_flight = in_flight
        self._node = node
        self._random = Random()
        # By engine: the other gateways' requests, and when that was reported.
        self._others: dict[str, tuple[int, float]] = {}
        self._popular: Mapping[str, frozenset[int]] = {}  # By model.
        self._prefixes: dict[str, dict[str, Sequence[int]]] = {}  # By model and request.

    def add_request(self, model: str, request_id: str, prefixes: Sequence[int]) -> None:
        """Count a request towards the popularity of its prefixes, until `remove_request`."""
        self._prefixes.setdefault(model, {})[request_id] = prefixes

    def remove_request(self, model: str, request_id: str) -> None:
        del self._prefixes[model][request_id]
        if not self._prefixes[model]:
            del self._prefixes[model]

    def choose(
        self, model: str, routes: Sequence[Route], prefixes: Sequence[int], holder: Route | None
    ) -> Route:
        """Return one of two or more `routes` for a request. Send it before the next `await`.

        The request goes by its shortest prefix that is not popular. A popular one is too much for
        one replica, and is soon cached by all.
        """
        popular, oldest_s = self._popular.get(model, ()), time.monotonic() - LOAD_LIFETIME_S
        replicas = []
        for route in routes:
            others, at_s = self._others.get(route.engine, _NO_REPORT)
            own = self._in_flight.count(route.engine)
            replicas.append(Replica(route=route, own=own, others=others if at_s > oldest_s else 0))
        prefix = next((each for each in prefixes if each not in popular), None)
        return choose(replicas, prefix=prefix, holder=holder, node=self._node, random=self._random)

    def on_gate_report(self, engine: str, others: int) -> None:
        """Record how many requests an engine has from other gateways, by its gate's count."""
        self._others[engine] = (others, time.monotonic())

    async def share_load(self, routing_api: RoutingApi, gateway_id: str) -> None:
        """Exchange counts with the other gateways by way of the controller, until cancelled."""
        while True:
            with suppress(FmaError):
                await self.exchange(routing_api, gateway_id)
            await asyncio.sleep(LOAD_INTERVAL_S)

    async def exchange(self, routing_api: RoutingApi, gateway_id: str) -> None:
        """Exchange counts once, unless no model has several replicas."""
        if not (report := self._own_load()):
            self._others.clear()
            return
        shared = await routing_api.share_load(gateway_id, report)
        now_s = time.monotonic()
        # The controller's counts are up to an interval old, so a gate's report since then stays.
        known, self._others = self._others, {}
        for engine, others in shared.others.items():
            latest = known.get(engine, _NO_REPORT)
            self._others[engine] = max((others, now_s - LOAD_INTERVAL_S), latest, key=_time)
        self._popular = shared.popular

    def _own_load(self) -> dict[str, ModelLoad]:
        return {
            model: ModelLoad(
                requests={route.engine: self._in_flight.count(route.engine) for route in routes},
                prefixes=Counter(chain.from_iterable(self._prefixes.get(model, {}).values())),
            )
            for model, routes in self._route_cache.routes.items()
            if len(routes) > 1
        }


def _time(report: tuple[int, float]) -> float:
    return report[1]
