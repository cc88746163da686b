"""A model's last failure, and when and where it may be started again."""

from dataclasses import dataclass, replace

from fma_ray.errors import FmaError
from fma_ray.scheduling.views import FailedEngine

_MAX_BACKOFF_S = 60.0
# A crash counts towards a crash loop if the engine started less than this long before it.
_EARLY_CRASH_S = 60.0
# One request may crash two engines before it is given up, and that should not lock others out.
_TOLERATED_CRASHES = 2


@dataclass(frozen=True, kw_only=True)
class ModelFailure:
    """The last failure of a model's download, start or engine. A good start clears it."""

    error: FmaError
    at_s: float
    engine: FailedEngine | None  # None if it was the download that failed.
    retry_at_s: float = 0.0  # No engine of the model is started before then.
    failed_starts: int = 0  # In a row.
    failed_on: frozenset[str] = frozenset()  # The devices on which those starts failed.


def after_failed_start(
    failure: ModelFailure, devices: set[str], previous: ModelFailure | None
) -> ModelFailure:
    """Return `failure` with the back-off that follows a failed start on `devices`.

    Without a back-off, each request for a broken model would drain a working one.
    """
    failed_starts = previous.failed_starts + 1 if previous else 1
    failed_on = frozenset(devices)
    # Placement avoids `failed_on`. So a second failure on the same devices means that all have
    # been tried, and the round begins again.
    if previous and not devices <= previous.failed_on:
        failed_on |= previous.failed_on
    return replace(
        failure,
        retry_at_s=failure.at_s + _backoff_s(failed_starts),
        failed_starts=failed_starts,
        failed_on=failed_on,
    )


def is_early_crash(failure: ModelFailure, started_at_s: float) -> bool:
    return failure.at_s < started_at_s + _EARLY_CRASH_S


def after_crash(failure: ModelFailure, early_crashes: int) -> ModelFailure:
    """Return `failure`, with a back-off if `early_crashes` in a row amount to a crash loop."""
    if early_crashes <= _TOLERATED_CRASHES:
        return failure
    backoff_s = _backoff_s(early_crashes - _TOLERATED_CRASHES)
    loop = f"{early_crashes} engines in a row have died within a minute of their start."
    error = FmaError(
        "engine_start_failed",
        f"{loop} {failure.error.message}",
        retry_after_s=int(backoff_s),
        detail=failure.error.detail,
    )
    return replace(failure, error=error, retry_at_s=failure.at_s + backoff_s)


def _backoff_s(failures: int) -> float:
    return min(_MAX_BACKOFF_S, 2.0 ** min(failures, 10))
