"""A gateway's copy of the controller's table: the models' names, and where those awake are."""

import asyncio
import logging
import random
from collections.abc import Mapping
from contextlib import suppress

from fma_ray.errors import FmaError
from fma_ray.gateway.catalog import Catalog
from fma_ray.gateway.flights import Flights
from fma_ray.protocol.gateway import RoutingApi
from fma_ray.protocol.routing import Route, least_loaded

logger = logging.getLogger(__name__)

# In a run of switches, tables would only compete with the requests for the controller's time.
_INTERVAL_S = 0.1
_NAMES_TIMEOUT_S = 3.0


class LocalTable:
    def __init__(self, control: RoutingApi, names: Mapping[str, str]) -> None:
        self.catalog = Catalog(names)
        self.closing = False
        self._control = control
        self._routes: dict[str, list[Route]] = {}
        self._following = False

    async def resolve(self, name: str) -> str:
        # Until the first table, the names are those from before any `fma apply`.
        if name not in self.catalog and not self._following:
            await self.refresh_names()
        return self.catalog.resolve(name)

    async def refresh_names(self) -> None:
        with suppress(FmaError, TimeoutError):
            self.catalog.names = await asyncio.wait_for(self._control.names(), _NAMES_TIMEOUT_S)

    def least_loaded(self, model: str, flights: Flights) -> Route | None:
        """Return the replica with the fewest requests from this gateway.

        Ties are broken at random, or every idle gateway would choose the same one.
        """
        routes = self._routes.get(model, ())
        return (
            least_loaded(routes, lambda r: flights.count(r.engine), random.random)
            if routes
            else None
        )

    def add(self, model: str, route: Route) -> None:
        if route not in (known := self._routes.get(model, [])):
            self._routes[model] = [*known, route]

    def drop(self, model: str, route: Route) -> None:
        self._routes[model] = [known for known in self._routes.get(model, ()) if known != route]

    async def follow(self) -> None:
        version = None
        while True:
            try:
                table = await self._control.routes(version)
            except FmaError as error:
                logger.warning("Serving from the last known routes: %s", error)
                await asyncio.sleep(1)
                continue
            version, self._routes, self._following = table.version, table.routes, True
            self.closing = table.closing
            if table.names is not None:
                self.catalog.names = table.names
            await asyncio.sleep(_INTERVAL_S)
