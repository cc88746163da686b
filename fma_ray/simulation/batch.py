"""The requests inside one simulated engine: those that run together, and those that queue.

All running requests advance at one speed, which changes with the load. So the batch keeps a single
clock of progress, and each request ends at a fixed reading of that clock. A change of speed then
touches no request, and an arrival or an end takes O(log n).
"""

import heapq
from collections import deque
from typing import NamedTuple

from fma_ray.protocol.engine import StartKind
from fma_ray.simulation.result import ServedRequest
from fma_ray.simulation.workload import SimulatedRequest


class _Running(NamedTuple):
    ends_at_progress_s: float
    request: SimulatedRequest
    start: StartKind
    began_s: float
    paused_before_s: float  # How long the batch had been paused when this request began.


class Batch:
    """Runs up to `limit` requests at once, and the others in order of arrival.

    Call `advance` with the present time before anything else that changes it.
    """

    def __init__(self, limit: int) -> None:
        self.slowdown: float | None = None  # None while its requests are paused.
        self._limit = limit
        self._running: list[_Running] = []  # This is a heap.
        self._queued: deque[tuple[SimulatedRequest, StartKind]] = deque()
        self._now_s = 0.0
        self._progress_s = 0.0  # It gains a second for each second that a lone request runs.
        self._paused_s = 0.0

    def __len__(self) -> int:
        return len(self._running) + len(self._queued)

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def is_full(self) -> bool:
        return len(self) >= self._limit

    def advance(self, now_s: float) -> None:
        if self.slowdown is None:
            self._paused_s += now_s - self._now_s
        else:
            self._progress_s += (now_s - self._now_s) / self.slowdown
        self._now_s = now_s

    def enqueue(self, request: SimulatedRequest, start: StartKind) -> None:
        self._queued.append((request, start))

    def begin_queued(self) -> None:
        """Let queued requests run, as far as the limit allows."""
        while self._queued and len(self._running) < self._limit:
            heapq.heappush(self._running, self._begin(*self._queued.popleft()))

    def until_next_end_s(self) -> float:
        """Return how long the first running request still takes at the present speed."""
        assert self.slowdown is not None
        return max(0.0, self._running[0].ends_at_progress_s - self._progress_s) * self.slowdown

    def total_progress_s(self) -> float:
        """Return how long the running requests would have taken alone to get this far, in all."""
        return sum(
            each.request.duration_s - (each.ends_at_progress_s - self._progress_s)
            for each in self._running
        )

    def end_next(self) -> ServedRequest:
        return self._record(heapq.heappop(self._running))

    def end_all(self) -> list[ServedRequest]:
        ended = [*self._running, *(self._begin(*queued) for queued in self._queued)]
        self._running.clear()
        self._queued.clear()
        return [self._record(each) for each in ended]

    def _begin(self, request: SimulatedRequest, start: StartKind) -> _Running:
        return _Running(
            ends_at_progress_s=self._progress_s + request.duration_s,
            request=request,
            start=start,
            began_s=self._now_s,
            paused_before_s=self._paused_s,
        )

    def _record(self, ended: _Running) -> ServedRequest:
        request = ended.request
        paused_s = self._paused_s - ended.paused_before_s
        ran_s = self._now_s - ended.began_s - paused_s
        return ServedRequest(
            at_s=request.at_s,
            model=request.model,
            wait_s=ended.began_s - request.at_s,
            start=ended.start,
            paused_s=paused_s,
            slowdown=max(1.0, ran_s / request.duration_s) if request.duration_s else 1.0,
        )
