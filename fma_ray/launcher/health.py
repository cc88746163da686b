"""This module runs an engine's health checks, and ends an engine that fails one or hangs.

Sleepers are checked as well as awake engines, so a fault is noticed before a request meets it. An
engine that simply exits needs no check: `engine_table` learns of that from its supervisor.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import aiohttp

from fma_ray.engines.driver import EngineClient, EngineDriver
from fma_ray.processes import linux
from fma_ray.processes.process_tree import ProcessTree
from fma_ray.tasks import HeartbeatTimer
from fma_ray.units import format_seconds

_CHECK_INTERVAL_S = 5.0


@dataclass(frozen=True, kw_only=True)
class _FailedCheck:
    reason: str
    timed_out: bool


class HealthMonitor:
    """Checks one engine every few seconds, and records why it ended the engine, if it did."""

    def __init__(self, driver: EngineDriver, client: EngineClient, hang_timeout_s: float) -> None:
        self.hang_timeout_s = hang_timeout_s  # An apply can change it while the engine runs.
        self.unhealthy_reason = ""  # A phrase with no subject, such as "failed its health check".
        self.has_hung = False  # This excludes an engine that a signal or a debugger had stopped.
        self._driver = driver
        self._client = client
        self._suspensions_begun = 0
        self._suspensions_ended = 0

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Disregard every health check that overlaps the block.

        A sleep, a store or a wake may keep a healthy engine from answering, and each of them has a
        deadline of its own.
        """
        self._suspensions_begun += 1
        try:
            yield
        finally:
            self._suspensions_ended += 1

    async def run(self, process: ProcessTree) -> None:
        """Check the engine until it is unhealthy, and then terminate `process`."""
        while True:
            await asyncio.sleep(min(_CHECK_INTERVAL_S, self.hang_timeout_s / 2))
            ended_before = self._suspensions_ended
            failed = await self._check()
            was_suspended = self._suspensions_begun > ended_before
            if failed and not was_suspended:
                break
        self.has_hung = failed.timed_out and not any(map(linux.is_stopped, process.pids()))
        self.end_unhealthy(process, failed.reason)

    def end_unhealthy(self, process: ProcessTree, reason: str) -> None:
        """Terminate the engine's processes, and have their exit reported with `reason`."""
        self.unhealthy_reason = reason
        process.terminate()

    async def _check(self) -> _FailedCheck | None:
        answer = asyncio.create_task(self._ask_engine())
        # Unlike asyncio.timeout, this timer does not blame the engine if the launcher freezes.
        timer = asyncio.create_task(HeartbeatTimer().wait_expired(self.hang_timeout_s))
        try:
            await asyncio.wait([answer, timer], return_when=asyncio.FIRST_COMPLETED)
            if not answer.done():
                reason = f"did not answer for {format_seconds(self.hang_timeout_s)} (hang_timeout)"
                return _FailedCheck(reason=reason, timed_out=True)
            problem = answer.result()
            return _FailedCheck(reason=problem, timed_out=False) if problem else None
        finally:
            answer.cancel()
            timer.cancel()

    async def _ask_engine(self) -> str | None:
        # A broken connection is not a failed check. If the engine has exited, that is reported.
        with suppress(aiohttp.ClientError):
            return await self._driver.check_health(self._client)
        return None
