"""An engine's state, and what a launcher reports about it to the scheduler."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto

from fma_ray.protocol.memory import SleeperMemory
from fma_ray.protocol.shares import Share


class EngineState(StrEnum):
    """Where an engine is in its life. docs/concepts.md draws the transitions."""

    STARTING = auto()
    AWAKE = auto()
    DRAINING = auto()  # Its gate is closed, and it finishes the requests that it has.
    REOPENING = auto()  # Its drain was cancelled, because no other model needs its share any more.
    SLEEPING = auto()  # It is going to sleep.
    ASLEEP = auto()
    WAKING = auto()
    STOPPING = auto()


class StartKind(StrEnum):
    """How an engine became ready for a request. Clients see it in the `x-fma-start` header."""

    AWAKE = auto()  # It was ready already, or only its gate had to be reopened.
    HOT = auto()  # It was woken.
    WARM = auto()  # It was forked from a zygote, which has its modules imported.
    COLD = auto()  # It was started as a fresh process.


@dataclass(frozen=True, kw_only=True)
class DiscoveredEngine:
    """An engine that was already running when the controller learned of it."""

    engine: str
    model: str
    devices: tuple[str, ...]
    state: EngineState  # Awake, draining or asleep.
    revision: str = ""
    share: Share = field(default_factory=Share)
    memory: SleeperMemory = field(default_factory=SleeperMemory)
    has_slept: bool = False


@dataclass(frozen=True)
class EngineStats:
    """An engine's latest load and memory.

    Requests for an awake model bypass the controller, so the scheduler sees them only in these.
    """

    engine: str
    in_flight: int = 0
    tickets: int = 0  # Requests admitted by the controller that have arrived since the gate opened.
    unticketed: int = 0  # All the requests that have ever arrived without a ticket.
    memory: SleeperMemory | None = None


@dataclass(frozen=True)
class WakeDeferred:
    """The launcher did not try a wake, because the GPU has less free memory than was planned."""

    engine: str
    changed: Mapping[str, SleeperMemory]  # The sleepers whose residue differs from the last report.
    lacking_bytes: int = 0
