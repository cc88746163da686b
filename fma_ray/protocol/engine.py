"""An engine's state, and what a launcher reports about it to the scheduler."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto

from fma_ray.protocol.memory import SleeperMemory
from fma_ray.protocol.shares import Share
from fma_ray.protocol.swap import EngineGroup, KeptImage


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
    HOT = auto()  # It was woken, or it swapped in the weights of the model.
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
    paused: int = 0  # The requests that it holds while it sleeps.
    group: EngineGroup | None = None  # None if it cannot swap.
    kept: tuple[KeptImage, ...] = ()  # For other models than its own.


@dataclass(frozen=True)
class EngineStats:
    """An engine's latest load and memory.

    Requests for an awake model bypass the controller, so the scheduler sees them only in these.
    """

    engine: str
    in_flight: int = 0  # While the engine sleeps, these are its paused requests.
    tickets: int = 0  # Requests admitted by the controller that have arrived since the gate opened.
    unticketed: int = 0  # All the requests that have ever arrived without a ticket.
    memory: SleeperMemory | None = None
    # Those in flight that a sleep could pause. Just after a wake, resumed requests do not count
    # until they have advanced, or they could be prefilled again and again and never finish.
    pausable: int = 0
    resume_s: float = 0.0  # How long after its last wake the resumed requests took to advance.
    # Whether its start is past the part in which other engines must leave the GPU's memory alone.
    profiled: bool = False
    # It rises with each change of the counts. Stats also come with the outcome of a sleep or a
    # stop, and may overtake those that are polled.
    version: int = 0


class AfterDrain(StrEnum):
    """What a sleep or a stop does about the requests that are still in flight after its drain."""

    GIVE_UP = auto()  # They go on, and the operation ends with `DrainIncomplete`.
    PAUSE = auto()  # They are paused until the next wake. If one cannot be, it is as for GIVE_UP.
    CUT_OFF = auto()  # They end with an error.


@dataclass(frozen=True, kw_only=True)
class Drain:
    """How a sleep or a stop empties its engine. The gate closes, and stays closed."""

    tickets: int = 0  # How many requests have been admitted since the gate opened.
    grace_s: float = 0.0  # The time for admitted requests that have yet to arrive.
    timeout_s: float = 0.0  # The time after that for the requests in flight to end.
    then: AfterDrain = AfterDrain.CUT_OFF


@dataclass(frozen=True)
class DrainIncomplete:
    """A sleep or a stop was given up, because requests that it may not end are still in flight."""

    engine: str
    stats: EngineStats


@dataclass(frozen=True)
class EngineSlept:
    """A sleep has ended."""

    engine: str
    memory: SleeperMemory = field(default_factory=SleeperMemory)
    stats: EngineStats | None = None  # These count its paused requests. None means it has none.


@dataclass(frozen=True)
class WakeDeferred:
    """The launcher did not try a wake, because the GPU has less free memory than was planned."""

    engine: str
    changed: Mapping[str, SleeperMemory]  # The sleepers whose residue differs from the last report.
    lacking_bytes: int = 0
