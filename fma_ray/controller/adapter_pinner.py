"""This module pins the adapters that no apply has pinned, such as those of a server that starts.

It works in the background and in batches, so that no base waits for its adapters, and the first of
many adapters can be served before the last have been looked at.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator

from fma_ray.controller import adapter_pins, adapter_search
from fma_ray.controller.context import Context
from fma_ray.protocol.adapters import PinsByModel, retry_delays_s

logger = logging.getLogger(__name__)

_BATCH_SIZE = 128


class AdapterPinner:
    """Looks for every adapter that has no weights, and tries again while one has a problem."""

    def __init__(self, context: Context) -> None:
        self._launchers = context.launchers
        self._registry = context.registry

    async def run(self) -> None:
        changes = self._registry.changes
        delays_s = retry_delays_s()
        while True:
            version = changes.current
            try:
                await self._pin_all()
            except Exception:  # If this task ended, requests for adapters would wait for ever.
                logger.exception("Adapters could not be checked.")
            any_left = adapter_pins.without_weights(self._registry.adapters)
            await changes.wait_changed(version, next(delays_s) if any_left else None)
            if changes.current != version:
                delays_s = retry_delays_s()

    async def _pin_all(self) -> None:
        """Pin the local adapters first, because the hub may be slow."""
        models = self._registry.current.models
        not_local = []
        for batch in _batches(adapter_pins.without_weights(self._registry.adapters)):
            found = await adapter_search.find_on_nodes(self._launchers, models, batch)
            await self._registry.pin_adapters(found.pins)
            if found.engines:
                not_local.append(found.unanswered(batch))
        for batch in not_local:
            pins = await adapter_search.find_on_hub(self._launchers, models, batch)
            await self._registry.pin_adapters(pins)


def _batches(pins: PinsByModel) -> Iterator[PinsByModel]:
    adapters = [(model, name) for model in pins for name in pins[model]]
    for first in range(0, len(adapters), _BATCH_SIZE):
        batch: PinsByModel = defaultdict(dict)
        for model, name in adapters[first : first + _BATCH_SIZE]:
            batch[model][name] = pins[model][name]
        yield dict(batch)
