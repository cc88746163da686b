"""The route table lists the models' names, traits and awake engines, for gateways to long-poll."""

from collections.abc import Mapping

from fma_ray.protocol.routing import ModelTraits, Route, RouteUpdate, Target
from fma_ray.tasks import Version


class RouteTable:
    """The table, with a version that rises at each change."""

    def __init__(self) -> None:
        self._routes: dict[str, list[Route]] = {}  # Only models with an awake engine are here.
        self._names: Mapping[str, Target] = {}
        self._traits: dict[str, ModelTraits] = {}  # By model.
        self._closing = False
        self._version = Version.random()
        self._names_version = self._version.current  # The version at which the names last changed.
        self._traits_version = self._version.current

    @property
    def traits(self) -> Mapping[str, ModelTraits]:
        return self._traits

    def set_routes(self, model: str, routes: list[Route]) -> None:
        if routes:
            self._routes[model] = routes
        else:
            self._routes.pop(model, None)
        self._version.increment()

    def set_names(self, names: Mapping[str, Target]) -> None:
        # In Python, 1 equals true and 1.0, which are other values in a preset.
        if repr(names) != repr(self._names):
            self._names = names
            self._names_version = self._version.increment()
            self._traits = {model: each for model, each in self._traits.items() if model in names}
            self._traits_version = self._names_version

    def set_traits(self, model: str, traits: ModelTraits) -> None:
        if traits != self._traits.get(model):
            self._traits[model] = traits
            self._traits_version = self._version.increment()

    def close(self) -> None:
        """Tell the gateways that the server is stopping."""
        self._closing = True
        self._version.increment()

    async def wait_for_update(self, seen: int | None) -> RouteUpdate:
        """Return the table once its version differs from `seen`.

        Names and traits rarely change, so they are left out for a gateway that already has them.
        """
        await self._version.wait_changed(seen)
        version = self._version.current
        has_names = seen is not None and self._names_version <= seen <= version
        has_traits = seen is not None and self._traits_version <= seen <= version
        return RouteUpdate(
            version=version,
            routes=dict(self._routes),
            names=None if has_names else self._names,
            traits=None if has_traits else dict(self._traits),
            closing=self._closing,
        )
