"""The gate's background task, which keeps paused streams alive and ends stalled requests."""

import asyncio
from collections.abc import Callable

from fma_ray.engines.gate import stalls
from fma_ray.engines.gate.in_flight import InFlightRequests
from fma_ray.engines.gate.request import GatedRequest

_MAX_TICK_S = 1.0


class RequestWatcher:
    """Watches the requests that are in a switch's way: behind a closed gate, or paused before.

    It counts its own ticks rather than wall time. So a token costs no reading of the clock, and no
    request stalls because the whole process stood still.
    """

    def __init__(self, requests: InFlightRequests, is_gate_open: Callable[[], bool]) -> None:
        self.hang_timeout_s = float("inf")  # The launcher sets it when it opens the gate.
        self._requests = requests
        self._is_gate_open = is_gate_open
        self._task: asyncio.Task[None] | None = None
        self._completed_at_last_tick = 0

    def start(self) -> None:
        """Run until no request is in a switch's way. Call this whenever one may have come to be."""
        if self._requests and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        while self._watched():
            tick_s = min(_MAX_TICK_S, self.hang_timeout_s / 4)
            await asyncio.sleep(tick_s)
            self._keep_streams_alive()
            if not self._requests.is_paused:
                self._count_time(tick_s)
                self._end_stalled()

    def _watched(self) -> list[GatedRequest]:
        is_closed = not self._is_gate_open()
        return [request for request in self._requests if is_closed or request.was_paused]

    def _keep_streams_alive(self) -> None:
        """Send comments from a request's pause until its first token after the resume."""
        for request in self._requests:
            if request.was_paused and (self._requests.is_paused or not request.has_advanced):
                request.response.keep_alive()

    def _count_time(self, tick_s: float) -> None:
        has_any_advanced = self._requests.completed != self._completed_at_last_tick or any(
            request.has_just_advanced for request in self._requests
        )
        self._completed_at_last_tick = self._requests.completed
        for request in self._requests:
            request.has_just_advanced = False
        for request in self._watched():
            if request.response.is_blocked:
                request.unread_s += tick_s
            elif has_any_advanced and stalls.may_be_queued(request):
                request.silent_s = 0.0
            else:
                request.silent_s += tick_s

    def _end_stalled(self) -> None:
        is_prefilling = stalls.is_prefilling(self._requests)
        for request in self._watched():
            error = stalls.stall_error(
                request, self.hang_timeout_s, is_engine_prefilling=is_prefilling
            )
            if error and not request.error:
                print(f"[fma] {error.message}", flush=True)
                request.end(error)
