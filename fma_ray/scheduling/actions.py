"""The actions that the scheduler asks its caller to carry out.

An `Operation` goes to a launcher, and its outcome comes back as an event. The operations on one
engine must be carried out in order. The other actions concern the caller itself.
"""

from dataclasses import dataclass, field
from enum import StrEnum, auto

from fma_ray.errors import FmaError
from fma_ray.protocol.engine import Drain, StartKind
from fma_ray.protocol.memory import Tier
from fma_ray.protocol.revision import RevisionKey
from fma_ray.protocol.shares import Share
from fma_ray.protocol.swap import SwapOptions


@dataclass(frozen=True)
class Fetch:
    """Download the model's weights, or check that they are there. `FetchFinished` follows."""

    launcher: str
    model: str


@dataclass(frozen=True)
class CancelFetch:
    """Cut a `Fetch` short. `FetchFinished` still follows the `Fetch`, and nothing follows this."""

    launcher: str
    model: str


@dataclass(frozen=True)
class Start:
    """Start a new engine with this id. `EngineReady`, `EngineExited` or `ShareTooSmall` follows.

    `ShareTooSmall` counts as a failed start, unless the model has been given a larger share first.
    """

    launcher: str
    engine: str
    model: str
    devices: tuple[str, ...]
    share: Share


@dataclass(frozen=True)
class Wake:
    """Wake a sleeper, resume its paused requests and open its gate.

    `EngineReady` or `WakeDeferred` follows.
    """

    launcher: str
    engine: str


@dataclass(frozen=True)
class Swap:
    """Have an engine that holds no requests, asleep or drained, serve another model of its group.

    From this moment on, the scheduler counts the engine as that model's. `EngineReady` follows,
    with the new image in its memory. After `WakeDeferred` or `SwapRefused`, the engine is as it was
    before. If it is not to wake, only a failure is reported.
    """

    launcher: str
    engine: str
    model: str
    options: SwapOptions


@dataclass(frozen=True)
class DropImage:
    """Free an image that an engine keeps for another model. Only a failure is reported."""

    launcher: str
    engine: str
    revision: RevisionKey


@dataclass(frozen=True)
class CloseGate:
    """Begin a drain: the gate refuses all further requests except those that hold a ticket.

    Only a failure is reported. The scheduler follows the drain in the engine's stats.
    """

    launcher: str
    engine: str
    tickets: int = 0  # How many requests have been admitted since the gate opened.


@dataclass(frozen=True)
class ReopenGate:
    """Cancel a drain. `EngineReady` follows."""

    launcher: str
    engine: str


@dataclass(frozen=True)
class Sleep:
    """Put an engine to sleep. `EngineSlept`, `DrainIncomplete` or `ImageStoreFailed` follows.

    It carries a drain even for an engine that seems idle, because stats may be out of date.
    """

    launcher: str
    engine: str
    drain: Drain = field(default_factory=Drain)
    tier: Tier = Tier.HOST  # Where its weight image goes, if it has yet to make one.
    # If set, the engine only drains, and keeps its memory on the device. It has an image already.
    # `EngineSlept` is answered at once with a `Swap`. If that is called off, it is still draining.
    swap_follows: bool = False


@dataclass(frozen=True)
class MoveImage:
    """Move a sleeper's weight image to `tier`. `ImageMoved` or `ImageStoreFailed` follows.

    Meanwhile its device is free for other operations.
    """

    launcher: str
    engine: str
    tier: Tier


@dataclass(frozen=True)
class Stop:
    """Drain an engine and end its processes. `EngineExited` or `DrainIncomplete` follows."""

    launcher: str
    engine: str
    drain: Drain = field(default_factory=Drain)


@dataclass(frozen=True)
class PublishRoutes:
    """Have the gateways send the model's requests to these engines, and to no others."""

    model: str
    engines: tuple[str, ...]


@dataclass(frozen=True)
class Admit:
    """Answer a request: it may go to this engine."""

    waiter: str
    engine: str
    start: StartKind


@dataclass(frozen=True)
class ConfirmCommand:
    """Answer an `AdminCommand`: it has been carried out."""

    waiter: str


@dataclass(frozen=True)
class Reject:
    """Answer a request or a command with an error."""

    waiter: str
    error: FmaError


class Budget(StrEnum):
    """A limit on what a device or a node may hold. The values are labels of metrics."""

    SLEEPERS_PER_GPU = auto()
    SLEEPER_GPU_MEMORY = auto()  # The sleepers' residue.
    HOST_MEMORY = auto()
    DISK = auto()
    MAX_INSTANCES = auto()  # The engines of one launcher config on a GPU.
    SHARES = auto()  # The shares of resident engines. Preemption, not eviction, enforces this.

    @classmethod
    def of(cls, tier: Tier) -> "Budget":
        """Return the budget against which an image in `tier` counts."""
        return cls.DISK if tier is Tier.DISK else cls.HOST_MEMORY


EVICTION_BUDGETS = tuple(budget for budget in Budget if budget is not Budget.SHARES)


class EventKind(StrEnum):
    """What a `RecordEvent` says has begun to happen to an engine."""

    START = auto()
    WAKE = auto()
    SWAP = auto()  # It takes on the weights of the model that the event names.
    DRAIN = auto()
    REOPEN = auto()
    SLEEP = auto()
    PAUSE = auto()  # It has gone to sleep with requests, which wait for its next wake.
    RESUME = auto()
    MOVE = auto()  # Its weight image moves to another tier.
    DROP = auto()  # It loses the image that it keeps for the model that the event names.
    EVICT = auto()
    STOP = auto()
    FAIL = auto()
    NODE = auto()  # A node's drain begins or ends. The event names no model and no engine.


@dataclass(frozen=True)
class RecordEvent:
    """Add a line to the event log, which tells people what is happening to an engine and why."""

    model: str
    engine: str
    devices: tuple[str, ...]
    kind: EventKind
    reason: str
    budget: Budget | None = None  # For an eviction, or a drop that makes room.
    requests: int = 0  # For a pause or a resume, the number of requests.
    paused_s: float = 0.0  # For a resume, how long they were paused.


Operation = (
    Fetch | Start | Wake | Swap | DropImage | CloseGate | ReopenGate | Sleep | MoveImage | Stop
)
Action = Operation | CancelFetch | PublishRoutes | Admit | ConfirmCommand | Reject | RecordEvent
