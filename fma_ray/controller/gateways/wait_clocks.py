"""This module measures how long each queued request waits for each cause.

All requests of a model wait for the same thing, so a model has one clock, which runs only while
it has any. A request's times are the difference between two readings. An event therefore costs the
same however many requests wait, and whatever the size of the cluster.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from fma_ray.protocol.waits import Wait, WaitTimes


@dataclass(kw_only=True)
class _Clock:
    wait: Wait | None
    since_s: float
    totals: WaitTimes = field(default_factory=dict)
    requests: int = 0

    def advance(self, now_s: float) -> None:
        if self.wait:
            self.totals[self.wait] = self.totals.get(self.wait, 0.0) + now_s - self.since_s
        self.since_s = now_s


class WaitClocks:
    """The clocks of the models that requests wait for. `find_wait` gives a model's present wait."""

    def __init__(
        self, find_wait: Callable[[str], Wait | None], now_s: Callable[[], float] = time.monotonic
    ) -> None:
        self._find_wait = find_wait
        self._now_s = now_s
        self._by_model: dict[str, _Clock] = {}

    def current(self, model: str) -> Wait | None:
        """Return what the model's requests wait for, or None if none waits."""
        clock = self._by_model.get(model)
        return clock.wait if clock else None

    @contextmanager
    def measure(self, model: str) -> Iterator[WaitTimes]:
        """Time the block as one request for `model`. The result is filled in when it ends."""
        clock = self._by_model.get(model)
        if clock is None:
            clock = _Clock(wait=self._find_wait(model), since_s=self._now_s())
            self._by_model[model] = clock
        clock.advance(self._now_s())
        clock.requests += 1
        before = dict(clock.totals)
        waited: WaitTimes = {}
        try:
            yield waited
        finally:
            clock.advance(self._now_s())
            for wait, total_s in clock.totals.items():
                if seconds := total_s - before.get(wait, 0.0):
                    waited[wait] = seconds
            clock.requests -= 1
            if not clock.requests:
                del self._by_model[model]

    def update(self, models: Iterable[str]) -> None:
        """Look again at what these models wait for."""
        for model in models:
            if clock := self._by_model.get(model):
                clock.advance(self._now_s())
                clock.wait = self._find_wait(model)
