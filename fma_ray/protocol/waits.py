"""What the controller tells a gateway about a request's wait: now, and once it is over."""

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple

from fma_ray.errors import FmaError
from fma_ray.protocol.engine import StartKind


class WaitCause(StrEnum):
    """What a request can wait for before an engine works on it."""

    UPLOAD = auto()  # Its own body, if that is large.
    DOWNLOAD = auto()  # Its model's files.
    ROOM = auto()  # Another model, which held the device.
    DEVICE = auto()  # The cluster had no device for its model.
    WORKER = auto()  # A worker of the cluster was missing, as during an upgrade.
    START = auto()  # A new engine.
    WAKE = auto()  # A sleeper's wake, or a swap of weights.
    RETRY = auto()  # Another attempt, after an engine refused the request or died.
    ADAPTER = auto()  # Its adapter's download or load.
    ENGINE = auto()  # The engine's own queue.
    CONTROLLER = auto()  # The controller's answer, apart from the causes that it gives.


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
