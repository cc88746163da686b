"""The model list, at /v1/models, describes each name that clients may ask for.

States change with every switch, so they are not in the route table: the list asks the controller
for them. Many clients read the list before their first request, so it also answers without them.
"""

import asyncio
import json
import time
from collections.abc import Mapping
from contextlib import suppress

from fma_ray.errors import FmaError
from fma_ray.gateway.admin import with_read_timeout
from fma_ray.gateway.catalog import Catalog
from fma_ray.gateway.route_cache import RouteCache
from fma_ray.protocol.gateway import RoutingApi
from fma_ray.protocol.routing import ModelTraits, Target
from fma_ray.tasks import Tasks

# A request waits for the controller's answer until this long after the controller was asked.
PATIENCE_S = 1.0

# The traits and the state of each model.
_Descriptions = Mapping[str, tuple[ModelTraits, str | None]]
_UNKNOWN = (ModelTraits(), None)


class ModelList:
    """Builds OpenAI's model objects, with each model's kind, state and context."""

    def __init__(self, routing_api: RoutingApi, route_cache: RouteCache, tasks: Tasks) -> None:
        self._routing_api = routing_api
        self._route_cache = route_cache
        self._tasks = tasks
        self._created = int(time.time())
        self._call: asyncio.Task[_Descriptions | None] | None = None
        self._called_s = 0.0
        self._listed: tuple[Catalog, _Descriptions] | None = None  # What `_listing` was made from.
        self._listing = b""

    async def listing(self, granted: frozenset[str] | None = None) -> bytes:
        """Return the JSON body of /v1/models for a key that was `granted` some names, or all.

        It is encoded again only after a change, or for a key with other names than the last.
        """
        descriptions = await self._descriptions()
        catalog = self._route_cache.catalog.limited_to(granted)
        if self._listed != (catalog, descriptions):
            entries = [self._entry(name, catalog, descriptions) for name in catalog.names]
            self._listing = json.dumps({"object": "list", "data": entries}).encode()
            self._listed = (catalog, descriptions)
        return self._listing

    async def describe(self, name: str, granted: frozenset[str] | None = None) -> dict[str, object]:
        """Return the model object for `name`, or raise an error if it is unknown or not granted."""
        catalog = self._route_cache.catalog.limited_to(granted)
        catalog.resolve(name)
        return self._entry(name, catalog, await self._descriptions())

    def _entry(self, name: str, catalog: Catalog, descriptions: _Descriptions) -> dict[str, object]:
        target = catalog.names[name]
        parent = _parent(target)
        traits, state = descriptions.get(target.model, _UNKNOWN)
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "fma-ray",
            "kind": traits.kind,
            "state": state,
            "max_model_len": traits.max_model_len,
            "parent": parent if parent and parent in catalog else None,
        }

    async def _descriptions(self) -> _Descriptions:
        """Return the controller's answer, or the last known traits if it has none in time.

        Requests share the call that is under way, so only the first few wait for a hung controller.
        """
        if self._call is None or self._call.done():
            self._call = self._tasks.spawn(self._ask_controller())
            self._called_s = time.monotonic()
        call = self._call
        await asyncio.wait([call], timeout=self._called_s + PATIENCE_S - time.monotonic())
        if call.done() and (answer := call.result()) is not None:
            return answer
        return {model: (traits, None) for model, traits in self._route_cache.traits.items()}

    async def _ask_controller(self) -> _Descriptions | None:
        with suppress(FmaError):
            return await with_read_timeout(self._routing_api.describe())
        return None


def _parent(target: Target) -> str | None:
    """Return an adapter's base, or the model or the adapter that a preset is for."""
    if target.preset is not None:
        return target.served_name
    return target.model if target.adapter else None
