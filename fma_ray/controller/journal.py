"""The latest things that happened to engines, and why."""

import time
from collections import deque
from itertools import takewhile

from fma_ray.scheduling.actions import RecordEvent
from fma_ray.status import EventRecord

_KEPT = 2000


class Journal:
    def __init__(self) -> None:
        self._entries: deque[tuple[int, float, RecordEvent]] = deque(maxlen=_KEPT)

    def add(self, note: RecordEvent) -> None:
        # Numbers follow the clock, so that they go on rising after a restart.
        now_s, last = time.time(), self._entries[-1][0] if self._entries else 0
        self._entries.append((max(last + 1, int(now_s * 1e6)), now_s, note))

    def after(self, number: int, model: str | None) -> list[EventRecord]:
        newer = list(takewhile(lambda entry: entry[0] > number, reversed(self._entries)))
        return [
            EventRecord(number=own, time=at_s, **vars(note))
            for own, at_s, note in reversed(newer)
            if model in (None, note.model)
        ]
