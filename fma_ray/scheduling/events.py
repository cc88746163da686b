"""The events that the scheduler is told of.

Seven more are in `fma_ray.protocol`, because other processes send them: `EngineStats`,
`EngineSlept`, `DrainIncomplete`, `WakeDeferred`, `SwapRefused`, `ShareTooSmall` and
`ReservationRequested`. A `waiter` is an id that the caller chooses for a request or a command, and
gets back in the action that answers it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fma_ray.errors import FmaError
from fma_ray.protocol.bridge import ReservationRequested
from fma_ray.protocol.engine import (
    DiscoveredEngine,
    DrainIncomplete,
    EngineSlept,
    EngineState,
    EngineStats,
    StartKind,
    WakeDeferred,
)
from fma_ray.protocol.launcher import SwapRefused
from fma_ray.protocol.memory import SleeperMemory
from fma_ray.protocol.profile import ShareTooSmall
from fma_ray.protocol.shares import DeviceCapacity
from fma_ray.protocol.swap import EngineGroup
from fma_ray.scheduling.settings import ModelPolicy

# Operations on external engines name this launcher. The bridge carries them out.
EXTERNAL_LAUNCHER = "external"


@dataclass(frozen=True)
class ModelsConfigured:
    """The full list of models has been set. Any model that is not in it is removed."""

    policies: Mapping[str, ModelPolicy]
    # At the end of a rollout, this maps each trial model to the model that takes over its engines.
    promoted: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class WeightsMeasured:
    """The size of a model's weights is known without a download, as happens in `fma check`."""

    model: str
    weight_bytes: int  # The least that they take on GPUs.


@dataclass(frozen=True)
class LauncherJoined:
    """A launcher offers its devices, and reports the engines that it already has."""

    launcher: str
    node: str
    capacities: Mapping[str, DeviceCapacity]  # By device.
    engines: tuple[DiscoveredEngine, ...] = ()
    host_budget_bytes: int | None = None  # For the sleepers of its whole node.
    borrowed: bool = False  # Only a reservation that names its devices may use them.
    group: str = ""  # Its Ray worker group.
    disk_budget_bytes: int = 0  # For the weight images of its whole node.


@dataclass(frozen=True)
class LauncherLost:
    """A launcher is gone, and its engines with it."""

    launcher: str


@dataclass(frozen=True)
class LaunchersCordoned:
    """These are all the launchers on cordoned Kubernetes nodes, which get no new reservation."""

    launchers: frozenset[str]


@dataclass(frozen=True)
class NodesDraining:
    """The full list of draining nodes has been set. Their engines end, and none is placed there."""

    # By node, the time until which its pinned engines may serve while others start in their place.
    nodes: Mapping[str, float]
    # The whole cluster is about to end, so an engine is started or woken only for requests.
    closing: bool = False


@dataclass(frozen=True)
class InitialSyncDone:
    """All launchers have reported since the controller started, so no more engines will turn up."""


@dataclass(frozen=True)
class WorkersMissing:
    """Whether the cluster lacks a worker that is to come. Any model may then get a device."""

    any_missing: bool


@dataclass(frozen=True)
class ExternalEngineDiscovered:
    """The bridge has found an engine that runs in a provider Pod, rather than under a launcher."""

    engine: DiscoveredEngine


@dataclass(frozen=True)
class ModelRequested:
    """A request needs an awake engine of the model. `Admit` or `Reject` answers it."""

    waiter: str
    model: str
    manual: bool = False  # It is a manual wake: no request follows, and a back-off is ignored.
    # If only a new GPU or a missing worker could take the model, the request waits this long.
    device_wait_s: float = 0.0


@dataclass(frozen=True)
class RequestCancelled:
    """The client of a waiting request has left. The request gets no answer."""

    waiter: str


@dataclass(frozen=True)
class AdminCommand:
    """All of a model's engines are to sleep or stop. `ConfirmCommand` or `Reject` answers it."""

    waiter: str
    model: str
    target: EngineState  # ASLEEP or STOPPING.


@dataclass(frozen=True)
class StopRequested:
    """One engine is to be stopped, once its requests have ended."""

    engine: str
    reason: str


@dataclass(frozen=True)
class ReservationsListed:
    """The full list of reservations has arrived. Any that is not in it is released."""

    reservations: frozenset[str]


@dataclass(frozen=True)
class FetchFinished:
    """A `Fetch` has ended, and the launcher has the model's weights unless there is an error."""

    launcher: str
    model: str
    error: FmaError | None = None
    weight_bytes: int = 0  # The least that the weights take on GPUs, where that is known.
    group: EngineGroup | None = None  # None if the model needs an engine of its own.


@dataclass(frozen=True)
class EngineReady:
    """A `Start`, `Wake`, `Swap` or `ReopenGate` has ended, and the engine's gate is open."""

    engine: str
    start: StartKind
    memory: SleeperMemory | None = None
    group: EngineGroup | None = None  # After a start, the models that the engine can swap in.


@dataclass(frozen=True)
class ImageMoved:
    """A `MoveImage` has ended."""

    engine: str
    memory: SleeperMemory


@dataclass(frozen=True)
class ImageStoreFailed:
    """An image could not be made or moved. The engine is as it was, but its gate is closed."""

    engine: str
    reason: str


@dataclass(frozen=True)
class EngineExited:
    """An engine's processes are gone: on purpose, or with `error`."""

    engine: str
    error: FmaError | None = None
    by_request: bool = False  # One request crashed it, which says nothing about the model.


@dataclass(frozen=True)
class Tick:
    """The time that `Scheduler.next_tick_s` named has come. Each tick fires one timer."""


EngineEvent = (
    EngineReady
    | EngineSlept
    | DrainIncomplete
    | WakeDeferred
    | SwapRefused
    | ImageMoved
    | ImageStoreFailed
    | EngineExited
    | ShareTooSmall
    | EngineStats
)
Event = (
    ModelsConfigured
    | WeightsMeasured
    | LauncherJoined
    | LauncherLost
    | LaunchersCordoned
    | NodesDraining
    | InitialSyncDone
    | WorkersMissing
    | ExternalEngineDiscovered
    | ModelRequested
    | RequestCancelled
    | AdminCommand
    | StopRequested
    | ReservationRequested
    | ReservationsListed
    | FetchFinished
    | EngineEvent
    | Tick
)
