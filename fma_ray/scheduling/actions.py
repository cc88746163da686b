"""What the scheduler wants done. The caller does it, and reports the outcome as an event.

The operations on one engine must be carried out in order.
"""

from dataclasses import dataclass
from enum import StrEnum, auto

from fma_ray.errors import FmaError
from fma_ray.protocol.engine import StartKind
from fma_ray.protocol.memory import Tier
from fma_ray.protocol.shares import Share


@dataclass(frozen=True)
class Fetch:
    launcher: str
    model: str


@dataclass(frozen=True)
class CancelFetch:
    """Cut a Fetch short. Only that Fetch reports an outcome."""

    launcher: str
    model: str


@dataclass(frozen=True)
class Start:
    launcher: str
    engine: str
    model: str
    devices: tuple[str, ...]
    share: Share


@dataclass(frozen=True)
class Wake:
    launcher: str
    engine: str


@dataclass(frozen=True)
class CloseGate:
    """Admit only the holders of `tickets`. Readings tell the rest; only a failure is reported."""

    launcher: str
    engine: str
    tickets: int = 0


@dataclass(frozen=True)
class ReopenGate:
    launcher: str
    engine: str


@dataclass(frozen=True)
class Drain:
    """Ticket holders get `grace_s` to arrive, and requests `timeout_s` to end."""

    tickets: int = 0
    grace_s: float = 0.0
    timeout_s: float = 0.0


@dataclass(frozen=True)
class Sleep:
    """With a drain of its own, since a reading may be out of date."""

    launcher: str
    engine: str
    drain: Drain = Drain()
    tier: Tier = Tier.HOST  # For its image, if it has yet to make one.


@dataclass(frozen=True)
class MoveImage:
    """Move a sleeper's image to `tier`. Meanwhile its device is free for other operations."""

    launcher: str
    engine: str
    tier: Tier


@dataclass(frozen=True)
class Stop:
    launcher: str
    engine: str
    drain: Drain = Drain()


@dataclass(frozen=True)
class PublishRoutes:
    """Route the model's requests to these engines."""

    model: str
    engines: tuple[str, ...]


@dataclass(frozen=True)
class Admit:
    waiter: str
    engine: str
    start: StartKind


@dataclass(frozen=True)
class ConfirmCommand:
    """An order has been carried out."""

    waiter: str


@dataclass(frozen=True)
class Reject:
    waiter: str
    error: FmaError


class Budget(StrEnum):
    """A limit on what a device or a node may hold. The values are labels of metrics."""

    SLEEPERS_PER_GPU = auto()
    SLEEPER_GPU_MEMORY = auto()  # The sleepers' residue.
    HOST_MEMORY = auto()
    DISK = auto()
    MAX_INSTANCES = auto()  # The engines of one launcher config on a GPU.
    SHARES = auto()  # Those of the engines that are not asleep. Preemption keeps this one.


EVICTION_BUDGETS = tuple(budget for budget in Budget if budget is not Budget.SHARES)


class EventKind(StrEnum):
    """What a `RecordEvent` says has begun to happen to an engine."""

    START = auto()
    WAKE = auto()
    DRAIN = auto()
    REOPEN = auto()
    SLEEP = auto()
    MOVE = auto()  # Its weight image moves to another tier.
    EVICT = auto()
    STOP = auto()
    FAIL = auto()


@dataclass(frozen=True)
class RecordEvent:
    """For people: what has begun to happen to an engine, and why."""

    model: str
    engine: str
    devices: tuple[str, ...]
    kind: EventKind
    reason: str
    budget: Budget | None = None  # For an eviction.


Operation = Fetch | Start | Wake | CloseGate | ReopenGate | Sleep | MoveImage | Stop
Action = Operation | CancelFetch | PublishRoutes | Admit | ConfirmCommand | Reject | RecordEvent
