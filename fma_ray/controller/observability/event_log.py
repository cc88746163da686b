"""The event log keeps the latest things that happened to engines and why, for `fma events`."""

import time
from collections import deque
from dataclasses import dataclass
from itertools import takewhile

from fma_ray.scheduling.actions import RecordEvent
from fma_ray.status import EventRecord

_MAX_EVENTS = 2000


@dataclass(frozen=True, kw_only=True)
class _Entry:
    number: int
    unix_time: float
    event: RecordEvent


class EventLog:
    """Numbered events, held in memory only. The oldest are dropped beyond _MAX_EVENTS."""

    def __init__(self) -> None:
        self._entries: deque[_Entry] = deque(maxlen=_MAX_EVENTS)

    def add(self, event: RecordEvent) -> None:
        now_s = time.time()
        last_number = self._entries[-1].number if self._entries else 0
        # Numbers follow the clock's microseconds, so that they go on rising after a restart.
        number = max(last_number + 1, int(now_s * 1e6))
        self._entries.append(_Entry(number=number, unix_time=now_s, event=event))

    def after(self, number: int, model: str | None = None) -> list[EventRecord]:
        """Return the events whose numbers are above `number`, oldest first."""
        newest_first = list(takewhile(lambda entry: entry.number > number, reversed(self._entries)))
        return [
            EventRecord(
                number=entry.number,
                time=entry.unix_time,
                model=entry.event.model,
                engine=entry.event.engine,
                devices=list(entry.event.devices),
                kind=entry.event.kind,
                reason=entry.event.reason,
                requests=entry.event.requests,
                paused_s=entry.event.paused_s,
            )
            for entry in reversed(newest_first)
            if model in (None, entry.event.model)
        ]
