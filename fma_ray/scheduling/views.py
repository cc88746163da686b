"""Read-only snapshots of the scheduler's state, which `SchedulerQueries` returns.

A view is a copy. It does not follow later events, and nothing in it leads back to the state.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from fma_ray.errors import FmaError
from fma_ray.protocol.engine import EngineState, StartKind
from fma_ray.protocol.memory import WeightImage
from fma_ray.scheduling.actions import Budget
from fma_ray.scheduling.settings import ModelPolicy


@dataclass(frozen=True, kw_only=True)
class EngineView:
    """One engine, as the scheduler knows it."""

    id: str
    model: str
    launcher: str
    devices: tuple[str, ...]
    fraction: Fraction  # What it takes of each whole device while it is not asleep.
    state: EngineState
    since_s: float  # When it entered that state.
    serving: bool  # It is awake, and has not been told to sleep or stop.
    terminating: bool  # It is stopping, or will stop once it has drained.
    pinned: bool  # replicas.min or a reservation keeps it awake.
    reservation: str | None
    borrowed: bool  # Its GPUs are borrowed from Kubernetes.
    external: bool  # It runs in a provider Pod, rather than under a launcher.
    start: StartKind | None  # How it last became ready.
    start_s: float | None  # How long that took.
    image: WeightImage | None
    paused: int  # The requests that it holds from a sleep until the end of its next wake.
    paused_since_s: float | None  # None if it holds none.
    kept: Mapping[str, WeightImage] = field(default_factory=dict)  # For other models, by name.


@dataclass(frozen=True, kw_only=True)
class FailedEngine:
    """Where an engine was when it failed."""

    id: str
    launcher: str
    devices: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class FailureView:
    """A model's last failure. A good start clears it. So does a wake, unless a start had failed."""

    error: FmaError
    at_s: float
    engine: FailedEngine | None  # None if it was the download that failed.


@dataclass(frozen=True, kw_only=True)
class ModelView:
    """One model, with its engines and the requests that wait for it."""

    name: str
    policy: ModelPolicy
    removed: bool  # It has left the config, and is kept until its engines and downloads end.
    engines: tuple[EngineView, ...]
    weight_bytes: int  # The least that its weights take on GPUs, or 0 if that is not known.
    waiting: int  # The number of requests that wait, for an engine or for a device.
    # When the oldest of them came. Requests that wait for a device are left out, because
    # max_wait does not bound their wait.
    waiting_since_s: float | None
    why_waiting: str | None  # None if no request waits or is paused.
    paused: int  # The number of requests that its engines hold paused.
    queued: bool  # It is in some devices' queue for a start or a wake.
    downloading: bool  # That start waits for its weights.
    launcher: str | None  # The launcher on which it is queued, or else serves or is about to.
    failure: FailureView | None
    group: str | None = None  # The key of its group, once it is known to be able to share.
    kept_in: tuple[str, ...] = ()  # The engines of other models that keep an image of it.


@dataclass(frozen=True, kw_only=True)
class ReservationView:
    """Where a reservation has been placed, or why it has not."""

    id: str
    engine: str  # Empty while it has no place, as are `launcher` and `devices`.
    launcher: str
    devices: tuple[str, ...]
    problem: str  # Why it has no place, or why its engine does not start there. It may be empty.
    exit_reason: str | None  # Set if its engine has ended after it had served.


@dataclass(frozen=True, kw_only=True)
class NodeView:
    """What a node's sleepers hold of its host memory and its disk, and the budgets for both."""

    host_bytes: int
    host_budget_bytes: int | None  # None if no launcher has given one.
    disk_bytes: int
    disk_budget_bytes: int


@dataclass(frozen=True, kw_only=True)
class NodeWork:
    """What a node still has to do, before it could go without harm."""

    engines: tuple[str, ...] = ()
    requests: int = 0  # Those that its engines hold, running or paused.
    waiting: int = 0  # The requests that wait for a start or a wake on it.
    pinned_models: tuple[str, ...] = ()  # Those that replicas.min keeps awake on it.


@dataclass(frozen=True, kw_only=True)
class BudgetView:
    """How much of one budget is used, on one device or one node.

    The amounts are in bytes for memory and the disk, and otherwise in engines or in GPUs.
    """

    budget: Budget
    launcher: str  # One of the launchers on that device or node.
    device: str | None  # None for a node's budget.
    used: float
    limit: float


@dataclass(frozen=True, kw_only=True)
class UnusedDevice:
    """A device that a launcher offered, and that another launcher already holds."""

    launcher: str
    device: str
    held_by: str


@dataclass(frozen=True, kw_only=True)
class UnmetDemand:
    """The engines of one model for which more GPUs are needed."""

    fraction: Fraction  # What an engine takes of each of its GPUs.
    devices: int  # The number of GPUs of each engine.
    engines: int
    only_late: bool  # The model has a place, but waits there beyond max_wait or is overloaded.
