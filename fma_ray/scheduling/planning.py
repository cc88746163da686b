"""The next steps for some slots. It reads the state, and changes nothing."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from fma_ray.scheduling import eviction, turns
from fma_ray.scheduling.lifecycle import COMING, Phase
from fma_ray.scheduling.policy import Limits
from fma_ray.scheduling.state import (
    FIRM,
    TICKET_GRACE_S,
    Demand,
    Device,
    Engine,
    Node,
    Purpose,
    Slot,
)


class Move(NamedTuple):
    engine: Engine
    to: Phase
    why: str
    budget: str = ""  # That it is evicted for.


@dataclass
class Plan:
    moves: list[Move] = field(default_factory=list)
    met: list[Demand] = field(default_factory=list)  # Start or wake these now.
    dropped: list[Demand] = field(default_factory=list)  # Not firm, and somebody is in the way.
    waiting: dict[Demand, str] = field(default_factory=dict)
    review_at_s: float = math.inf
    short_of_host_memory: bool = False


def linked_to(slot: Slot) -> list[Slot]:
    """The slots that must be planned together: they share a device, an engine or a demand."""
    group = [slot]
    for member in group:
        near = list(member.device.slots)
        near += [s for e in member.engines if len(e.slots) > 1 for s in e.slots]
        near += [s for d in member.demands if len(d.slots) > 1 for s in d.slots]
        group += [other for other in dict.fromkeys(near) if other not in group]
    return group


def plan(slots: list[Slot], limits: Limits, now_s: float) -> Plan:
    return _Planner(slots, limits, now_s).run()


class _Planner:
    """Demands are met in order, and each is promised its share before the next is looked at.

    A later demand goes ahead only with what is left once the earlier ones are in. So a large model
    gets all of its devices at once, two of them cannot deadlock, and small ones cannot starve it.
    """

    def __init__(self, slots: list[Slot], limits: Limits, now_s: float) -> None:
        self._slots, self._limits, self._now_s = slots, limits, now_s
        self._plan = Plan()
        self._taken: set[Device] = set()  # By this plan's operations, and those that wait for one.
        self._leaving: set[Engine] = set()
        self._staying: set[Engine] = set()
        self._promised = Counter[Slot]()
        self._entering = Counter[Slot]()  # The part of that which waits for nobody to leave.
        self._first: dict[Slot, Demand] = {}
        self._starts: list[Demand] = []

    def run(self) -> Plan:
        for engine in dict.fromkeys([e for slot in self._slots for e in slot.engines if e.goal]):
            if engine.goal and engine.phase not in COMING:
                self._put_away(engine, engine.goal.why)
        self._go_through_queue()
        for demand in self._starts:  # Last, because a start holds its devices longest.
            self._bring_in(demand)
        for engine in dict.fromkeys(engine for slot in self._slots for engine in slot.holders):
            if engine.phase is Phase.DRAINING and engine not in self._leaving:
                self._unneeded(engine)
            if engine.tickets > engine.tickets_seen:
                self._review_at(engine.last_ticket_s + TICKET_GRACE_S)
        self._keep_budgets()
        return self._plan

    def _go_through_queue(self) -> None:
        now_s = self._now_s
        places = {d: turns.precedence(d, now_s) for slot in self._slots for d in slot.demands}
        behind = ""
        for demand in sorted(places, key=places.__getitem__):
            own, (rank, _, since_s) = demand.engine, places[demand]
            if behind and rank < 2 and own and own.phase is Phase.ASLEEP and not demand.claim:
                self._plan.waiting[demand] = behind  # So that a long queue costs little.
                if rank == 1:
                    self._review_at(since_s + demand.model.policy.max_wait_s)
                continue
            self._consider(demand)
            slot, *others = self._slots
            if not others and self._promised[slot] >= slot.card.capacity:
                behind = self._behind(demand)

    def _consider(self, demand: Demand) -> None:
        firm, own, now_s = demand.purpose in FIRM, demand.engine, self._now_s
        overdue = firm and now_s >= demand.deadline_s
        if demand.downloading:
            return self._wait(demand, "its weights are being downloaded")
        if demand.claim and not demand.claim.bound:
            return self._wait(demand, "its binding is being recorded")
        if squatter := _on_other_slots(demand):
            return self._wait(demand, f"{squatter.model.name} still holds its GPU")
        if firm:
            self._review_at(demand.deadline_s)
        if own and own.phase is Phase.DRAINING and own not in self._leaving:
            return self._reopen(own, "its own requests now come first")
        rivals = self._rivals(demand)
        if not firm and (rivals is None or not all(turns.is_quiet(e, now_s) for e in rivals)):
            return self._plan.dropped.append(demand)
        if rivals is None:
            self._wait(demand, self._behind(demand))
            self._promise(demand, whole=overdue)
            return None
        self._promise(demand)
        if rivals and not (self._leaving.issuperset(rivals) and self._has_room(demand)):
            return self._clear(demand, rivals, overdue=overdue)
        self._entering.update(dict.fromkeys(demand.slots, demand.need))
        if own is None and not overdue:
            return self._starts.append(demand)
        return self._bring_in(demand)

    def _rivals(self, demand: Demand) -> list[Engine] | None:
        """Who must leave for `demand` to fit beside those ahead. None if it cannot yet."""
        own = demand.engine
        if own and own.phase is not Phase.ASLEEP:  # It has to finish giving way first.
            return None
        rivals: dict[Engine, None] = {}
        for slot in demand.slots:
            lacking = demand.need + self._promised[slot] - slot.room
            movable = (engine for engine in slot.holders if engine not in self._staying)
            found = turns.in_the_way(movable, lacking, self._now_s, self._leaving | rivals.keys())
            if found is None:
                return None
            rivals |= dict.fromkeys(found)
        return list(rivals)

    def _has_room(self, demand: Demand) -> bool:
        return all(slot.room >= demand.need + self._entering[slot] for slot in demand.slots)

    def _promise(self, demand: Demand, *, whole: bool = False) -> None:
        for slot in demand.slots:
            self._promised[slot] += slot.card.capacity if whole else demand.need
            self._first.setdefault(slot, demand)

    def _behind(self, demand: Demand) -> str:
        ahead = next((self._first[slot] for slot in demand.slots if slot in self._first), None)
        if ahead:
            return f"{ahead.model.name} is ahead of it in the queue"
        engines = (engine for slot in demand.slots for engine in slot.holders)
        own = demand.engine
        return _doing(own if own and own in self._leaving else next(engines), self._now_s)

    def _clear(self, demand: Demand, rivals: list[Engine], *, overdue: bool) -> None:
        """They close together: until the last one's turn ends, the others may as well serve."""
        now_s = self._now_s
        if demand.purpose in FIRM and self._abort_copy(demand):
            return None
        last = max(rivals, key=lambda engine: turns.gives_way_at_s(engine, demand, now_s))
        at_s = turns.gives_way_at_s(last, demand, now_s)
        begun = any(engine.phase is Phase.DRAINING for engine in rivals)
        if at_s > now_s and not begun:
            self._review_at(at_s)
            turn = f"{last.model.name} is busy, and its turn is not over"
            return self._wait(demand, turn if last.phase is Phase.AWAKE else _doing(last, now_s))
        operating = self._operating(demand)
        if operating and operating.phase is Phase.STARTING and not (overdue or begun):
            return self._wait(demand, _doing(operating, now_s))
        for engine in rivals:
            if engine.phase not in COMING:
                self._put_away(engine, _why_giving_way(engine, demand, now_s), demand)
        slowest = max(rivals, key=lambda engine: engine.load(now_s))
        return self._wait(demand, _doing(slowest, now_s))

    def _bring_in(self, demand: Demand) -> None:
        if demand.purpose in FIRM and self._abort_copy(demand):
            return
        over = eviction.from_devices(
            demand.slots, self._limits, self._now_s, waking=demand.engine, incoming=True
        )
        if not (over or demand.engine):
            over = eviction.from_family(demand.slots, demand.model.policy)
        if over:
            self._evict(over)
            self._taken.update(slot.device for slot in demand.slots)
            self._wait(demand, f"{over.engine.model.name} is being evicted to make room")
        elif self._take(demand.slots):
            self._plan.met.append(demand)
        else:
            operating = self._operating(demand)
            other = "another operation on its device goes first"
            self._wait(demand, _doing(operating, self._now_s) if operating else other)

    def _abort_copy(self, demand: Demand) -> bool:
        """Nobody waits for a copy that nobody has asked for."""
        engine = self._operating(demand)
        if not (engine and engine.phase is Phase.STARTING and engine.spare is Purpose.COPY):
            return False
        if self._now_s < (at_s := turns.copy_gives_way_at_s(engine, demand)):
            self._review_at(at_s)
            return False
        if engine not in self._leaving:
            self._leaving.add(engine)
            why = f"{demand.model.name} needs the device, and this was only a spare copy"
            self._plan.moves.append(Move(engine, Phase.STOPPING, why))
        self._wait(demand, f"a spare copy of {engine.model.name} is being stopped")
        return True

    def _put_away(self, engine: Engine, why: str, successor: Demand | None = None) -> None:
        if engine in self._leaving:
            return
        self._leaving.add(engine)
        if engine.phase in (Phase.SLEEPING, Phase.STOPPING):
            return
        busy = engine.load(self._now_s) > 0
        if busy and engine.phase is Phase.DRAINING:
            cut_off_s = engine.since_s + engine.model.policy.drain_timeout_s
            self._review_at(cut_off_s)
            busy = self._now_s < cut_off_s
        moved = not busy and self._release(engine, why, successor)
        if engine.phase is Phase.AWAKE and not moved:
            self._plan.moves.append(Move(engine, Phase.DRAINING, why))

    def _release(self, engine: Engine, why: str, successor: Demand | None) -> bool:
        """Sleep or stop an engine that has no requests. Return whether that has begun."""
        move = Move(engine, Phase.SLEEPING if engine.lasting else Phase.STOPPING, why)
        if engine.lasting:
            waking = successor.engine if successor else None
            over = self._over_host_budget(engine.node, engine) or eviction.from_devices(
                engine.slots,
                self._limits,
                self._now_s,
                sleeping=engine,
                waking=waking,
                incoming=successor is not None,
            )
            if over and over.engine is not engine:
                self._evict(over)
                return False
            if over:  # A sleep would be wasted on it.
                move = Move(engine, Phase.STOPPING, f"{why}; {over.why}", over.budget)
        if taken := self._take(engine.slots):
            self._plan.moves.append(move)
        return taken

    def _unneeded(self, engine: Engine) -> None:
        """It closed its gate for a demand that has gone: cancelled, or served elsewhere."""
        model = engine.model
        if sum(other.active for other in model.engines) < model.policy.max_replicas:
            self._reopen(engine, "nobody waits for its device any more")
        else:
            self._put_away(engine, "its model is awake elsewhere")

    def _reopen(self, engine: Engine, why: str) -> None:
        self._leaving.add(engine)  # Dealt with.
        self._staying.add(engine)
        self._plan.moves.append(Move(engine, Phase.REOPENING, why))

    def _keep_budgets(self) -> None:
        """Measurements can put a device or a node over its budget when nothing else moves."""
        idle = [s for s in self._slots if not (s.device.operating or s.device in self._taken)]
        settled = (slot for slot in idle if not slot.demands)
        over = eviction.from_devices(settled, self._limits, self._now_s)
        nodes = dict.fromkeys(slot.node for slot in self._slots)
        if over := over or next(filter(None, map(self._over_host_budget, nodes)), None):
            self._evict(over)

    def _over_host_budget(
        self, node: Node, sleeping: Engine | None = None
    ) -> eviction.Eviction | None:
        first_sleeps = (m.engine for m in self._plan.moves if m.to is Phase.SLEEPING)
        planned_bytes = sum(e.memory.host_bytes for e in first_sleeps if not e.has_slept)
        over = eviction.from_node(node, self._now_s, sleeping, planned_bytes)
        self._plan.short_of_host_memory |= over is not None
        return over

    def _evict(self, over: eviction.Eviction) -> None:
        if over.engine.phase is Phase.ASLEEP and self._take(over.engine.slots):
            self._plan.moves.append(Move(over.engine, Phase.STOPPING, over.why, over.budget))

    def _take(self, slots: tuple[Slot, ...]) -> bool:
        """Even on failure they are held from later steps, or two might never be free at once."""
        devices = [slot.device for slot in slots]
        free = not any(device.operating or device in self._taken for device in devices)
        self._taken.update(devices)
        return free

    def _operating(self, demand: Demand) -> Engine | None:
        return next((s.device.operating for s in demand.slots if s.device.operating), None)

    def _wait(self, demand: Demand, why: str) -> None:
        self._plan.waiting[demand] = why

    def _review_at(self, at_s: float) -> None:
        if at_s > self._now_s:
            self._plan.review_at_s = min(self._plan.review_at_s, at_s)


def _on_other_slots(demand: Demand) -> Engine | None:
    """Guests and a launcher's engines make no room for each other, so one may have to wait."""
    for own in demand.slots:
        if theirs := [(slot, engine) for slot in own.others_kind for engine in slot.holders]:
            ours = (engine.need for engine in own.holders if engine.pinned)
            parts = (slot.part(engine.need) for slot, engine in theirs)
            if own.part(demand.need + sum(ours)) + sum(parts) > 1:
                return theirs[0][1]
    return None


def _doing(engine: Engine, now_s: float) -> str:
    name, load = engine.model.name, engine.load(now_s)
    if engine.phase in COMING or engine.phase is Phase.STOPPING:
        return f"{name} is {engine.phase} on its device"
    if load and engine.phase is not Phase.SLEEPING:
        return f"{name} is finishing {load} request{'s' * (load > 1)}"
    return f"{name} is going to sleep"


def _why_giving_way(engine: Engine, rival: Demand, now_s: float) -> str:
    name = rival.model.name
    if engine.phase is Phase.DRAINING:
        return f"it gives way to {name}"
    if not engine.load(now_s):
        return f"it is idle, and {name} needs its device"
    if now_s >= rival.deadline_s:
        return f"{name} has waited its max_wait"
    if rival.model.policy.priority > engine.model.policy.priority:
        return f"{name} waits, and has a higher priority"
    return f"its turn is over, and {name} waits"
