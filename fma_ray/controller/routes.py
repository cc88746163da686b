"""The names of the models and the routes of those awake, which gateways follow by long polling."""

import asyncio
import secrets
from collections.abc import Mapping

from fma_ray.protocol.routing import Route, RouteUpdate
from fma_ray.tasks import until


class RouteTable:
    def __init__(self) -> None:
        self._routes: dict[str, list[Route]] = {}
        self._names: Mapping[str, str] = {}
        # Random, so that a version from before a restart is never taken for the current one.
        self._version = self._names_version = secrets.randbits(62)
        self._closing = False
        self._changed = asyncio.Event()

    def set(self, model: str, routes: list[Route]) -> None:
        if routes:
            self._routes[model] = routes
        else:
            self._routes.pop(model, None)
        self._version += 1
        self._changed.set()

    def rename(self, names: Mapping[str, str]) -> None:
        if names == self._names:
            return
        self._version += 1
        self._names, self._names_version = names, self._version
        self._changed.set()

    def close(self) -> None:
        self._closing = True
        self._version += 1
        self._changed.set()

    async def after(self, version: int | None) -> RouteUpdate:
        await until(self._changed, lambda: version != self._version)
        has_names = version is not None and self._names_version <= version <= self._version
        names = None if has_names else self._names
        return RouteUpdate(
            version=self._version, routes=dict(self._routes), names=names, closing=self._closing
        )
