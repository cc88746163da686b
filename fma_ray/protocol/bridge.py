"""What the Kubernetes bridge and the controller tell each other.

Each message is a whole state rather than a change, so either side can restart at any moment.
"""

from dataclasses import dataclass, field
from fractions import Fraction
from typing import TYPE_CHECKING, Protocol

from fma_ray.protocol.engine import DiscoveredEngine, EngineState
from fma_ray.protocol.routing import Route

if TYPE_CHECKING:
    from fma_ray.config.declared import DeclaredModel
    from fma_ray.status import EventRecord, NodeStatus


@dataclass(frozen=True)
class ReservationRequested:
    """A requester Pod wants an engine of `model` kept awake for it. It may be sent repeatedly."""

    reservation: str
    model: str
    devices: tuple[str, ...] = ()  # The Pod's own GPUs. With none, it gets a launcher's GPUs.
    engine: str | None = None  # The engine that the Pod is already bound to, if any.
    external: bool = False  # Its engine runs in a provider Pod, rather than under a launcher.
    label: str = "its requester"  # How events name the Pod.
    fraction: Fraction | None = None  # Of each device, in place of the model's share.


@dataclass(frozen=True)
class Duality:
    """A bound requester and its GPUs, for llm-d's `fma_duality` metric."""

    requester: str
    node: str
    devices: tuple[str, ...]
    provider: str = ""  # The name of its provider Pod.
    engine: str = ""


@dataclass(frozen=True, kw_only=True)
class DesiredState:
    """What the bridge wants of the controller."""

    generation: int
    models: dict[str, "DeclaredModel"] | None = None  # None leaves them as they are.
    leading: bool | None = None  # Whether it holds the Lease. The next four count only if so.
    reservations: list[ReservationRequested] = field(default_factory=list)
    external_engines: list[DiscoveredEngine] = field(default_factory=list)  # As last seen.
    engines_to_stop: list[str] = field(default_factory=list)  # Their provider Pods were deleted.
    cordoned_nodes: frozenset[str] = frozenset()  # No provider can be made on these.
    notes: list[str] = field(default_factory=list)
    nodes: list["NodeStatus"] = field(default_factory=list)
    dualities: list[Duality] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class LeaseDeadlines:
    """When the engines have to leave the borrowed GPUs, unless the Lease is renewed again.

    The bridge and the controller run on one node, so both times are on its `time.monotonic`.
    """

    stop_at_s: float  # The controller stops them, which lets their requests finish.
    end_at_s: float  # Their launchers end them at once.


@dataclass(frozen=True, kw_only=True)
class ObservedEngine:
    """An engine as the scheduler has it. For an external one, `state` is what it should become."""

    model: str
    state: EngineState
    devices: tuple[str, ...]
    node: str  # The Kubernetes node's name, if its launcher knows it.
    route: Route | None
    reservation: str | None = None
    external: bool = False
    borrowed: bool = False
    fraction: Fraction = Fraction(1)  # Of each of its devices.


@dataclass(frozen=True)
class ObservedReservation:
    """Where a reservation has been placed, or why it has not."""

    engine: str  # Empty while it has no place.
    devices: tuple[str, ...]
    node: str
    problem: str = ""
    exit_reason: str | None = None  # Set if its engine has ended after it had served.


@dataclass(frozen=True)
class ObservedGpu:
    """A GPU that some launcher holds."""

    node: str
    index: int
    borrowed: bool


@dataclass(frozen=True, kw_only=True)
class ObservedState:
    """What the controller has made of the desired state so far."""

    version: int = 0
    generation: int = 0  # Of the last desired state. 0 means none since the controller started.
    engines: dict[str, ObservedEngine] = field(default_factory=dict)
    reservations: dict[str, ObservedReservation] = field(default_factory=dict)
    gpus: dict[str, ObservedGpu] = field(default_factory=dict)
    closing: bool = False  # The whole Ray cluster is about to end.
    config_names: frozenset[str] = frozenset()  # All that clients may ask the config's models by.
    events: list["EventRecord"] = field(default_factory=list)


class BridgeApi(Protocol):
    """The calls that the bridge makes to the controller."""

    async def set_desired_state(self, desired: DesiredState) -> None: ...
    async def lease_renewed(self, deadlines: LeaseDeadlines) -> None: ...
    async def observe(self, version: int, last_event: int) -> ObservedState: ...
