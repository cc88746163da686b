"""This module adds up what one request has waited for, across all attempts to send it."""

from fma_ray.protocol.engine import StartKind
from fma_ray.protocol.request_record import WaitCause


class Waits:
    """One request's waits, by cause."""

    __slots__ = ("_seconds", "start")

    def __init__(self) -> None:
        self.start = StartKind.AWAKE  # How the engine that it last waited for became ready.
        self._seconds: dict[WaitCause, float] = {}

    def add(self, cause: WaitCause, seconds: float) -> None:
        self._seconds[cause] = self._seconds.get(cause, 0.0) + seconds

    def by_cause_ms(self) -> dict[str, int]:
        """Return the waits that come to a millisecond or more. Their sum is the whole wait."""
        rounded = {cause.value: round(seconds * 1000) for cause, seconds in self._seconds.items()}
        return {cause: ms for cause, ms in rounded.items() if ms}

    def total_ms(self) -> int:
        return sum(self.by_cause_ms().values()) if self._seconds else 0
