"""Each gateway caches the controller's route table, so that an awake model needs no actor call.

The cache may be stale. That is safe, because the gate of an engine that is not awake refuses the
request, and the gateway then asks the controller.
"""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress

from fma_ray.errors import FmaError
from fma_ray.gateway.catalog import Catalog
from fma_ray.protocol.gateway import RoutingApi
from fma_ray.protocol.routing import ModelTraits, Route, Target

logger = logging.getLogger(__name__)

# During a run of switches, more frequent polls would compete with requests for the controller.
_MIN_POLL_INTERVAL_S = 0.1
_RETRY_INTERVAL_S = 1.0
_REFRESH_TIMEOUT_S = 3.0
# A route may have failed for a fault of the network, of which no new route table would follow.
_DROPPED_FOR_S = 30.0


class RouteCache:
    """The models' names, traits and routes to awake engines, as this gateway last saw them."""

    def __init__(self, routing_api: RoutingApi, names: Mapping[str, Target]) -> None:
        self.catalog = Catalog(names)
        self.traits: Mapping[str, ModelTraits] = {}  # By model.
        self.closing = False  # The controller has announced that the server is stopping.
        self._routing_api = routing_api
        self._routes: dict[str, list[Route]] = {}
        self._published: Mapping[str, list[Route]] = {}  # The routes of the last route table.
        self._has_synced = False

    @property
    def routes(self) -> Mapping[str, list[Route]]:
        """The routes to the awake engines, by model."""
        return self._routes

    async def resolve(self, name: str, granted: frozenset[str] | None = None) -> Target:
        """Return what a name stands for, or raise an error if it is unknown or not `granted`."""
        # Until the first route table arrives, the catalog lacks the names that `fma apply` added.
        if not self._has_synced and name not in self.catalog.limited_to(granted):
            await self.refresh_models()
        return self.catalog.limited_to(granted).resolve(name)

    async def refresh_models(self) -> None:
        """Fetch the names and traits from the controller. Keep the old ones if it is silent."""
        with suppress(FmaError, TimeoutError):
            async with asyncio.timeout(_REFRESH_TIMEOUT_S):
                self.catalog = Catalog(await self._routing_api.names())
                described = await self._routing_api.describe()
                self.traits = {model: traits for model, (traits, _) in described.items()}

    def add(self, model: str, route: Route) -> None:
        """Remember a route that the controller has given, ahead of the next route table."""
        routes = self._routes.get(model, [])
        if route not in routes:
            self._routes[model] = [*routes, route]

    def drop(self, model: str, route: Route) -> None:
        """Forget a route that has failed, for a while or until the next route table."""
        if route in (routes := self._routes.get(model, ())):
            self._routes[model] = [known for known in routes if known != route]
            asyncio.get_running_loop().call_later(_DROPPED_FOR_S, self._restore, model, route)

    def _restore(self, model: str, route: Route) -> None:
        if route in self._published.get(model, ()):
            self.add(model, route)

    async def follow_controller(self) -> None:
        """Long-poll the controller for each new version of its route table, until cancelled."""
        version = None
        while True:
            try:
                update = await self._routing_api.routes(version)
            except FmaError as error:
                logger.warning("Serving from the last known routes: %s", error)
                await asyncio.sleep(_RETRY_INTERVAL_S)
                continue
            version = update.version
            self._published, self._routes = update.routes, dict(update.routes)
            self._has_synced = True
            self.closing = update.closing
            if update.names is not None:
                self.catalog = Catalog(update.names)
            if update.traits is not None:
                self.traits = update.traits
            await asyncio.sleep(_MIN_POLL_INTERVAL_S)
