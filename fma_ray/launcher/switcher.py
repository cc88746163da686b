"""This module puts together the steps of a sleep, a wake and a stop, under the locks they need.

A drain touches no GPU memory and may have to wait for requests, so it comes before the engine's
devices are locked. Requests are paused only within a sleep: one that fails either resumes them or
ends the engine. So between operations, only a sleeper has paused requests.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fma_ray.errors import FmaError
from fma_ray.launcher.engine import EngineHandle
from fma_ray.launcher.engine_table import EngineTable
from fma_ray.launcher.locks import OperationLocks
from fma_ray.launcher.sleeper_monitor import SleeperMonitor
from fma_ray.launcher.stats import StatsFeed
from fma_ray.protocol.engine import (
    AfterDrain,
    Drain,
    DrainIncomplete,
    EngineSlept,
    EngineState,
    WakeDeferred,
)
from fma_ray.protocol.engine_http import STORE_FAILED
from fma_ray.protocol.memory import SleeperMemory, Tier


class EngineSwitcher:
    """Performs the operations on engines that have started. `Launcher` describes each of them."""

    def __init__(
        self,
        *,
        engines: EngineTable,
        locks: OperationLocks,
        sleepers: SleeperMonitor,
        stats: StatsFeed,
        image_directory: Path,
    ) -> None:
        self._engines = engines
        self._locks = locks
        self._sleepers = sleepers
        self._stats = stats
        self._image_directory = image_directory

    async def close_gate(self, engine_id: str, tickets: int) -> None:
        async with self._locks.hold_engine(engine_id):
            await self._engines.require(engine_id).close_gate(tickets)

    async def reopen(self, engine_id: str) -> None:
        async with self._locks.hold_engine(engine_id):
            await self._engines.require(engine_id).reopen()

    async def sleep(
        self, engine_id: str, drain: Drain, tier: Tier, swap_follows: bool
    ) -> EngineSlept | DrainIncomplete:
        if swap_follows:
            drain = _without_pause(drain)
        async with self._locks.hold_engine(engine_id):
            engine = self._engines.require(engine_id)
            if not engine.plan.driver.can_sleep:  # The scheduler should have ordered a stop.
                await self._engines.end(engine)
                message = f"The engine of model '{engine.model}' cannot sleep, and was stopped."
                raise FmaError("internal_error", message)
            if engine.state is not EngineState.ASLEEP:
                if not await engine.drain(drain):
                    return DrainIncomplete(engine_id, self._stats.publish_counts(engine))
                if not swap_follows:
                    async with self._locks.hold_devices(engine.devices):
                        if engine.memory.image and engine.memory.image.tier is Tier.DEVICE:
                            await self._make_image(engine, tier)
                        await engine.sleep()
            memory = engine.memory.sleeper_memory
            self._stats.record_memory(engine_id, memory)
            return EngineSlept(engine_id, memory, self._stats.publish_counts(engine))

    async def move_image(self, engine_id: str, tier: Tier) -> SleeperMemory:
        # The engine is not locked, so that a stop need not wait for a slow disk.
        with self._locks.under_way():
            engine = self._engines.require(engine_id)
            await self._store(engine, tier)
            return engine.memory.sleeper_memory

    async def wake(self, engine_id: str) -> WakeDeferred | None:
        async with self._locks.hold_engine(engine_id):
            engine = self._engines.require(engine_id)
            async with self._locks.hold_devices(engine.devices):
                deferred = await self._sleepers.check_before_wake(engine)
                if deferred is None and engine.state is EngineState.ASLEEP:
                    await engine.wake()
                    self._stats.publish_counts(engine)  # Resumed requests are not yet pausable.
            return deferred

    async def stop(self, engine_id: str, drain: Drain) -> DrainIncomplete | None:
        engine = self._engines.get(engine_id)
        if engine and engine.state is EngineState.STARTING:
            engine.abort_start()  # A start locks its engine, and could do so for minutes.
        async with self._locks.hold_engine(engine_id):
            if engine := self._engines.get(engine_id):
                if not await _drain_for_stop(engine, drain):
                    return DrainIncomplete(engine_id, self._stats.publish_counts(engine))
                async with self._locks.hold_devices(engine.devices):
                    await self._engines.end(engine)
        return None

    async def _make_image(self, engine: EngineHandle, tier: Tier) -> None:
        """Store an engine's weights for its first sleep. If it stays awake, its requests go on."""
        try:
            await self._store(engine, tier)
        except FmaError as error:
            if error.code == STORE_FAILED:
                await engine.resume()
            raise

    async def _store(self, engine: EngineHandle, tier: Tier) -> None:
        async with self._locks.hold_image(engine.model):
            await engine.store(tier, self._image_directory)


def _without_pause(drain: Drain) -> Drain:
    """Return the drain for a stop or a swap, after which no wake would resume paused requests."""
    return replace(drain, then=AfterDrain.GIVE_UP) if drain.then is AfterDrain.PAUSE else drain


async def _drain_for_stop(engine: EngineHandle, drain: Drain) -> bool:
    """Empty an engine as far as `drain` allows, and return whether it may then be ended."""
    if engine.state is EngineState.ASLEEP:
        if not engine.client.counts.paused:
            return True
        drain = Drain(then=AfterDrain.CUT_OFF)  # Paused requests cannot finish, however long.
    with suppress(FmaError):  # An engine that fails to drain has been ended already.
        return await engine.drain(_without_pause(drain))
    return True
