"""What the controller tells a gateway about a request's wait: now, and once it is over."""

from dataclasses import dataclass
from typing import NamedTuple

from fma_ray.errors import FmaError
from fma_ray.protocol.engine import StartKind
from fma_ray.protocol.request_record import WaitCause


class Wait(NamedTuple):
    """What a model's requests wait for."""

    cause: WaitCause
    blocker: str | None = None  # The other model that is in the way.


WaitTimes = dict[Wait, float]  # The seconds that one request has spent on each.


@dataclass(frozen=True, kw_only=True)
class WaitProgress:
    """What is being done for a model's waiting requests at this moment."""

    wait: Wait
    start: StartKind  # The expected kind. A start that cannot fork after all proves to be cold.
    download: tuple[int, int] | None = None  # The bytes done, and the bytes in all.


class WaitFailedError(FmaError):
    """A request's wait has ended in `error`, or was cancelled. It tells where the time went."""

    def __init__(self, error: FmaError, waited: WaitTimes) -> None:
        super().__init__(error.code, error.message, error.retry_after_s, error.detail)
        self.error = error
        self.waited = waited
        self.args = (error, waited)  # For pickle, these must match this constructor.
