"""This module collects each engine's load and memory, which the controller follows by long polling.

Requests for an awake model bypass the controller, so this is how the scheduler learns that an
engine is busy or has become idle. The poll's responses are also the launcher's heartbeat.
"""

import asyncio
from dataclasses import replace

import aiohttp

from fma_ray.errors import FmaError
from fma_ray.launcher.engine import EngineHandle
from fma_ray.launcher.engine_client import GateCounts
from fma_ray.protocol.engine import EngineStats
from fma_ray.protocol.memory import SleeperMemory
from fma_ray.tasks import Version, until

_HEARTBEAT_INTERVAL_S = 2.0
# A gate reports at once when it becomes idle. These intervals limit all of its other reports.
_BUSY_REPORT_INTERVAL_S = 0.25
_IDLE_REPORT_INTERVAL_S = 0.05
_RETRY_INTERVAL_S = 1.0


class StatsFeed:
    """The latest stats of each of a launcher's engines, and the version at which each changed."""

    def __init__(self) -> None:
        self._version = Version()
        self._stats: dict[str, EngineStats] = {}
        self._changed_at: dict[str, int] = {}

    async def poll(self, seen_version: int) -> tuple[int, list[EngineStats]]:
        """Return the current version and the stats that are newer than `seen_version`.

        Wait for there to be some, but no longer than the heartbeat's interval.
        """
        await self._version.wait_changed(seen_version, _HEARTBEAT_INTERVAL_S)
        changed = [
            self._stats[engine_id]
            for engine_id, version in self._changed_at.items()
            if version > seen_version
        ]
        return self._version.current, changed

    def publish_memory(self, engine_id: str, memory: SleeperMemory) -> None:
        """Record a new measurement, and send it to the controller."""
        self.record_memory(engine_id, memory)
        self._changed_at[engine_id] = self._version.increment()

    def record_memory(self, engine_id: str, memory: SleeperMemory) -> None:
        """Record a measurement that the controller already has, so later stats do not undo it."""
        self._stats[engine_id] = replace(self._latest(engine_id), memory=memory)

    def forget(self, engine_id: str) -> None:
        self._stats.pop(engine_id, None)
        self._changed_at.pop(engine_id, None)

    async def follow_gate(self, engine: EngineHandle) -> None:
        """Publish the counts of the engine's gate whenever they change, until this is cancelled."""
        seen_changes = 0
        is_busy = False
        while True:
            engine.gate_changed.clear()
            hold_s = _BUSY_REPORT_INTERVAL_S if is_busy else _IDLE_REPORT_INTERVAL_S
            try:
                counts = await engine.client.poll_counts(seen_changes, hold_s)
            except (aiohttp.ClientError, FmaError):
                # If the cause is that the engine has exited, this task is about to be cancelled.
                await asyncio.sleep(_RETRY_INTERVAL_S)
                continue
            self._publish_counts(engine.id, counts)
            seen_changes = counts.changes
            is_busy = counts.in_flight > 0
            # A busy gate holds the next poll. An idle one would answer after every short request,
            # so this task pauses instead, unless the gate opens or closes for a switch.
            pause_s = 0 if is_busy else _IDLE_REPORT_INTERVAL_S
            await until(engine.gate_changed, engine.gate_changed.is_set, pause_s)

    def _publish_counts(self, engine_id: str, counts: GateCounts) -> None:
        self._stats[engine_id] = replace(
            self._latest(engine_id),
            in_flight=counts.in_flight,
            tickets=counts.tickets,
            unticketed=counts.unticketed,
        )
        self._changed_at[engine_id] = self._version.increment()

    def _latest(self, engine_id: str) -> EngineStats:
        return self._stats.get(engine_id) or EngineStats(engine=engine_id)
