"""Ends a launcher's engines when its Ray cluster may no longer use the borrowed GPUs.

The controller stops them earlier, and more gently. This is for a head that is dead, frozen or cut
off from this worker, whose Lease another Ray cluster is about to take.
"""

import asyncio
import time

from fma_ray.launcher.engine_table import EngineTable
from fma_ray.protocol.engine import EngineState


class BorrowingDeadline:
    """A timer that ends every engine, unless it is put off. It runs from the first `extend`."""

    def __init__(self, engines: EngineTable) -> None:
        self._engines = engines
        self._timer: asyncio.TimerHandle | None = None
        self._deadline_s = 0.0

    def extend(self, deadline_s: float) -> None:
        """Put the timer off until `deadline_s` on `time.monotonic`, unless it is later already."""
        if deadline_s <= self._deadline_s:
            return
        self._deadline_s = deadline_s
        if self._timer:
            self._timer.cancel()
        delay_s = deadline_s - time.monotonic()
        self._timer = asyncio.get_running_loop().call_later(delay_s, self._end_engines)

    def _end_engines(self) -> None:
        for engine in self._engines.all():
            if engine.state is EngineState.STARTING:
                engine.abort_start()
            elif engine.process:
                reason = "was ended, because the Kubernetes bridge's Lease was not renewed"
                engine.health.end_unhealthy(engine.process, reason)
