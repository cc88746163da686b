"""This module chooses the LoRA rank that a revision's engines start with.

An engine such as vLLM sets memory aside for adapters when it starts, and serves none of a higher
rank. Its start should not wait for the adapters, so the rank is chosen from what is at hand.
"""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import suppress

from fma_ray.engines.driver import EngineDriver
from fma_ray.launcher.adapter_finder import AdapterFinder
from fma_ray.launcher.adapter_tables import AdapterTables
from fma_ray.launcher.runtime import RuntimeResolver
from fma_ray.protocol.revision import Revision

HUB_WAIT_S = 5.0  # How long a first fetch waits for the hub to say which ranks adapters have.
ASSUMED_RANK = 64  # For an adapter whose rank is not known by then. Few have a higher one.


class LoraRanks:
    """Finds the highest rank among a revision's adapters."""

    def __init__(
        self, tables: AdapterTables, finder: AdapterFinder, runtimes: RuntimeResolver
    ) -> None:
        self._tables = tables
        self._finder = finder
        self._runtimes = runtimes

    async def highest(self, revision: Revision, wait_s: float) -> int:
        """Return the highest rank that its engine can serve, or 0 if it has no adapters."""
        driver = self._runtimes.driver(revision.config)
        args = revision.config.args
        if not self._tables.pins(revision) or driver.why_no_adapters(args):
            return 0
        ranks = await self._ranks(revision)
        unknown = [name for name, rank in ranks.items() if rank is None]
        if unknown and wait_s and driver.lora_rank(args, 1):
            await self._tables.wait_until_pinned(revision, unknown, wait_s)
            ranks = await self._ranks(revision)
        return highest_served(driver, args, {rank or ASSUMED_RANK for rank in ranks.values()})

    async def _ranks(self, revision: Revision) -> dict[str, int | None]:
        pins = self._tables.pins(revision)
        return await asyncio.to_thread(
            lambda: {name: self._finder.rank_of(pin, revision.config) for name, pin in pins.items()}
        )


def highest_served(driver: EngineDriver, args: Sequence[str], ranks: Iterable[int]) -> int:
    """Return the highest of `ranks` that the engine takes, or 0. No adapter may harm its base."""
    for rank in sorted(ranks, reverse=True):
        with suppress(ValueError):
            driver.lora_rank(args, rank)
            return rank
    return 0
