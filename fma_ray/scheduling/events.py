"""What happens to the scheduler."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fma_ray.errors import FmaError
from fma_ray.protocol.bridge import ReservationRequested
from fma_ray.protocol.engine import (
    DiscoveredEngine,
    EngineState,
    EngineStats,
    StartKind,
    WakeDeferred,
)
from fma_ray.protocol.memory import SleeperMemory
from fma_ray.protocol.shares import DeviceCapacity
from fma_ray.scheduling.settings import ModelPolicy

EXTERNAL = EXTERNAL_LAUNCHER = "external"


@dataclass(frozen=True)
class ModelsConfigured:
    """These are now all the models."""

    policies: Mapping[str, ModelPolicy]
    # From a model that goes, to one that takes over its engines because it now has their revision.
    promoted: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class LauncherJoined:
    launcher: str
    node: str
    capacities: Mapping[str, DeviceCapacity]  # By device.
    engines: tuple[DiscoveredEngine, ...] = ()
    host_budget_bytes: int | None = None  # For the sleepers of its whole node.
    borrowed: bool = False  # Only a claim that names its devices may use them.
    group: str = ""
    disk_budget_bytes: int = 0  # For the images of its whole node.


@dataclass(frozen=True)
class ExternalEngineDiscovered:
    """An engine in a Pod of its own. The operations on such engines go to the host GUESTS."""

    engine: DiscoveredEngine


@dataclass(frozen=True)
class LauncherLost:
    launcher: str


@dataclass(frozen=True)
class InitialSyncDone:
    """The hosts have said what they hold, so what is missing now is really missing."""


@dataclass(frozen=True)
class ModelRequested:
    waiter: str
    model: str
    manual: bool = False  # No request will follow, and a recent failure is no bar.
    # If no device can take the model and a new GPU could, it waits this long for one to come.
    device_wait_s: float = 0.0


@dataclass(frozen=True)
class RequestCancelled:
    waiter: str


@dataclass(frozen=True)
class AdminCommand:
    """Someone wants all of the model's engines ASLEEP, or STOPPING."""

    waiter: str
    model: str
    goal: EngineState


@dataclass(frozen=True)
class StopRequested:
    """Someone wants this one engine stopped."""

    engine: str
    why: str


@dataclass(frozen=True)
class ReservationsListed:
    """These are now all the claims."""

    reservations: frozenset[str]


@dataclass(frozen=True)
class FetchFinished:
    launcher: str
    model: str
    error: FmaError | None = None
    weight_bytes: int = 0  # The least that its weights take on GPUs, where that is known.


@dataclass(frozen=True)
class EngineReady:
    engine: str
    start: StartKind
    memory: SleeperMemory | None = None


@dataclass(frozen=True)
class EngineSlept:
    engine: str
    memory: SleeperMemory = field(default_factory=SleeperMemory)


@dataclass(frozen=True)
class ImageMoved:
    """A sleeper's image is now in another tier."""

    engine: str
    memory: SleeperMemory


@dataclass(frozen=True)
class ImageStoreFailed:
    """An image could not be made or moved. The engine is as it was, but its gate is closed."""

    engine: str
    why: str


@dataclass(frozen=True)
class EngineExited:
    """The engine's processes are gone: on purpose, or with `error`."""

    engine: str
    error: FmaError | None = None
    by_request: bool = False  # One request crashed it, which says nothing about the model.


@dataclass(frozen=True)
class Tick:
    """The time that `Scheduler.next_tick_s` named has come."""


EngineEvent = (
    EngineReady
    | EngineSlept
    | WakeDeferred
    | ImageMoved
    | ImageStoreFailed
    | EngineExited
    | EngineStats
)
Event = (
    ModelsConfigured
    | LauncherJoined
    | LauncherLost
    | InitialSyncDone
    | ModelRequested
    | RequestCancelled
    | AdminCommand
    | ExternalEngineDiscovered
    | StopRequested
    | ReservationRequested
    | ReservationsListed
    | FetchFinished
    | EngineEvent
    | Tick
)
