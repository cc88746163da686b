"""The next steps for some slots. It reads the state, and changes nothing."""

from collections import Counter

from fma_ray.protocol.engine import EngineState
from fma_ray.scheduling import eviction, turns
from fma_ray.scheduling.lifecycle import COMING
from fma_ray.scheduling.moves import Draft, Plan
from fma_ray.scheduling.reasons import doing, why_giving_way
from fma_ray.scheduling.settings import SleeperLimits
from fma_ray.scheduling.state import FIRM, TICKET_GRACE_S, Demand, Engine, Purpose, Slot
from fma_ray.units import format_bytes

# For a wake that found too little memory free: how often it is tried again, and for how long.
_WAKE_RETRY_S = 1.0
_WAKE_PATIENCE_S = 10.0


def linked_to(slot: Slot) -> list[Slot]:
    """The slots that must be planned together: they share a device, an engine or a demand."""
    group = [slot]
    for member in group:
        near = list(member.device.slots)
        near += [s for e in member.engines if len(e.slots) > 1 for s in e.slots]
        near += [s for d in member.demands if len(d.slots) > 1 for s in d.slots]
        group += [other for other in dict.fromkeys(near) if other not in group]
    return group


def plan(slots: list[Slot], limits: SleeperLimits, now_s: float) -> Plan:
    return _Planner(slots, limits, now_s).run()


class _Planner:
    """Demands are met in order, and each is promised its share before the next is looked at.

    A later demand goes ahead only with what is left once the earlier ones are in. So a large model
    gets all of its devices at once, two of them cannot deadlock, and small ones cannot starve it.
    """

    def __init__(self, slots: list[Slot], limits: SleeperLimits, now_s: float) -> None:
        self._slots, self._limits, self._now_s = slots, limits, now_s
        self._draft = Draft(limits, now_s)
        self._plan = self._draft.plan
        self._promised = Counter[Slot]()
        self._entering = Counter[Slot]()  # The part of that which waits for nobody to leave.
        self._first: dict[Slot, Demand] = {}
        self._starts: list[Demand] = []

    def run(self) -> Plan:
        for engine in dict.fromkeys([e for slot in self._slots for e in slot.engines if e.goal]):
            if engine.goal and engine.state not in COMING:
                self._draft.put_away(engine, engine.goal.why)
        self._go_through_queue()
        for demand in self._starts:  # Last, because a start holds its devices longest.
            self._bring_in(demand)
        for engine in dict.fromkeys(engine for slot in self._slots for engine in slot.holders):
            if engine.state is EngineState.DRAINING and engine not in self._draft.leaving:
                self._unneeded(engine)
            if engine.tickets > engine.tickets_seen:
                self._draft.review_at(engine.last_ticket_s + TICKET_GRACE_S)
        self._draft.keep_budgets(self._slots)
        return self._plan

    def _go_through_queue(self) -> None:
        now_s = self._now_s
        places = {d: turns.precedence(d, now_s) for slot in self._slots for d in slot.demands}
        behind = ""
        for demand in sorted(places, key=places.__getitem__):
            own, (rank, _, since_s) = demand.engine, places[demand]
            if (
                behind
                and rank < 2
                and own
                and own.state is EngineState.ASLEEP
                and not demand.reservation
            ):
                self._plan.waiting[demand] = behind  # So that a long queue costs little.
                if rank == 1:
                    self._draft.review_at(since_s + demand.model.policy.max_wait_s)
                continue
            self._consider(demand)
            slot, *others = self._slots
            if not others and self._promised[slot] >= slot.capacity.usable_bytes:
                behind = self._behind(demand)

    def _consider(self, demand: Demand) -> None:
        firm, own, now_s = demand.purpose in FIRM, demand.engine, self._now_s
        overdue = firm and now_s >= demand.deadline_s
        if demand.downloading:
            return self._wait(demand, "its weights are being downloaded")
        if own and own.transfer:
            return self._wait(demand, "its weights are being moved to or from the disk")
        if demand.reservation and not demand.reservation.bound:
            return self._wait(demand, "its binding is being recorded")
        if squatter := _on_other_slots(demand):
            return self._wait(demand, f"{squatter.model.name} still holds its GPU")
        if firm:
            self._draft.review_at(demand.deadline_s)
        if own and own.state is EngineState.DRAINING and own not in self._draft.leaving:
            return self._draft.reopen(own, "its own requests now come first")
        rivals = self._rivals(demand)
        if not firm and (rivals is None or not all(turns.is_quiet(e, now_s) for e in rivals)):
            return self._plan.dropped.append(demand)
        if rivals is None:
            self._wait(demand, self._behind(demand))
            self._promise(demand, whole=overdue)
            return None
        self._promise(demand)
        if rivals and not (self._draft.leaving.issuperset(rivals) and self._has_room(demand)):
            return self._clear(demand, rivals, overdue=overdue)
        self._entering.update(dict.fromkeys(demand.slots, demand.share_bytes))
        if own is None and not overdue:
            return self._starts.append(demand)
        return self._bring_in(demand)

    def _rivals(self, demand: Demand) -> list[Engine] | None:
        """Who must leave for `demand` to fit beside those ahead. None if it cannot yet."""
        own = demand.engine
        if own and own.state is not EngineState.ASLEEP:  # It has to finish giving way first.
            return None
        rivals: dict[Engine, None] = {}
        for slot in demand.slots:
            lacking = demand.share_bytes + self._promised[slot] - slot.room
            movable = (engine for engine in slot.holders if engine not in self._draft.staying)
            found = turns.in_the_way(
                movable, lacking, self._now_s, self._draft.leaving | rivals.keys()
            )
            if found is None:
                return None
            rivals |= dict.fromkeys(found)
        return list(rivals)

    def _has_room(self, demand: Demand) -> bool:
        return all(slot.room >= demand.share_bytes + self._entering[slot] for slot in demand.slots)

    def _promise(self, demand: Demand, *, whole: bool = False) -> None:
        for slot in demand.slots:
            self._promised[slot] += slot.capacity.usable_bytes if whole else demand.share_bytes
            self._first.setdefault(slot, demand)

    def _behind(self, demand: Demand) -> str:
        ahead = next((self._first[slot] for slot in demand.slots if slot in self._first), None)
        if ahead:
            return f"{ahead.model.name} is ahead of it in the queue"
        engines = (engine for slot in demand.slots for engine in slot.holders)
        own = demand.engine
        return doing(own if own and own in self._draft.leaving else next(engines), self._now_s)

    def _clear(self, demand: Demand, rivals: list[Engine], *, overdue: bool) -> None:
        """They close together: until the last one's turn ends, the others may as well serve."""
        now_s = self._now_s
        if demand.purpose in FIRM and self._abort_copy(demand):
            return None
        last = max(rivals, key=lambda engine: turns.gives_way_at_s(engine, demand, now_s))
        at_s = turns.gives_way_at_s(last, demand, now_s)
        begun = any(engine.state is EngineState.DRAINING for engine in rivals)
        if at_s > now_s and not begun:
            self._draft.review_at(at_s)
            turn = f"{last.model.name} is busy, and its turn is not over"
            return self._wait(
                demand, turn if last.state is EngineState.AWAKE else doing(last, now_s)
            )
        operating = self._operating(demand)
        if operating and operating.state is EngineState.STARTING and not (overdue or begun):
            return self._wait(demand, doing(operating, now_s))
        for engine in rivals:
            if engine.state not in COMING:
                self._draft.put_away(engine, why_giving_way(engine, demand, now_s), demand)
        slowest = max(rivals, key=lambda engine: engine.load(now_s))
        return self._wait(demand, doing(slowest, now_s))

    def _bring_in(self, demand: Demand) -> None:
        if demand.purpose in FIRM and self._abort_copy(demand):
            return
        if demand.engine and not self._may_wake(demand, demand.engine):
            return
        over = eviction.from_devices(
            demand.slots, self._limits, self._now_s, waking=demand.engine, incoming=True
        )
        if not (over or demand.engine):
            over = eviction.from_family(demand.slots, demand.model.policy)
        if over:
            self._draft.evict(over)
            self._draft.take(demand.slots)  # So that no later demand goes first.
            self._wait(demand, f"{over.engine.model.name} is being evicted to make room")
        elif self._draft.take(demand.slots):
            self._plan.met.append(demand)
        else:
            operating = self._operating(demand)
            other = "another operation on its device goes first"
            self._wait(demand, doing(operating, self._now_s) if operating else other)

    def _may_wake(self, demand: Demand, engine: Engine) -> bool:
        """A neighbour's peak on its GPU may pass, and is waited for before anybody is evicted."""
        short, now_s = engine.shortfall, self._now_s
        if short is None or not short.is_current or now_s >= short.last_s + _WAKE_RETRY_S:
            return True
        self._wait(demand, f"its GPU lacks {format_bytes(short.lacking_bytes)} of free memory")
        self._draft.review_at(short.last_s + _WAKE_RETRY_S)
        patience_s = min(_WAKE_PATIENCE_S, demand.model.policy.max_wait_s)
        if demand.purpose not in FIRM:
            self._plan.dropped.append(demand)
        elif short.last_s >= short.first_s + patience_s:
            self._draft.evict(eviction.for_wake(engine, short.lacking_bytes, now_s))
        return False

    def _abort_copy(self, demand: Demand) -> bool:
        """Nobody waits for a copy that nobody has asked for."""
        engine = self._operating(demand)
        if not (engine and engine.state is EngineState.STARTING and engine.spare is Purpose.COPY):
            return False
        if self._now_s < (at_s := turns.copy_gives_way_at_s(engine, demand)):
            self._draft.review_at(at_s)
            return False
        why = f"{demand.model.name} needs the device, and this was only a spare copy"
        self._draft.stop_at_once(engine, why)
        self._wait(demand, f"a spare copy of {engine.model.name} is being stopped")
        return True

    def _unneeded(self, engine: Engine) -> None:
        """It closed its gate for a demand that has gone: cancelled, or served elsewhere."""
        model = engine.model
        if sum(other.active for other in model.engines) < model.policy.max_replicas:
            self._draft.reopen(engine, "nobody waits for its device any more")
        else:
            self._draft.put_away(engine, "its model is awake elsewhere")

    def _operating(self, demand: Demand) -> Engine | None:
        return next((s.device.operating for s in demand.slots if s.device.operating), None)

    def _wait(self, demand: Demand, why: str) -> None:
        self._plan.waiting[demand] = why


def _on_other_slots(demand: Demand) -> Engine | None:
    """Guests and a launcher's engines make no room for each other, so one may have to wait."""
    for own in demand.slots:
        if theirs := [(slot, engine) for slot in own.others_kind for engine in slot.holders]:
            ours = (engine.share_bytes for engine in own.holders if engine.pinned)
            parts = (slot.part(engine.share_bytes) for slot, engine in theirs)
            if own.part(demand.share_bytes + sum(ours)) + sum(parts) > 1:
                return theirs[0][1]
    return None
