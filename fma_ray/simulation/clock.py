"""The simulated clock, which jumps from one scheduled callback to the next."""

import heapq
import math
from collections.abc import Callable
from itertools import count


class Clock:
    """Runs callbacks in order of time. Those for the same time run in the order of their calls."""

    def __init__(self) -> None:
        self.now_s = 0.0
        self._callbacks: list[tuple[float, int, Callable[[], None]]] = []  # This is a heap.
        self._sequence = count()

    @property
    def next_due_s(self) -> float:
        return self._callbacks[0][0] if self._callbacks else math.inf

    def call_at(self, at_s: float, callback: Callable[[], None]) -> None:
        heapq.heappush(self._callbacks, (at_s, next(self._sequence), callback))

    def call_later(self, delay_s: float, callback: Callable[[], None]) -> None:
        self.call_at(self.now_s + delay_s, callback)

    def run_next(self) -> None:
        self.now_s, _, callback = heapq.heappop(self._callbacks)
        callback()
