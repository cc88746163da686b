"""The table of awake models, which gateways follow by long polling."""

import asyncio
import secrets

from fma_ray.launcher.messages import Route
from fma_ray.tasks import until


class RouteTable:
    def __init__(self) -> None:
        self._routes: dict[str, Route] = {}
        # Random, so that a version from before a restart is never taken for the current one.
        self._version = secrets.randbits(62)
        self._changed = asyncio.Event()

    def set(self, model: str, route: Route | None) -> None:
        if route:
            self._routes[model] = route
        else:
            self._routes.pop(model, None)
        self._version += 1
        self._changed.set()

    async def after(self, version: int | None) -> tuple[int, dict[str, Route]]:
        await until(self._changed, lambda: version != self._version)
        return self._version, dict(self._routes)
