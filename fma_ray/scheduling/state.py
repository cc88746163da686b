"""What the scheduler knows. Each node stands alone, so that a slow one delays no other."""

from dataclasses import dataclass, field

from fma_ray.scheduling.lifecycle import Phase


@dataclass(eq=False)
class Slot:
    """One host's hold on one device. It has room for one engine that is not asleep."""

    node: "Node"
    host: str
    device: str
    portion: float
    reserve_bytes: int
    engines: list["Engine"] = field(default_factory=list)

    @property
    def occupant(self) -> "Engine | None":
        return next((e for e in self.engines if e.phase is not Phase.ASLEEP), None)

    @property
    def demands(self) -> list["Demand"]:
        """Oldest first."""
        return [demand for demand in self.node.queue.values() if demand.slot is self]

    @property
    def on_same_device(self) -> list["Slot"]:
        """This slot, and those of hosts that hold other fractions of its device."""
        return [slot for slot in self.node.slots if slot.device == self.device]


@dataclass(eq=False)
class Engine:
    id: str
    model: str
    slot: Slot
    phase: Phase
    since_s: float  # For a sleeper, this is also when it was last in use.
    residue_bytes: int = 0
    start: str | None = None
    start_s: float | None = None
    # Requests let through since it woke, and when the last was. A drain waits for them to arrive.
    tickets: int = 0
    last_ticket_s: float = 0.0
    # Asked for by hand: who waits to hear, and for which phase.
    orders: dict[str, Phase] = field(default_factory=dict)

    @property
    def goal(self) -> Phase | None:
        goals = self.orders.values()
        return Phase.STOPPING if Phase.STOPPING in goals else next(iter(goals), None)


@dataclass(eq=False)
class Demand:
    """All who wait for one model. They share one start."""

    model: str
    slot: Slot
    waiters: dict[str, bool]  # To whether a request will follow the grant.


@dataclass(eq=False)
class Node:
    id: str
    slots: list[Slot] = field(default_factory=list)
    queue: dict[str, Demand] = field(default_factory=dict)  # By model, oldest first.
    # By host and model; False once it has been abandoned, until its end is reported.
    fetching: dict[tuple[str, str], bool] = field(default_factory=dict)
    fetched: set[tuple[str, str]] = field(default_factory=set)
