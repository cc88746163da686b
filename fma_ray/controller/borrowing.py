"""Tracks how long this Ray cluster may use its borrowed GPUs, which is while it holds the Lease.

The bridge reports each renewal of the Lease. The controller and the launchers each keep a timer of
their own, so the engines leave those GPUs in time whichever part has failed.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from fma_ray.errors import FmaError
from fma_ray.protocol.bridge import LeaseDeadlines
from fma_ray.protocol.launcher import LauncherApi
from fma_ray.tasks import Tasks, Version


class LeaseTimer:
    """Calls `on_change` when the Lease has gone unrenewed for too long, and when that is over."""

    def __init__(self, tasks: Tasks, on_change: Callable[[], None]) -> None:
        self.expired = False
        self._tasks = tasks
        self._on_change = on_change
        self._timer: asyncio.Task[None] | None = None
        self._renewals = Version()
        self._end_at_s = 0.0

    def renew(self, deadlines: LeaseDeadlines) -> None:
        """Restart the timer, and those of the launchers.

        Deadlines that have passed count too. They tell a restarted controller of an outage.
        """
        self._end_at_s = deadlines.end_at_s
        self._renewals.increment()
        if self._timer:
            self._timer.cancel()
        self._timer = self._tasks.spawn(self._expire_at(deadlines.stop_at_s))
        self._set_expired(deadlines.stop_at_s <= time.monotonic())

    async def pass_on_renewals(self, launcher: LauncherApi) -> None:
        """Give a launcher each new deadline, until cancelled or it says that it owns its GPUs."""
        seen = 0
        while True:
            await self._renewals.wait_changed(seen)
            seen = self._renewals.current
            with suppress(FmaError):  # The next renewal follows within seconds.
                # The deadline goes in the launcher's clock, so a slow call makes it only earlier.
                offset_s = await launcher.monotonic_s() - time.monotonic()
                if not await launcher.borrow_until(self._end_at_s + offset_s):
                    return

    async def _expire_at(self, deadline_s: float) -> None:
        await asyncio.sleep(deadline_s - time.monotonic())
        self._set_expired(True)

    def _set_expired(self, expired: bool) -> None:
        if expired != self.expired:
            self.expired = expired
            self._on_change()
