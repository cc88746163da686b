"""A model's last failure, and when and where it may be tried again."""

from dataclasses import dataclass, replace

from fma_ray.errors import FmaError

MAX_BACKOFF_S = 60.0
_YOUNG_S = 60.0
# A request may end two engines before it is given up, and should not lock the others out.
_TOLERATED_CRASHES = 2


@dataclass(frozen=True)
class Casualty:
    """The engine that failed, for the status."""

    engine: str
    launcher: str
    devices: tuple[str, ...]


@dataclass(frozen=True)
class Failure:
    """Kept until an engine of the model starts."""

    error: FmaError
    at_s: float
    casualty: Casualty | None
    retry_at_s: float = 0.0
    failed_starts: int = 0
    failed_on: frozenset[str] = frozenset()

    def as_failed_start(self, devices: set[str], last: "Failure | None") -> "Failure":
        """Back off, or each request for a broken model would drain a working one."""
        starts = (last.failed_starts if last else 0) + 1
        retry_at_s = self.at_s + min(MAX_BACKOFF_S, 2.0 ** min(starts, 10))
        # Once it has failed twice in one place it has been everywhere, and begins the round again.
        before = last.failed_on if last and not devices <= last.failed_on else frozenset()
        return Failure(self.error, self.at_s, self.casualty, retry_at_s, starts, before | devices)


@dataclass
class Crashes:
    """A model's engines that started well and died young, one after the other."""

    count: int = 0

    def add(self, failure: Failure, born_s: float) -> Failure:
        self.count = self.count + 1 if failure.at_s < born_s + _YOUNG_S else 0
        if self.count <= _TOLERATED_CRASHES:
            return failure
        pause_s = min(MAX_BACKOFF_S, 2.0 ** min(self.count - _TOLERATED_CRASHES, 10))
        loop = f"{self.count} engines in a row have died within a minute of their start."
        message, detail = f"{loop} {failure.error.message}", failure.error.detail
        error = FmaError("engine_start_failed", message, int(pause_s), detail)
        return replace(failure, error=error, retry_at_s=failure.at_s + pause_s)
