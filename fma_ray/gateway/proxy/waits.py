"""This module adds up what one request has waited for, across all attempts to send it."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from fma_ray.protocol.engine import StartKind
from fma_ray.protocol.waits import Wait, WaitCause, WaitTimes

_CONTROLLER = Wait(WaitCause.CONTROLLER)


class Waits:
    """One request's waits, by cause."""

    __slots__ = ("_seconds", "_since_s", "current", "start")

    def __init__(self) -> None:
        self.start = StartKind.AWAKE  # How the engine that it last waited for became ready.
        self.current: WaitCause | None = None  # That of the `timing` block which is under way.
        self._since_s = 0.0
        self._seconds: WaitTimes = {}

    def add(self, cause: WaitCause, seconds: float) -> None:
        self._add(Wait(cause), seconds)

    @contextmanager
    def timing(self, cause: WaitCause) -> Iterator[None]:
        """Count the block as a wait, however it ends."""
        self.current, self._since_s = cause, time.monotonic()
        try:
            yield
        finally:
            self.current = None
            self.add(cause, time.monotonic() - self._since_s)

    def explain(self, waited: WaitTimes) -> None:
        """Move time from the wait for the controller to the causes that the controller gives.

        The whole stays what the gateway has measured. The controller's times can come to more,
        because it hears late of a client that has left.
        """
        if reported_s := sum(waited.values()):
            explained_s = min(reported_s, self._seconds[_CONTROLLER])
            self._seconds[_CONTROLLER] -= explained_s
            for wait, seconds in waited.items():
                self._add(wait, seconds * explained_s / reported_s)

    def by_cause_ms(self) -> dict[str, int]:
        """Return the waits that come to a millisecond or more. Their sum is the whole wait."""
        if not self._seconds:
            return {}
        by_cause = defaultdict[str, float](float)
        for wait, seconds in self._seconds.items():
            by_cause[wait.cause.value] += seconds
        return {cause: ms for cause, seconds in by_cause.items() if (ms := round(seconds * 1000))}

    def total_ms(self) -> int:
        """Return the whole wait so far."""
        current_ms = round((time.monotonic() - self._since_s) * 1000) if self.current else 0
        return sum(self.by_cause_ms().values()) + current_ms

    def longest_blocker(self) -> str | None:
        """Return the model that was in the way for longest, if any was."""
        if not self._seconds:
            return None
        times = {wait.blocker: seconds for wait, seconds in self._seconds.items() if wait.blocker}
        return max(times, key=times.__getitem__, default=None)

    def _add(self, wait: Wait, seconds: float) -> None:
        self._seconds[wait] = self._seconds.get(wait, 0.0) + seconds
