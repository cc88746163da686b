"""This module measures sleepers again: before every wake, and at intervals in between.

The scheduler plans a wake from the last measurements, but a sleeper can leak, and a process that
is not fma-ray's can take memory. A wake that runs out of GPU memory halfway cannot be undone, so
the launcher checks first, and hands the decision back to the scheduler if the plan no longer holds.
Memory that a starting engine has yet to take does not count as free.
"""

import asyncio
from contextlib import suppress

from fma_ray.errors import FmaError
from fma_ray.launcher.engine import EngineHandle
from fma_ray.launcher.engine_table import EngineTable
from fma_ray.launcher.locks import OperationLocks
from fma_ray.launcher.memory.tracker import MemoryByGpu, measure_gpus
from fma_ray.launcher.stats import StatsFeed
from fma_ray.protocol.engine import EngineState, WakeDeferred
from fma_ray.protocol.memory import SleeperMemory

MEASURE_INTERVAL_S = 30.0


class SleeperMonitor:
    """Measures the sleepers of one launcher, and publishes what it finds in their stats."""

    def __init__(self, *, engines: EngineTable, locks: OperationLocks, stats: StatsFeed) -> None:
        self._engines = engines
        self._locks = locks
        self._stats = stats

    async def check_before_wake(self, engine: EngineHandle) -> WakeDeferred | None:
        """Return why `engine` should not wake yet, or None. The caller must hold its devices."""
        gpus = await measure_gpus(engine.devices)
        if not gpus:
            return None
        changed = self._update_residues(gpus)
        # A change in the engine's own residue does not matter, since it is about to wake.
        if any(engine_id != engine.id for engine_id in changed):
            return WakeDeferred(engine=engine.id, changed=changed)
        if engine.state is not EngineState.ASLEEP:
            return None
        for starting in self._engines.in_state(EngineState.STARTING):
            if starting.process:
                gpus = await starting.memory.less_rest_of_share(starting.process, gpus)
        if lacking_bytes := engine.memory.bytes_lacking_for_wake(gpus):
            return WakeDeferred(engine=engine.id, changed=changed, lacking_bytes=lacking_bytes)
        return None

    async def measure_periodically(self) -> None:
        """Run for ever, so that a leak is noticed even on a device where nothing wakes."""
        while True:
            await asyncio.sleep(MEASURE_INTERVAL_S)
            for sleeper in self._engines.in_state(EngineState.ASLEEP):
                await self._measure(sleeper)

    def _update_residues(self, gpus: MemoryByGpu) -> dict[str, SleeperMemory]:
        """Update every sleeper on `gpus`. Return the memory of those that changed, by engine id."""
        changed = {}
        for sleeper in self._engines.in_state(EngineState.ASLEEP):
            if sleeper.memory.update_residue(gpus):
                changed[sleeper.id] = sleeper.memory.sleeper_memory
                self._stats.publish_memory(sleeper.id, changed[sleeper.id])
        return changed

    async def _measure(self, sleeper: EngineHandle) -> None:
        assert sleeper.process is not None
        await sleeper.memory.measure_host(sleeper.process)
        # GPUs that are busy with an operation are skipped until the next round.
        if not self._locks.is_any_held(sleeper.devices):
            with suppress(FmaError):  # NVML cannot read a GPU.
                async with self._locks.hold_devices(sleeper.devices):
                    if sleeper.state is EngineState.ASLEEP:
                        sleeper.memory.update_residue(await measure_gpus(sleeper.devices))
        self._stats.publish_memory(sleeper.id, sleeper.memory.sleeper_memory)
