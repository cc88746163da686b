"""The records of starts and wakes that are pending, and of the reservations that ask for some."""

from dataclasses import dataclass, field
from enum import Enum, auto
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

from fma_ray.protocol.engine import EngineState
from fma_ray.protocol.shares import Share
from fma_ray.protocol.waits import WaitCause

if TYPE_CHECKING:
    from fma_ray.scheduling.state.engine_record import EngineRecord
    from fma_ray.scheduling.state.hardware import DevicePortion
    from fma_ray.scheduling.state.model_record import ModelRecord


class Trigger(Enum):
    """Why an engine is to be started or woken."""

    REQUEST = auto()  # Requests wait for its model.
    RESUME = auto()  # It holds paused requests.
    PIN = auto()  # replicas.min or a reservation is to keep it awake.
    SCALE_UP = auto()  # Its model's load calls for one more replica.
    RESTART = auto()  # It takes the place of an engine whose share was too large or too small.
    PRELOAD = auto()
    STANDBY = auto()  # Its model is to have a further sleeper, on another device.
    OWN_ENGINE = auto()  # Its model keeps taking turns with another in a shared engine.


# These preempt whatever is in their way. The others are opportunistic: they displace only engines
# that have been idle for a while.
PREEMPTING = frozenset({Trigger.REQUEST, Trigger.RESUME, Trigger.PIN})
# These start an engine, or swap a model in, only to put it to sleep.
PREWARMING = frozenset({Trigger.PRELOAD, Trigger.STANDBY, Trigger.OWN_ENGINE})


class Obstacle(NamedTuple):
    """What a pending activation waits for."""

    reason: str
    model: "ModelRecord | None" = None  # The model that is in the way.
    cause: WaitCause = WaitCause.ROOM


NO_OBSTACLE = Obstacle("")


@dataclass(eq=False)
class PendingActivation:
    """A start, a wake or a swap that waits in the queues of some portions until they have room.

    All of its portions belong to one launcher, so it holds up nothing on any other node. A model
    has at most one. Each of its reservations, and each of its engines that holds paused requests,
    may have one more. So two of them may be for the same engine.
    """

    model: "ModelRecord"
    trigger: Trigger
    portions: tuple["DevicePortion", ...]
    engine: "EngineRecord | None"  # The engine to wake. With None, a new one is started.
    created_s: float
    reservation: "Reservation | None" = None
    obstacle: Obstacle = NO_OBSTACLE
    share_bytes: int = field(init=False)  # On each of its portions.

    def __post_init__(self) -> None:
        self.share_bytes = self.portions[0].capacity.share_bytes(self.share)

    @property
    def share(self) -> Share:
        owner = self.engine or self.reservation
        return owner.share if owner else self.model.policy.share_on(self.portions[0].capacity)

    @property
    def launcher(self) -> str:
        return self.portions[0].launcher

    @property
    def is_swap(self) -> bool:
        """Whether its engine is another model's. A wake may turn into a swap while it waits."""
        return self.engine is not None and self.engine.model is not self.model

    @property
    def has_its_room(self) -> bool:
        """Whether it is a swap into an engine that is not asleep, whose share it simply takes."""
        return self.is_swap and self.engine in self.portions[0].resident_engines

    @property
    def loads_weights(self) -> bool:
        """Whether it reads the model's files: it is a start, or a swap without a kept image."""
        return self.engine is None or (self.is_swap and self.model not in self.engine.kept)

    @property
    def owner(self) -> "Reservation | EngineRecord | ModelRecord":
        """The record whose `activation` this is."""
        if self.engine and self.trigger is Trigger.RESUME:
            return self.engine
        return self.reservation or self.model

    @property
    def since_s(self) -> float:
        """When its wait began. Requests keep their age when they move to another device."""
        if self.trigger is Trigger.RESUME:
            return self.created_s
        oldest = next(iter(self.model.waiters.values()), None)
        if oldest is None:
            return self.created_s
        if self.trigger is Trigger.REQUEST:
            return oldest.since_s
        return min(self.created_s, oldest.since_s)

    @property
    def deadline_s(self) -> float:
        """When it has waited its model's max_wait, and becomes overdue."""
        return self.since_s + self.model.policy.max_wait_s

    @property
    def duration_s(self) -> float:
        """How long the start, the wake or the swap itself is expected to take."""
        if self.engine and self.loads_weights:
            return self.model.history.load_s
        operation = EngineState.WAKING if self.engine else EngineState.STARTING
        return self.model.history.cost_s[operation]

    @property
    def downloading(self) -> bool:
        """Whether it has to load weights that its launcher does not have yet."""
        if not self.loads_weights:
            return False
        portion = self.portions[0]
        return not portion.external and portion.launcher not in self.model.fetched_on


@dataclass(eq=False, kw_only=True)
class Reservation:
    """A requester Pod's hold on one engine, which stays awake until the Pod releases it.

    A reservation is first only placed, which sets aside its room and perhaps a sleeper. The bridge
    records that choice in Kubernetes, and sends the reservation again with the engine's id. That
    binds it, and only then is the engine woken or started.
    """

    id: str
    model: "ModelRecord"
    devices: tuple[str, ...]  # The Pod's own GPUs. With none, it gets GPUs that a launcher owns.
    external: bool  # Its engine runs in a provider Pod.
    label: str  # How messages name the Pod.
    fraction: Fraction | None  # Of each device, in place of the model's share.
    engine_id: str = ""  # It is only a proposal until the reservation is bound.
    bound: bool = False
    activation: PendingActivation | None = None
    engine: "EngineRecord | None" = None
    why_unplaced: str = ""
    lacks_room: bool = False  # It is unplaced for want of owned GPUs, so more of them would help.
    served: bool = False  # Its engine has been ready.
    released: bool = False  # It is kept only until its engine has left the device.
    exit_reason: str | None = None  # Why its engine ended after serving. No new engine follows.

    @property
    def share(self) -> Share:
        share = self.model.policy.share
        return Share(share.devices, self.fraction) if self.fraction else share
