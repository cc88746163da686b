"""This module keeps an engine's table of adapters equal to that of the model that it serves.

A table can change at any moment, through an apply or a download. It is sent without the engine's
lock, because a drain can hold that for minutes. So this module has a lock of its own, by which a
table that is on its way can never arrive after a swap to another model.
"""

import asyncio
from collections.abc import Callable, Mapping

from fma_ray.engines.driver import EngineClient, EngineDriver
from fma_ray.protocol.adapters import AdapterEntry
from fma_ray.protocol.revision import Revision

# It returns a revision's newest table, or None if the revision is no longer in the config.
AdaptersOf = Callable[[Revision], Mapping[str, AdapterEntry] | None]


class AdapterSender:
    """Sends one engine its tables. The caller of a method sets the deadline."""

    def __init__(self, driver: EngineDriver, client: EngineClient, adapters_of: AdaptersOf) -> None:
        self._driver = driver
        self._client = client
        self._adapters_of = adapters_of
        self._lock = asyncio.Lock()
        self._revision: Revision | None = None  # It is None during a start and during a swap.
        self._sent: Mapping[str, AdapterEntry] = {}
        self._may_have_loaded = False

    async def follow(self, revision: Revision) -> None:
        """Send the table of a revision that the engine has just begun to serve."""
        self._revision = revision
        await self.update()

    async def stop_following(self) -> None:
        """Send nothing more, because a swap is about to empty the engine's table."""
        async with self._lock:
            self._revision = None
            self._sent = {}
            self._may_have_loaded = False

    async def update(self) -> None:
        """Send the newest table, unless the engine has it."""
        async with self._lock:
            entries = self._adapters_of(self._revision) if self._revision else None
            if entries is not None and entries is not self._sent and entries != self._sent:
                self._may_have_loaded = True
                await self._driver.set_adapters(self._client, entries)
                self._sent = entries

    async def loaded(self) -> list[str]:
        """Return the adapters that the engine has loaded. One that never had any is not asked."""
        return await self._driver.loaded_adapters(self._client) if self._may_have_loaded else []
