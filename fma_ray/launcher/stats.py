"""This module collects each engine's load and memory, which the controller follows by long polling.

Requests for an awake model bypass the controller, so this is how the scheduler learns that an
engine is busy or has become idle. The poll's responses are also the launcher's heartbeat.
"""

import asyncio
from dataclasses import replace

import aiohttp

from fma_ray.errors import FmaError
from fma_ray.launcher.engine import EngineHandle, ended_error
from fma_ray.protocol.engine import EngineStats
from fma_ray.protocol.memory import SleeperMemory
from fma_ray.tasks import Version, until

_HEARTBEAT_INTERVAL_S = 2.0
# A gate reports at once when it becomes idle. These intervals limit all of its other reports.
_BUSY_REPORT_INTERVAL_S = 0.25
_IDLE_REPORT_INTERVAL_S = 0.05
_RETRY_INTERVAL_S = 1.0


class StatsFeed:
    """The latest stats of each of a launcher's engines.

    Their versions come from one counter, so they never go back, even if an engine's id is reused.
    """

    def __init__(self) -> None:
        self._version = Version()
        self._stats: dict[str, EngineStats] = {}
        self._gate_versions: dict[str, int] = {}  # Of the counts that are in those stats.

    async def poll(self, seen_version: int) -> tuple[int, list[EngineStats]]:
        """Return the current version and the stats that are newer than `seen_version`.

        Wait for there to be some, but no longer than the heartbeat's interval.
        """
        await self._version.wait_changed(seen_version, _HEARTBEAT_INTERVAL_S)
        changed = [stats for stats in self._stats.values() if stats.version > seen_version]
        return self._version.current, changed

    def add(self, engine_id: str) -> None:
        self._stats[engine_id] = EngineStats(engine=engine_id)
        self._gate_versions[engine_id] = 0

    def forget(self, engine_id: str) -> None:
        """Drop the stats of an engine that has ended. Nothing more is published about it."""
        self._stats.pop(engine_id, None)
        self._gate_versions.pop(engine_id, None)

    def publish_profiled(self, engine_id: str) -> None:
        """Tell the controller that an engine's start has released its devices."""
        if stats := self._stats.get(engine_id):
            self._publish(replace(stats, profiled=True))

    def publish_memory(self, engine_id: str, memory: SleeperMemory) -> None:
        """Record a new measurement, and send it to the controller."""
        if stats := self._stats.get(engine_id):
            self._publish(replace(stats, memory=memory))

    def record_memory(self, engine_id: str, memory: SleeperMemory) -> None:
        """Record a measurement that the controller already has, so later stats do not undo it."""
        if stats := self._stats.get(engine_id):
            self._stats[engine_id] = replace(stats, memory=memory)

    def publish_counts(self, engine: EngineHandle) -> EngineStats:
        """Publish the newest counts of the engine's gate, if they are news. Return its stats."""
        counts = engine.client.counts
        stats = self._stats.get(engine.id)
        if stats is None:
            raise ended_error(engine.id)
        if counts.version > self._gate_versions[engine.id]:
            self._gate_versions[engine.id] = counts.version
            self._publish(
                replace(
                    stats,
                    in_flight=counts.in_flight,
                    tickets=counts.tickets,
                    unticketed=counts.unticketed,
                    pausable=counts.pausable,
                    resume_s=counts.resume_s,
                )
            )
        return self._stats[engine.id]

    async def follow_gate(self, engine: EngineHandle) -> None:
        """Publish the counts of the engine's gate whenever they change, until this is cancelled."""
        seen_version = 0
        is_busy = False
        while True:
            engine.gate_changed.clear()
            hold_s = _BUSY_REPORT_INTERVAL_S if is_busy else _IDLE_REPORT_INTERVAL_S
            try:
                counts = await engine.client.poll_counts(seen_version, hold_s)
            except (aiohttp.ClientError, FmaError):
                # If the cause is that the engine has exited, this task is about to be cancelled.
                await asyncio.sleep(_RETRY_INTERVAL_S)
                continue
            self.publish_counts(engine)
            seen_version = counts.version
            is_busy = counts.in_flight > 0
            # A busy gate holds the next poll. An idle one would answer after every short request,
            # so this task waits instead, unless the gate opens or closes for a switch.
            wait_s = 0 if is_busy else _IDLE_REPORT_INTERVAL_S
            await until(engine.gate_changed, engine.gate_changed.is_set, wait_s)

    def _publish(self, stats: EngineStats) -> None:
        self._stats[stats.engine] = replace(stats, version=self._version.increment())
