"""The scheduler's record of one engine."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from fma_ray.protocol.engine import EngineState, StartKind
from fma_ray.protocol.memory import SleeperMemory, Tier, WeightImage
from fma_ray.protocol.shares import Share
from fma_ray.protocol.swap import EngineGroup, KeptImage
from fma_ray.scheduling.state.activation import PendingActivation, Reservation, Trigger
from fma_ray.scheduling.state.hardware import DevicePortion, NodeRecord
from fma_ray.scheduling.state.lifecycle import ACTIVATING

if TYPE_CHECKING:
    from fma_ray.scheduling.state.model_record import ModelRecord

# How long an admitted request may take to reach its engine before a drain stops waiting for it.
TICKET_GRACE_S = 2.0
# An engine that Kubernetes takes back has this drain_timeout, unless its model sets one.
VACATE_TIMEOUT_S = 120.0
# A model counts as using its engine for this long after a request, when another wants that engine.
IN_USE_S = 10.0


class TargetState(NamedTuple):
    """The state that an engine is to reach once its requests have ended, and why."""

    state: EngineState  # ASLEEP or STOPPING.
    reason: str


class Pause(NamedTuple):
    """What an engine's device spent its time on while the engine's requests were paused."""

    switching_s: float
    serving_s: float


class SwapUnderWay(NamedTuple):
    """What is needed to undo a swap that its launcher refuses or defers."""

    previous: "ModelRecord"
    previous_image: WeightImage
    kept: KeptImage | None  # The new model's image, or None if the swap loads its checkpoint.
    was_awake: bool
    why_previous_left: str = ""  # Set if the previous model has been stopped or changed meanwhile.


class MemoryShortfall(NamedTuple):
    """A run of wakes that each found too little memory free on the sleeper's GPU."""

    lacking_bytes: int
    first_s: float
    last_s: float
    is_current: bool = True  # It becomes False when another engine on that GPU exits.


@dataclass(eq=False, kw_only=True)
class EngineRecord:
    """An engine, from the order to start it (or its discovery) until its exit is reported."""

    id: str
    model: "ModelRecord"
    portions: tuple[DevicePortion, ...]  # They belong to one launcher, and have one capacity.
    share: Share
    share_bytes: int = field(init=False)  # On each of its portions.
    excess_bytes: int = 0  # How much of that goes beyond the present plan.
    can_sleep: bool  # Otherwise it is stopped wherever another engine would be put to sleep.

    # Its state
    state: EngineState
    since_s: float  # When it entered that state.
    used_at_s: float  # When it last became ready, or had a request.
    started_at_s: float = -math.inf  # When its start ended. It is unknown for an adopted engine.
    ready_at_s: float = -math.inf  # When its last start or wake ended.
    start: StartKind | None = None  # How it was last started or woken.
    start_s: float | None = None  # How long that took.
    profiled: bool = False  # Its start no longer holds its devices.

    # What is wanted of it
    pinned: bool = False  # replicas.min or a reservation keeps it awake, so nothing preempts it.
    reservation: Reservation | None = None  # It stays set until the engine has left its device.
    provider_gone: bool = False  # The bridge has asked for its stop.
    retired: bool = False  # Its model has another revision by now, or has been removed.
    replaced: bool = False  # It is to be stopped for its excess.
    prewarm: Trigger | None = None  # Set while it starts only to be put to sleep.
    target: TargetState | None = None
    activation: PendingActivation | None = None  # The wake that its paused requests wait for.
    commands: dict[str, EngineState] = field(default_factory=dict)  # Target states, by waiter.

    # The other models that it can serve
    group: EngineGroup | None = None
    kept: dict["ModelRecord", KeptImage] = field(default_factory=dict)
    swap_for: PendingActivation | None = None  # The swap that its present sleep only prepares.
    swap: SwapUnderWay | None = None

    # Its memory
    memory: SleeperMemory = field(default_factory=SleeperMemory)
    has_slept: bool = False  # From then on its node is charged for `memory`.
    is_first_sleep: bool = False  # Whether its latest sleep set `has_slept`.
    moving_to: WeightImage | None = None  # While its image moves, the node is charged for both.
    moved_at_s: float = -math.inf
    shares_image: bool = True  # It becomes False if its weights differ from a replica's.
    shortfall: MemoryShortfall | None = None

    # Its requests
    tickets: int = 0  # The requests that have been admitted to it since its gate opened.
    last_ticket_s: float = -math.inf
    arrival_at_s: float = -math.inf  # When its newest request was admitted or first reported.
    peak_in_flight: int = 0  # The most that it has had since it was last idle.
    paused_since_s: float = math.inf  # When its last sleep began.
    paused_for: PendingActivation | None = None  # The preemptor of its last pause.
    device_switch_s: float = 0.0  # Its device's `switch_s` when that pause began.
    last_pause: Pause | None = None  # Set if its last wake resumed requests.
    counted_at_s: float = 0.0  # Its requests' time until then is in its model's history.
    # The fields below are from its latest `EngineStats`.
    stats_version: int = 0
    in_flight: int = 0
    pausable: int = 0
    tickets_arrived: int = 0
    unticketed_requests: int | None = 0  # It is None until an adopted engine's first stats.

    def __post_init__(self) -> None:
        self.share_bytes = self.portions[0].capacity.share_bytes(self.share)

    @property
    def launcher(self) -> str:
        return self.portions[0].launcher

    @property
    def node(self) -> NodeRecord:
        return self.portions[0].node

    @property
    def borrowed(self) -> bool:
        return self.portions[0].borrowed

    @property
    def external(self) -> bool:
        return self.portions[0].external

    @property
    def devices(self) -> tuple[str, ...]:
        return tuple(portion.device.id for portion in self.portions)

    @property
    def serving(self) -> bool:
        """Whether new requests may be sent to it."""
        return self.state is EngineState.AWAKE and self.target is None

    @property
    def load_matters(self) -> bool:
        """Whether a decision may depend on its load. Most stats come when none does."""
        policy = self.model.policy
        if self.kept and self.memory.image_bytes_in(Tier.DISK):  # It may sleep to move its image.
            return True
        if not self.serving or policy.max_replicas > 1 or policy.idle_sleep_s is not None:
            return True
        return any(p.activations for own in self.portions for p in own.device.portions)

    @property
    def active(self) -> bool:
        """Whether it serves, or will take its model's waiters when its operation ends."""
        if self.state in ACTIVATING:
            return not (self.prewarm or self.retired or self.resumes_only)
        return self.serving

    @property
    def paused(self) -> int:
        """The number of requests that it holds from a sleep until the end of its next wake."""
        if self.in_flight and self.state in (EngineState.ASLEEP, EngineState.WAKING):
            return self.in_flight
        return 0

    @property
    def can_pause(self) -> bool:
        """Whether it is of a kind whose requests can be paused."""
        return self.can_sleep and self.model.history.can_pause

    @property
    def resumes_only(self) -> bool:
        """Whether its wake is only to let its paused requests finish before it sleeps or stops."""
        return self.target is not None and self.paused > 0

    @property
    def drain_timeout_s(self) -> float | None:
        """How long a drain lasts before it cuts requests off. If set, they are never paused."""
        timeout_s = self.model.policy.drain_timeout_s
        is_released = self.reservation is not None and self.reservation.released
        if timeout_s is None and (is_released or self.borrowed or self.provider_gone):
            return VACATE_TIMEOUT_S
        return timeout_s

    @property
    def terminating(self) -> bool:
        """Whether it is stopping, or will stop once its requests have ended."""
        if self.state is EngineState.STOPPING:
            return True
        return self.target is not None and self.target.state is EngineState.STOPPING

    @property
    def ends(self) -> bool:
        """Whether its processes are to end.

        A `terminating` engine is otherwise handed to a model whose image it keeps.
        """
        if not self.terminating:
            return False
        is_for_kubernetes = self.provider_gone or self.borrowed or self.reservation is not None
        is_stopping = self.state is EngineState.STOPPING or self.node.draining
        return is_stopping or is_for_kubernetes or self.replaced or not self.kept

    @property
    def is_wanted(self) -> bool:
        """Whether a reservation or a pending activation is for this very engine."""
        activations = self.portions[0].activations
        return self.reservation is not None or any(a.engine is self for a in activations)

    def was_used_lately(self, now_s: float) -> bool:
        return now_s < self.used_at_s + IN_USE_S

    def ready_by_s(self, now_s: float) -> float:
        """Return when it became ready, or `now_s` if its start or its wake is still under way."""
        if self.state in (EngineState.STARTING, EngineState.WAKING):
            return now_s
        return self.ready_at_s

    def is_blocked(self, now_s: float) -> bool:
        """Return whether other models are using the room that it needs."""
        return any(portion.is_taken_from(self, now_s) for portion in self.portions)

    def load(self, now_s: float) -> int:
        """Count its requests in flight, and those that were admitted and are still on their way."""
        if self.state is EngineState.ASLEEP:
            return 0
        if now_s >= self.last_ticket_s + TICKET_GRACE_S:
            return self.in_flight
        return self.in_flight + max(0, self.tickets - self.tickets_arrived)
