"""The times at which the planner has to look at something again, though no event has changed it."""

import math
from enum import StrEnum, auto

from fma_ray.scheduling.state.hardware import DevicePortion
from fma_ray.scheduling.state.model_record import ModelRecord
from fma_ray.scheduling.state.sorted_index import SortedIndex


class GlobalTimer(StrEnum):
    """A timer that belongs to no model or portion."""

    PREWARM = auto()  # The next attempt to place a preload or a standby replica.


TimerSubject = DevicePortion | ModelRecord | GlobalTimer


class Timers:
    """Holds at most one timer for each subject. The caller's `Tick` events fire them."""

    def __init__(self) -> None:
        self._index: SortedIndex[TimerSubject] = SortedIndex()

    @property
    def next_due_s(self) -> float:
        return float(self._index.first_key(math.inf))

    def due_s(self, subject: TimerSubject) -> float:
        """Return when the subject's timer fires, which is infinity if it has none."""
        at_s = self._index.key_of(subject)
        return math.inf if at_s is None else float(at_s)

    def schedule(self, subject: TimerSubject, at_s: float) -> None:
        """Replace the subject's timer. A time of infinity cancels it."""
        if at_s == math.inf:
            self._index.discard(subject)
        else:
            self._index.set(subject, at_s)

    def cancel(self, subject: TimerSubject) -> None:
        self._index.discard(subject)

    def take_due(self, now_s: float) -> TimerSubject | None:
        """Cancel the earliest timer if it is due, and return its subject."""
        if self.next_due_s > now_s:
            return None
        subject = next(iter(self._index))
        self._index.discard(subject)
        return subject
