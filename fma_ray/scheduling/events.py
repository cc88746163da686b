"""What happens to the scheduler."""

from dataclasses import dataclass

from fma_ray.errors import FmaError
from fma_ray.scheduling.lifecycle import Phase


@dataclass(frozen=True)
class Hold:
    device: str
    portion: float = 1.0
    reserve_bytes: int = 0


@dataclass(frozen=True)
class Found:
    """An engine that a host already had."""

    engine: str
    model: str
    device: str
    awake: bool
    residue_bytes: int = 0


@dataclass(frozen=True)
class HostJoined:
    host: str
    node: str
    holds: tuple[Hold, ...]
    engines: tuple[Found, ...] = ()


@dataclass(frozen=True)
class HostLost:
    host: str


@dataclass(frozen=True)
class Requested:
    waiter: str
    model: str
    by_hand: bool = False  # No request will follow, and a recent failure is no bar.


@dataclass(frozen=True)
class Cancelled:
    waiter: str


@dataclass(frozen=True)
class Ordered:
    """Someone wants the model ASLEEP, or STOPPING."""

    waiter: str
    model: str
    goal: Phase


@dataclass(frozen=True)
class Fetched:
    host: str
    model: str
    error: FmaError | None = None


@dataclass(frozen=True)
class Awoke:
    engine: str
    start: str  # hot, warm or cold


@dataclass(frozen=True)
class Slept:
    engine: str
    residue_bytes: int = 0


@dataclass(frozen=True)
class Ended:
    """The engine's processes are gone: on purpose, or with `error`."""

    engine: str
    error: FmaError | None = None


Event = HostJoined | HostLost | Requested | Cancelled | Ordered | Fetched | Awoke | Slept | Ended
