"""What happens to the scheduler."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from fma_ray.errors import FmaError
from fma_ray.scheduling.lifecycle import Phase
from fma_ray.scheduling.policy import Policy
from fma_ray.scheduling.shares import Card, Share
from fma_ray.tiers import Tier

GUESTS = "guests"


@dataclass(frozen=True, kw_only=True)
class Image:
    """The copy of an engine's weights that it wakes from. Engines with equal ones share it."""

    size_bytes: int
    tier: Tier = Tier.DEVICE  # That is, it has not been made yet.
    id: str = ""


@dataclass(frozen=True)
class Memory:
    """What an engine holds while it sleeps: measured, or before its first sleep, foreseen."""

    residue_bytes: int = 0  # On each of its devices.
    host_bytes: int = 0  # Besides its image.
    bloated: bool = False  # Its residue has been seen to grow far beyond its first.
    image: Image | None = None  # None for an engine that sleeps in a way of its own.

    @property
    def all_host_bytes(self) -> int:
        return self.host_bytes + self.image_bytes_in(Tier.HOST)

    def image_bytes_in(self, tier: Tier) -> int:
        """Return the size of its image if that is in `tier`, and otherwise 0."""
        return self.image.size_bytes if self.image and self.image.tier is tier else 0


@dataclass(frozen=True)
class Configured:
    """These are now all the models."""

    policies: Mapping[str, Policy]
    # From a model that goes, to one that takes over its engines because it now has their revision.
    promoted: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Found:
    """An engine that a host already had."""

    engine: str
    model: str
    devices: tuple[str, ...]
    phase: Phase  # Awake, draining or asleep.
    revision: str = ""
    share: Share = field(default_factory=Share)
    memory: Memory = Memory()
    has_slept: bool = False


@dataclass(frozen=True)
class HostJoined:
    host: str
    node: str
    cards: Mapping[str, Card]  # By device.
    engines: tuple[Found, ...] = ()
    host_budget_bytes: int | None = None  # For the sleepers of its whole node.
    borrowed: bool = False  # Only a claim that names its devices may use them.
    group: str = ""
    disk_budget_bytes: int = 0  # For the images of its whole node.


@dataclass(frozen=True)
class GuestFound:
    """An engine in a Pod of its own. The operations on such engines go to the host GUESTS."""

    engine: Found


@dataclass(frozen=True)
class HostLost:
    host: str


@dataclass(frozen=True)
class Surveyed:
    """The hosts have said what they hold, so what is missing now is really missing."""


@dataclass(frozen=True)
class Requested:
    waiter: str
    model: str
    by_hand: bool = False  # No request will follow, and a recent failure is no bar.


@dataclass(frozen=True)
class Cancelled:
    waiter: str


@dataclass(frozen=True)
class Ordered:
    """Someone wants all of the model's engines ASLEEP, or STOPPING."""

    waiter: str
    model: str
    goal: Phase


@dataclass(frozen=True)
class Dismissed:
    """Someone wants this one engine stopped."""

    engine: str
    why: str


@dataclass(frozen=True)
class Claimed:
    """See claims.py. It may be repeated."""

    claim: str
    model: str
    devices: tuple[str, ...] = ()  # Borrowed ones. With none, it is placed on owned devices.
    engine: str | None = None
    guest: bool = False
    label: str = "its requester"  # For people.
    part: Fraction | None = None  # Of each device, in place of its model's share.


@dataclass(frozen=True)
class ClaimsListed:
    """These are now all the claims."""

    claims: frozenset[str]


@dataclass(frozen=True)
class Fetched:
    host: str
    model: str
    error: FmaError | None = None
    weight_bytes: int = 0  # The least that its weights take on GPUs, where that is known.


@dataclass(frozen=True)
class Awoke:
    engine: str
    start: str  # awake (it was only reopened), hot, warm or cold
    memory: Memory | None = None


@dataclass(frozen=True)
class Slept:
    engine: str
    memory: Memory = Memory()


@dataclass(frozen=True)
class Deferred:
    """A wake was not tried: these sleepers hold more than was reported, or its GPU is short."""

    engine: str
    grown: Mapping[str, Memory]
    lacking_bytes: int = 0


@dataclass(frozen=True)
class Transferred:
    """A sleeper's image is now in another tier."""

    engine: str
    memory: Memory


@dataclass(frozen=True)
class StoreFailed:
    """An image could not be made or moved. The engine is as it was, but its gate is closed."""

    engine: str
    why: str


@dataclass(frozen=True)
class Ended:
    """The engine's processes are gone: on purpose, or with `error`."""

    engine: str
    error: FmaError | None = None
    by_request: bool = False  # One request crashed it, which says nothing about the model.


@dataclass(frozen=True)
class Reading:
    """An engine's latest figures. Requests for an awake model are known only through these."""

    engine: str
    in_flight: int = 0
    tickets: int = 0  # Granted requests that have arrived since its gate opened.
    direct: int = 0  # Requests that it has ever had without a grant.
    memory: Memory | None = None


@dataclass(frozen=True)
class Tick:
    """The time that `Scheduler.next_tick_s` named has come."""


Report = Awoke | Slept | Deferred | Transferred | StoreFailed | Ended | Reading
Event = (
    Configured
    | HostJoined
    | HostLost
    | Surveyed
    | Requested
    | Cancelled
    | Ordered
    | GuestFound
    | Dismissed
    | Claimed
    | ClaimsListed
    | Fetched
    | Report
    | Tick
)
