"""What the scheduler knows. Each demand queues on the slots of one node, and delays no other."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from fractions import Fraction
from typing import NamedTuple

from fma_ray.protocol.engine import EngineState, StartKind
from fma_ray.protocol.memory import SleeperMemory, Tier, WeightImage
from fma_ray.protocol.shares import DeviceCapacity, DeviceGroup, Share
from fma_ray.scheduling.events import EXTERNAL
from fma_ray.scheduling.failures import Crashes, Failure
from fma_ray.scheduling.history import History
from fma_ray.scheduling.lifecycle import COMING
from fma_ray.scheduling.settings import ModelPolicy

# How long a granted request may take to reach its engine before a drain stops waiting for it.
TICKET_GRACE_S = 2.0


class Purpose(Enum):
    """Why an engine is wanted."""

    REQUEST = auto()
    RESERVATION = auto()  # replicas.min, or a Claim.
    GROWTH = auto()  # One more replica.
    PRELOAD = auto()
    COPY = auto()  # A second sleeper, on another device.


# These take what they need. The others use only what nobody else does.
FIRM = frozenset({Purpose.REQUEST, Purpose.RESERVATION})
# These start an engine only to put it to sleep.
SPARE = frozenset({Purpose.PRELOAD, Purpose.COPY})


@dataclass(eq=False)
class Node:
    id: str
    host_budget_bytes: float = math.inf
    disk_budget_bytes: int = 0
    disk_retry_at_s: float = -math.inf  # Until then its disk counts as full.
    slots: list["Slot"] = field(default_factory=list)
    transferring: "Engine | None" = None  # One image moves at a time.
    # Every engine that has slept is charged, awake or not: its image stays. Each image counts once.
    host_bytes: int = 0
    disk_bytes: int = 0
    images: Counter[WeightImage] = field(default_factory=Counter)  # With their numbers of users.

    @property
    def engines(self) -> list["Engine"]:
        return list(dict.fromkeys(engine for slot in self.slots for engine in slot.engines))

    def host_bytes_with(self, more: Sequence[SleeperMemory]) -> int:
        processes = sum(memory.host_bytes for memory in more)
        return self.host_bytes + processes + self._new_image_bytes(more, Tier.HOST)

    def has_disk_for(self, more: Sequence[SleeperMemory], now_s: float) -> bool:
        fits = self.disk_bytes + self._new_image_bytes(more, Tier.DISK) <= self.disk_budget_bytes
        return fits and now_s >= self.disk_retry_at_s

    def charge(self, memory: SleeperMemory) -> None:
        self.host_bytes = self.host_bytes_with([memory])
        self.disk_bytes += self._new_image_bytes([memory], Tier.DISK)
        if memory.image:
            self.images[memory.image] += 1

    def refund(self, memory: SleeperMemory) -> None:
        if memory.image:
            self.images[memory.image] -= 1
            if not self.images[memory.image]:
                del self.images[memory.image]
        self.host_bytes -= memory.host_bytes + self._new_image_bytes([memory], Tier.HOST)
        self.disk_bytes -= self._new_image_bytes([memory], Tier.DISK)

    def _new_image_bytes(self, more: Sequence[SleeperMemory], tier: Tier) -> int:
        new = {memory.image for memory in more if memory.image not in self.images}
        return sum(image.size_bytes for image in new if image and image.tier is tier)


@dataclass(eq=False)
class Device:
    id: str
    slots: list["Slot"] = field(default_factory=list)
    operating: "Engine | None" = None

    @property
    def engines(self) -> list["Engine"]:
        return [engine for slot in self.slots for engine in slot.engines]

    @property
    def reserve_bytes(self) -> int:
        return sum(slot.capacity.reserve_bytes for slot in self.slots)


@dataclass(eq=False)
class Slot:
    """One host's hold on one device."""

    node: Node
    launcher: str
    device: Device
    capacity: DeviceCapacity
    peers: list["Slot"]  # The host's slots of this kind, this one included.
    engines: list["Engine"] = field(default_factory=list)
    holders: list["Engine"] = field(default_factory=list)  # Those that are not asleep.
    demands: list["Demand"] = field(default_factory=list)
    short_of_host_memory: bool = False  # So it waits for something on another slot of its node.
    borrowed: bool = False
    group: str = ""

    @property
    def external(self) -> bool:
        return self.launcher == EXTERNAL

    @property
    def shape(self) -> DeviceGroup:
        return DeviceGroup(self.capacity, len(self.peers))

    @property
    def room(self) -> int:
        return self.capacity.usable_bytes - sum(engine.share_bytes for engine in self.holders)

    @property
    def unclaimed(self) -> int:
        reservations = [engine.share_bytes for engine in self.engines if engine.pinned]
        reservations += [
            demand.share_bytes for demand in self.demands if demand.purpose is Purpose.RESERVATION
        ]
        return self.capacity.usable_bytes - sum(reservations)

    def part(self, share_bytes: int) -> Fraction:
        """Of the whole device."""
        return Fraction(share_bytes, self.capacity.usable_bytes) * Fraction(
            str(self.capacity.portion)
        )

    @property
    def others_kind(self) -> list["Slot"]:
        """For a launcher's slot, the guests' on its device; and the reverse."""
        return [slot for slot in self.device.slots if slot.external != self.external]


class Goal(NamedTuple):
    state: EngineState  # ASLEEP or STOPPING.
    why: str


class Shortfall(NamedTuple):
    """A sleeper's wakes have found too little memory free on its GPU."""

    lacking_bytes: int
    first_s: float
    last_s: float
    is_current: bool = True  # Until an engine on its GPU ends.


@dataclass(eq=False)
class Engine:
    id: str
    model: "Model"
    slots: tuple[Slot, ...]
    share: Share
    state: EngineState
    since_s: float
    used_at_s: float  # When it last woke, or had a request.
    share_bytes: int = field(init=False)  # On each of its slots, which are all alike.
    born_s: float = -math.inf  # When its start ended, unless it was adopted.
    turn_began_s: float = -math.inf
    start: StartKind | None = None
    start_s: float | None = None
    memory: SleeperMemory = field(default_factory=SleeperMemory)
    has_slept: bool = False
    transfer: WeightImage | None = None  # What its image is being copied to. Both are charged.
    shares_image: bool = True  # Until its weights have turned out to differ from a twin's.
    transferred_at_s: float = -math.inf
    shortfall: Shortfall | None = None
    pinned: bool = False
    reservation: "Reservation | None" = (
        None  # From when it is reserved until it has left its device.
    )
    retired: bool = False  # Its model has changed, or is gone.
    spare: Purpose | None = None  # Until it first sleeps, or somebody wants it.
    goal: Goal | None = None
    orders: dict[str, EngineState] = field(
        default_factory=dict
    )  # By hand: who waits, and for what.
    # Requests let through since its gate opened, and when the last was.
    tickets: int = 0
    last_ticket_s: float = -math.inf
    # From its last reading.
    in_flight: int = 0
    tickets_seen: int = 0
    direct: int | None = 0
    read_at_s: float = 0.0

    def __post_init__(self) -> None:
        self.share_bytes = self.slots[0].capacity.share_bytes(self.share)

    @property
    def launcher(self) -> str:
        return self.slots[0].launcher

    @property
    def node(self) -> Node:
        return self.slots[0].node

    @property
    def borrowed(self) -> bool:
        return self.slots[0].borrowed

    @property
    def external(self) -> bool:
        return self.slots[0].external

    @property
    def devices(self) -> tuple[str, ...]:
        return tuple(slot.device.id for slot in self.slots)

    @property
    def serving(self) -> bool:
        return self.state is EngineState.AWAKE and self.goal is None

    @property
    def active(self) -> bool:
        """Whether it serves, or will answer its model's waiters when its operation ends."""
        return self.serving or (self.state in COMING and not (self.spare or self.retired))

    @property
    def lasting(self) -> bool:
        return EngineState.STOPPING not in (self.state, self.goal and self.goal.state)

    def load(self, now_s: float) -> int:
        """Requests in flight, and those that were granted and are on their way."""
        if self.state is EngineState.ASLEEP:
            return 0
        expected = now_s < self.last_ticket_s + TICKET_GRACE_S
        return self.in_flight + (max(0, self.tickets - self.tickets_seen) if expected else 0)


@dataclass(eq=False)
class Demand:
    """A model's place in the queue of some slots, until its start or wake begins."""

    model: "Model"
    purpose: Purpose
    slots: tuple[Slot, ...]
    engine: Engine | None  # The one to wake. Without it, one is started.
    opened_s: float
    why_waiting: str = ""
    reservation: "Reservation | None" = None
    share_bytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.share_bytes = self.slots[0].capacity.share_bytes(self.share)

    @property
    def share(self) -> Share:
        return (self.engine or self.reservation or self.model.policy).share

    @property
    def launcher(self) -> str:
        return self.slots[0].launcher

    @property
    def owner(self) -> "Reservation | Model":
        return self.reservation or self.model

    @property
    def since_s(self) -> float:
        first = next(iter(self.model.waiters.values()), None)
        if first and self.purpose is Purpose.REQUEST:
            return first.since_s
        return min(self.opened_s, first.since_s) if first else self.opened_s

    @property
    def deadline_s(self) -> float:
        return self.since_s + self.model.policy.max_wait_s

    @property
    def arrival_s(self) -> float:
        """What its own operation is expected to take."""
        return self.model.history.cost_s[
            EngineState.WAKING if self.engine else EngineState.STARTING
        ]

    @property
    def downloading(self) -> bool:
        slot = self.slots[0]
        return self.engine is None and not slot.external and slot.launcher not in self.model.fetched


@dataclass(eq=False)
class Reservation:
    id: str
    model: "Model"
    devices: tuple[str, ...]
    external: bool
    label: str
    part: Fraction | None = None
    engine_id: str = ""  # Until it is bound, only a proposal.
    bound: bool = False
    demand: Demand | None = None
    engine: Engine | None = None
    why_unplaced: str = ""
    lacks_room: bool = False  # On owned devices.
    served: bool = False
    released: bool = False
    exit_reason: str | None = None  # How its engine ended, after it had served. It gets no other.

    @property
    def share(self) -> Share:
        usual = self.model.policy.share
        return Share(usual.devices, self.part) if self.part else usual


class Waiter(NamedTuple):
    since_s: float
    ticket: bool  # Whether a request will follow the grant.
    device_deadline_s: float


@dataclass(eq=False)
class Model:
    name: str
    policy: ModelPolicy
    history: History
    removed: bool = False  # From the config. It is kept until its engines and downloads end.
    engines: list[Engine] = field(default_factory=list)
    waiters: dict[str, Waiter] = field(default_factory=dict)  # Oldest first.
    device_waiters: dict[str, Waiter] = field(default_factory=dict)
    demand: Demand | None = None
    reservations: dict[str, Reservation] = field(default_factory=dict)
    published: tuple[str, ...] = ()
    failure: Failure | None = None
    crashes: Crashes = field(default_factory=Crashes)
    weight_bytes: int = 0
    refused_at_s: float = -math.inf  # For want of any place.
    # By host. False once a download has been abandoned, until its end is reported.
    fetching: dict[str, bool] = field(default_factory=dict)
    fetched: dict[str, None] = field(default_factory=dict)
    # Since when its load has called for more replicas (+1) or fewer (-1).
    trend: tuple[int, float] = (0, 0.0)

    @property
    def demands(self) -> list[Demand]:
        owners: list[Reservation | Model] = [self, *self.reservations.values()]
        return [owner.demand for owner in owners if owner.demand]

    @property
    def kept_replicas(self) -> list[Engine]:
        """The engines that replicas.min pins."""
        return [engine for engine in self.engines if engine.pinned and not engine.reservation]

    def has_files_on(self, launcher: str) -> bool:
        """An adopted engine shows that they are there, though they must be looked up again."""
        return launcher in self.fetched or any(
            e.launcher == launcher and not e.retired for e in self.engines
        )

    def may_start(self, now_s: float) -> bool:
        return self.failure is None or now_s >= self.failure.retry_at_s
