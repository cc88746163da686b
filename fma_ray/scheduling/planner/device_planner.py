"""The second stage of planning: decides what is preempted, evicted, woken and started.

It goes through the queues of some portions and returns a `DevicePlan`, without changing the state.
An engine is preempted in `_DevicePlanner._preempt`, by the rules in `policy/preemption.py` and
`policy/pausing.py`.
"""

from collections import defaultdict
from collections.abc import Collection

from fma_ray.protocol.engine import EngineState
from fma_ray.scheduling.planner import explain, readiness
from fma_ray.scheduling.planner.plan_builder import DevicePlan, PlanBuilder
from fma_ray.scheduling.policy import eviction, pausing, preemption, resizing
from fma_ray.scheduling.settings import SleeperLimits
from fma_ray.scheduling.state import (
    NO_OBSTACLE,
    PREEMPTING,
    TICKET_GRACE_S,
    DevicePortion,
    EngineRecord,
    Obstacle,
    PendingActivation,
    Trigger,
)
from fma_ray.scheduling.state.lifecycle import ACTIVATING
from fma_ray.units import format_bytes

# A wake that found too little GPU memory free is tried again this often, and for this long.
_WAKE_RETRY_S = 1.0
_WAKE_PATIENCE_S = 10.0
# A sleeper's paused requests would end with it. So it then leaves its room to others, tries again
# at longer intervals, and is given up only once the requests have been paused for this long.
_RESUME_RETRY_S = 30.0
_RESUME_PATIENCE_S = 600.0


def linked_portions(first: DevicePortion) -> list[DevicePortion]:
    """Return the portions that are planned together: they share a device, engine or activation."""
    linked = [first]
    for portion in linked:  # The list grows while this loop runs.
        near = list(portion.device.portions)
        near += [p for e in portion.engines if len(e.portions) > 1 for p in e.portions]
        near += [p for a in portion.activations if len(a.portions) > 1 for p in a.portions]
        linked += [other for other in dict.fromkeys(near) if other not in linked]
    return linked


def plan(portions: list[DevicePortion], limits: SleeperLimits, now_s: float) -> DevicePlan:
    """Return the next steps for portions that `linked_portions` has returned."""
    return _DevicePlanner(portions, limits, now_s).run()


class _DevicePlanner:
    """Goes through the queue in order, and promises each activation its share before the next.

    A later activation goes ahead only with the room that the earlier ones leave. So a large model
    gets all of its devices at once, cannot deadlock with another, and is not starved by small ones.
    """

    def __init__(self, portions: list[DevicePortion], limits: SleeperLimits, now_s: float) -> None:
        self._portions = portions
        self._limits = limits
        self._now_s = now_s
        self._builder = PlanBuilder(limits, now_s)
        self._plan = self._builder.plan
        self._promised_bytes: dict[DevicePortion, int] = defaultdict(int)
        # The memory promised to activations that wait for no victim.
        self._entering_bytes: dict[DevicePortion, int] = defaultdict(int)
        self._promised_engines: set[EngineRecord] = set()  # To swaps, together with their shares.
        self._first_in_queue: dict[DevicePortion, PendingActivation] = {}
        self._first_for_engine: dict[EngineRecord, PendingActivation] = {}
        self._deferred_starts: list[PendingActivation] = []

    def run(self) -> DevicePlan:
        for engine in dict.fromkeys([e for p in self._portions for e in p.engines if e.target]):
            if engine.target and engine.state not in ACTIVATING:
                self._builder.deactivate(engine, engine.target.reason)
        if any(portion.activations for portion in self._portions):
            self._go_through_queue()
        for start in self._deferred_starts:  # They go last, as a start holds its devices longest.
            self._activate(start)
        for engine in dict.fromkeys(e for p in self._portions for e in p.resident_engines):
            if engine.state is EngineState.DRAINING and engine not in self._builder.decided:
                self._end_needless_drain(engine)
            if engine.tickets > engine.tickets_arrived and engine.load_matters:
                self._builder.review_at(engine.last_ticket_s + TICKET_GRACE_S)
        self._builder.enforce_budgets(self._portions)
        return self._plan

    def _go_through_queue(self) -> None:
        positions = {
            activation: preemption.queue_position(activation, self._now_s)
            for portion in self._portions
            for activation in portion.activations
        }
        portion = self._portions[0]
        # With one portion, once earlier activations have been promised all of its memory, an
        # ordinary wake can only wait. It then takes a shortcut, so that a long queue costs little.
        why_full: Obstacle | None = None
        for activation in sorted(positions, key=positions.__getitem__):
            if why_full and _is_ordinary_wake(activation):
                self._wait(activation, why_full)
                self._builder.review_at(activation.deadline_s)
                continue
            self._consider(activation)
            is_full = self._promised_bytes[portion] >= portion.capacity.usable_bytes
            if is_full and len(self._portions) == 1:
                why_full = self._why_behind(activation)

    def _consider(self, activation: PendingActivation) -> None:
        """Decide whether one activation goes ahead, preempts, waits or is dropped."""
        if obstacle := readiness.why_not_ready(activation, self._limits):
            return self._wait(activation, obstacle)
        own, now_s = activation.engine, self._now_s
        preempting = activation.trigger in PREEMPTING
        overdue = preempting and now_s >= activation.deadline_s
        if preempting:
            self._builder.review_at(activation.deadline_s)
        first = self._first_for_engine.setdefault(own, activation) if own else activation
        if first.model is not activation.model:  # The models of a group take an engine in turn.
            return self._wait(activation, self._behind(first, activation))
        if first is not activation:  # One wake serves its paused requests and its model's queue.
            return self._wait(activation, self._plan.waiting.get(first, NO_OBSTACLE))
        yields_room = own is not None and own.paused and _has_shortage_lasted(own)
        if own and yields_room and self._waits_for_gpu_memory(activation, own):
            return None
        is_draining = own is not None and own.state is EngineState.DRAINING
        if own and is_draining and not (activation.is_swap or own in self._builder.decided):
            return self._builder.reopen(own, "its own requests now come first")
        victims = self._select_victims(activation)
        if not (preempting or preemption.may_displace(activation, victims, now_s)):
            return self._plan.dropped.append(activation)
        if victims is None:
            self._wait(activation, self._why_behind(activation))
            # Nobody may pass an overdue activation, even into room that it does not need.
            return self._promise(activation, whole_portions=overdue)
        self._promise(activation)
        if own and (neighbour := resizing.displaced_by_excess(activation, victims, now_s)):
            self._plan.replacements[own] = explain.why_replaced(own, neighbour.model)
            return self._wait(activation, Obstacle("its share has changed"))
        if victims and preempting and (oversized := resizing.residents_in_the_way(activation)):
            return self._replace(oversized, activation)
        if victims and not self._fits_while_they_leave(activation, victims):
            return self._preempt(victims, activation, overdue=overdue)
        for portion in activation.portions:
            self._entering_bytes[portion] += activation.share_bytes
        if own is None and not overdue:
            return self._deferred_starts.append(activation)
        return self._activate(activation)

    def _select_victims(self, activation: PendingActivation) -> list[EngineRecord] | None:
        """Return the engines that must leave for the activation to fit, or None if it cannot yet.

        The room that is promised to the activations ahead of it counts as taken.
        """
        own = activation.engine
        if own and own.state is not EngineState.ASLEEP and not activation.is_swap:
            return None  # Its own engine is being preempted, and has to fall asleep first.
        victims: dict[EngineRecord, None] = {}
        staying = self._builder.reopening | self._promised_engines
        for portion in activation.portions:
            wanted_bytes = activation.share_bytes + self._promised_bytes[portion]
            selected = preemption.select_victims_for(
                activation,
                [e for e in portion.resident_engines if e not in staying],
                wanted_bytes - portion.free_bytes,
                self._now_s,
                leaving=self._builder.decided | victims.keys(),
            )
            if selected is None:
                return None
            victims |= dict.fromkeys(selected)
        return list(victims)

    def _fits_while_they_leave(
        self, activation: PendingActivation, victims: list[EngineRecord]
    ) -> bool:
        """Return whether the victims are already leaving, and the activation fits even now."""
        if activation.engine in victims:
            return False
        return self._builder.decided.issuperset(victims) and all(
            portion.free_bytes >= activation.share_bytes + self._entering_bytes[portion]
            for portion in activation.portions
        )

    def _preempt(
        self, victims: list[EngineRecord], preemptor: PendingActivation, *, overdue: bool
    ) -> None:
        """Drain or pause the victims and put them to sleep, if their time slices are over.

        The victims are preempted together, so all of them serve until the last slice ends.
        """
        now_s = self._now_s
        if self._stop_standby_for(preemptor, victims):
            return None
        ends_s = {victim: preemption.preempt_at_s(victim, preemptor, now_s) for victim in victims}
        last = max(victims, key=ends_s.__getitem__)
        has_begun = any(victim.state is EngineState.DRAINING for victim in victims)
        if ends_s[last] > now_s and not has_begun:
            self._builder.review_at(ends_s[last])
            if last.state is not EngineState.AWAKE:
                return self._wait(preemptor, explain.blocked_by(last, now_s))
            return self._wait(preemptor, explain.in_time_slice(last))
        # While a start holds up the preemptor, the victims may as well go on serving.
        operating = readiness.blocking_engine(preemptor)
        if operating and operating.state is EngineState.STARTING and not (overdue or has_begun):
            return self._wait(preemptor, explain.blocked_by(operating, now_s))
        self._pause_if_due(victims, preemptor)
        for victim in victims:
            if victim.state not in ACTIVATING:
                reason = explain.why_preempted(victim, preemptor, now_s)
                if victims == [preemptor.engine]:
                    self._builder.prepare_swap(preemptor, reason)
                else:
                    self._builder.deactivate(victim, reason, successor=preemptor)
        busiest = max(victims, key=lambda victim: victim.load(now_s))
        return self._wait(preemptor, explain.blocked_by(busiest, now_s))

    def _replace(self, oversized: list[EngineRecord], preemptor: PendingActivation) -> None:
        """Have engines stopped for their excess, once their time slices are over.

        The next plan then finds them leaving, and drains or pauses them as it does any victim.
        """
        ends_s = {e: preemption.preempt_at_s(e, preemptor, self._now_s) for e in oversized}
        last = max(oversized, key=ends_s.__getitem__)
        self._wait(preemptor, explain.in_time_slice(last))
        if ends_s[last] > self._now_s:
            self._builder.review_at(ends_s[last])
            return
        for engine in oversized:
            self._plan.replacements[engine] = explain.why_replaced(engine, preemptor.model)

    def _pause_if_due(self, victims: list[EngineRecord], preemptor: PendingActivation) -> None:
        now_s = self._now_s
        busy = [victim for victim in victims if pausing.is_busy(victim, now_s)]
        pause_at_s = pausing.pause_all_at_s(busy, preemptor, now_s)
        if now_s < pause_at_s:
            self._builder.review_at(pause_at_s)
            return
        for victim in busy:
            self._builder.pause(victim, explain.why_preempted(victim, preemptor, now_s), preemptor)

    def _activate(self, activation: PendingActivation) -> None:
        """Wake or start an engine that has room, once the budgets and its devices allow it."""
        engine = activation.engine
        if self._stop_standby_for(activation):
            return
        if engine and self._waits_for_gpu_memory(activation, engine):
            return
        needed = eviction.for_devices(
            activation.portions, self._limits, self._now_s, waking=engine, incoming=True
        )
        if not (needed or engine):
            needed = eviction.for_launcher_config(activation.portions, activation.model.policy)
        operating = readiness.blocking_engine(activation)
        if operating and operating.profiled:  # A start waits for another, but wakes need not.
            self._wait(activation, explain.blocked_by(operating, self._now_s))
        elif needed:
            self._builder.evict(needed)
            self._builder.take_devices(activation.portions)  # No later activation may go first.
            evicted = needed.engine.model
            self._wait(activation, explain.obstacle(evicted, "is being evicted to make room"))
        elif self._builder.take_devices(activation.portions):
            self._plan.ready.append(activation)
        elif operating:
            self._wait(activation, explain.blocked_by(operating, self._now_s))
        else:
            self._wait(activation, Obstacle("another operation on its device goes first"))

    def _waits_for_gpu_memory(self, activation: PendingActivation, engine: EngineRecord) -> bool:
        """Return whether a wake is held back, because it has just found too little GPU memory.

        The shortage may be brief, so the wake is retried for a while before any engine is evicted.
        """
        shortfall = engine.shortfall
        if shortfall is None or not shortfall.is_current:
            return False
        has_lasted = _has_shortage_lasted(engine)
        retry_s = _RESUME_RETRY_S if has_lasted and engine.paused else _WAKE_RETRY_S
        if self._now_s >= shortfall.last_s + retry_s:
            return False
        lacking = format_bytes(shortfall.lacking_bytes)
        self._wait(activation, Obstacle(f"its GPU lacks {lacking} of free memory"))
        self._builder.review_at(shortfall.last_s + retry_s)
        if activation.trigger not in PREEMPTING:
            self._plan.dropped.append(activation)
        elif has_lasted:
            needed = eviction.for_wake(engine, shortfall.lacking_bytes, self._now_s)
            paused_s = shortfall.last_s - engine.paused_since_s
            if not needed.engine.paused or paused_s >= _RESUME_PATIENCE_S:
                self._builder.evict(needed)
        return True

    def _stop_standby_for(
        self, activation: PendingActivation, victims: Collection[EngineRecord] = ()
    ) -> bool:
        """Stop a starting standby that delays a request or a pin. Return whether it is stopped."""
        engine = readiness.blocking_engine(activation, victims)
        if activation.trigger not in PREEMPTING or engine is None or engine is activation.engine:
            return False
        # A start that is to part two busy models must outlast their swaps, or it would never end.
        yields = engine.prewarm is Trigger.STANDBY or (
            engine.prewarm is Trigger.OWN_ENGINE and not activation.is_swap
        )
        if engine.state is not EngineState.STARTING or not yields:
            return False
        stop_at_s = preemption.stop_standby_at_s(engine, activation)
        if self._now_s < stop_at_s:
            self._builder.review_at(stop_at_s)
            return False
        reason = f"{activation.model.name} needs the device, and this was only a standby replica"
        self._builder.abort_start(engine, reason)
        stopping = f"a standby replica of {engine.model.name} is being stopped"
        self._wait(activation, Obstacle(stopping, engine.model))
        return True

    def _end_needless_drain(self, engine: EngineRecord) -> None:
        """Reopen a victim whose preemptor has been cancelled, or has found room elsewhere.

        If its model already has replicas.max active engines, the victim goes to sleep instead.
        """
        model = engine.model
        if sum(replica.active for replica in model.engines) < model.policy.max_replicas:
            self._builder.reopen(engine, "nobody waits for its device any more")
        else:
            self._builder.deactivate(engine, "its model is awake elsewhere")

    def _promise(self, activation: PendingActivation, *, whole_portions: bool = False) -> None:
        share_bytes = activation.share_bytes
        if activation.engine and activation.has_its_room:
            self._promised_engines.add(activation.engine)
            share_bytes = 0
        for portion in activation.portions:
            promised = portion.capacity.usable_bytes if whole_portions else share_bytes
            self._promised_bytes[portion] += promised
            self._first_in_queue.setdefault(portion, activation)

    def _why_behind(self, activation: PendingActivation) -> Obstacle:
        for portion in activation.portions:
            if first := self._first_in_queue.get(portion):
                return self._behind(first, activation)
        if activation.engine and activation.engine in self._builder.decided:
            return explain.blocked_by(activation.engine, self._now_s)
        resident = next(e for portion in activation.portions for e in portion.resident_engines)
        return explain.blocked_by(resident, self._now_s)

    def _behind(self, first: PendingActivation, activation: PendingActivation) -> Obstacle:
        """Say that `first` is ahead. The model in the way is the one that holds `first` up."""
        holder = self._plan.waiting.get(first, NO_OBSTACLE).model
        if holder is None and (operating := readiness.blocking_engine(first)):
            holder = operating.model
        if holder is None or holder is activation.model:
            holder = first.model
        return Obstacle(f"{first.model.name} is ahead of it in the queue", holder)

    def _wait(self, activation: PendingActivation, obstacle: Obstacle) -> None:
        self._plan.waiting[activation] = obstacle


def _is_ordinary_wake(activation: PendingActivation) -> bool:
    """Return whether the activation wakes a sleeper, for requests or for replicas.min."""
    engine = activation.engine
    if engine is None or engine.state is not EngineState.ASLEEP:
        return False
    return activation.trigger in PREEMPTING and not activation.reservation


def _has_shortage_lasted(engine: EngineRecord) -> bool:
    """Return whether the engine's wakes have found too little GPU memory for a while."""
    patience_s = min(_WAKE_PATIENCE_S, engine.model.policy.max_wait_s)
    shortfall = engine.shortfall
    return shortfall is not None and shortfall.last_s >= shortfall.first_s + patience_s
