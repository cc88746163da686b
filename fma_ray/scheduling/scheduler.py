"""The scheduler: it records each event, then plans again for the models and slots it touched."""

import math
from collections.abc import Iterator
from typing import assert_never

from fma_ray.protocol.bridge import ReservationRequested
from fma_ray.protocol.engine import EngineState, EngineStats, WakeDeferred
from fma_ray.scheduling import (
    actions,
    demands,
    events,
    images,
    outcomes,
    planning,
    reasons,
    reservations,
    revisions,
    turns,
    waiters,
)
from fma_ray.scheduling.books import Books
from fma_ray.scheduling.hosts import Topology
from fma_ray.scheduling.queries import SchedulerQueries
from fma_ray.scheduling.ranking import Ranking
from fma_ray.scheduling.settings import SleeperLimits
from fma_ray.scheduling.spares import Spares, preload_retry_at_s
from fma_ray.scheduling.state import Demand, Model, Purpose, Slot

_OFFER_INTERVAL_S = 2.0


class Scheduler:
    def __init__(self, limits: SleeperLimits, id_prefix: str = "e") -> None:
        self.books = Books(limits, id_prefix)
        self.launchers = Topology(self.books)
        self._spares = Spares(self.books)
        self._timers: Ranking[Slot | Model | Spares] = Ranking()
        self._reported_at_s = -math.inf
        self.queries = SchedulerQueries(self.books, self.launchers, self.preloading)

    def handle(self, event: events.Event, now_s: float) -> list[actions.Action]:
        books = self.books
        books.now_s, books.actions = now_s, []
        self._record(event)
        changed: dict[Model, None] = {}
        while books.touched_models or books.touched_slots:
            if books.touched_models:
                model = next(iter(books.touched_models))
                changed[model] = books.touched_models.pop(model)
                self._review(model)
            else:
                self._advance(planning.linked_to(next(iter(books.touched_slots))))
        for model in changed:
            books.publish(model)
            if model.removed and not (model.engines or model.fetching or model.reservations):
                del books.models[model.name]
        return books.actions

    @property
    def next_tick_s(self) -> float:
        """When to send a Tick. It may be due at once."""
        first = next(iter(self._timers), None)
        return math.inf if first is None else float(self._timers.key_of(first))

    def preloading(self, now_s: float) -> bool:
        """Whether a preload or a claim's engine is on its way. It looks at every slot."""
        at_boot = (Purpose.PRELOAD, Purpose.RESERVATION)
        offer_due = (self._timers.key_of(self._spares) or math.inf) <= now_s
        return offer_due or any(
            any(demand.purpose in at_boot for demand in slot.demands)
            or any(e.spare in at_boot or (e.pinned and not e.serving) for e in slot.engines)
            for slot in self.slots()
        )

    def nodes_in_use(self) -> set[str]:
        """Those with anything but sleepers on them."""
        return {slot.node.id for slot in self.slots() if slot.holders or slot.demands}

    def slots(self) -> Iterator[Slot]:
        return (slot for node in self.launchers.nodes.values() for slot in node.slots)

    def _record(self, event: events.Event) -> None:
        books = self.books
        match event:
            case (
                EngineStats()
                | events.EngineReady()
                | events.EngineSlept()
                | WakeDeferred()
                | events.ImageMoved()
                | events.ImageStoreFailed()
                | events.EngineExited()
            ):
                self._reported(event)
            case events.ModelRequested():
                waiters.requested(books, event)
            case events.Tick():
                self._tick()
            case events.RequestCancelled():
                waiters.cancelled(books, event.waiter)
            case events.AdminCommand():
                waiters.ordered(books, self._spares, event)
            case ReservationRequested():
                reservations.made(books, event)
            case events.ReservationsListed():
                reservations.listed(books, event.reservations)
            case events.StopRequested():
                if engine := books.engines.get(event.engine):
                    books.dismiss(engine, EngineState.STOPPING, event.why)
            case events.ExternalEngineDiscovered():
                self.launchers.adopt_guest(event.engine)
            case events.FetchFinished():
                outcomes.fetched(books, event)
            case events.ModelsConfigured():
                revisions.configured(books, self._spares, event)
                self._offer_in(0)
            case events.LauncherJoined():
                self.launchers.join(event)
                self._offer_in(0)
            case events.LauncherLost():
                for slot in books.placement.by_launcher.get(event.launcher, ()):
                    self._timers.discard(slot)
                for model in self.launchers.lose(event.launcher):
                    self._spares.preload(model)
                self._offer_in(0)
            case events.InitialSyncDone():
                books.surveyed = True
                wanted = [
                    m for m in books.models.values() if m.policy.min_replicas or m.reservations
                ]
                revisions.review_in_packing_order(books, wanted)
                self._offer_in(0)
            case _:
                assert_never(event)

    def _review(self, model: Model) -> None:
        at_s = demands.review(self.books, model)
        if (retry_at_s := preload_retry_at_s(model)) <= self.books.now_s:
            self._spares.preload(model)
            self._offer_in(0)
        else:
            at_s = min(at_s, retry_at_s)
        due_s = self._timers.key_of(model) if model.demand else None
        self._set_timer(model, at_s if due_s is None else min(at_s, due_s))

    def _reported(self, event: events.EngineEvent) -> None:
        # An engine's exit may overtake the outcome of its last operation.
        if not (engine := self.books.engines.get(event.engine)):
            return
        model, spare, node = engine.model, engine.spare, engine.node
        outcomes.reported(self.books, engine, event)
        self._reported_at_s = self.books.now_s
        self._offer_in(0 if spare else _OFFER_INTERVAL_S)
        if not isinstance(event, EngineStats):
            self._spares.appraise(model)
            # An eviction for host memory may have been waiting for this device, or this engine.
            self.books.touched_slots |= {s: None for s in node.slots if s.short_of_host_memory}

    def _advance(self, slots: list[Slot]) -> None:
        books, now_s = self.books, self.books.now_s
        plan = planning.plan(slots, books.limits, now_s)
        touched = [slot for slot in slots if slot in books.touched_slots]
        for slot in slots:
            books.touched_slots.pop(slot, None)
            slot.short_of_host_memory = plan.short_of_host_memory
            self._timers.discard(slot)
        for demand, why in plan.waiting.items():
            demand.why_waiting = why
        for demand in plan.dropped:
            books.dequeue(demand.model)
            if demand.purpose is Purpose.PRELOAD:
                self._spares.preload(demand.model)
                self._offer_in(_OFFER_INTERVAL_S)
        for move in plan.moves:
            books.move(*move)
        for demand in plan.met:
            self._meet(demand)
        for transfer in plan.transfers:  # Last: this plan may have taken its engine or its room.
            if images.is_possible(transfer, now_s):
                books.begin_transfer(transfer)
        self._set_timer(slots[0], plan.review_at_s)
        for slot in touched:
            if slot not in books.touched_slots:  # Or else it comes here again.
                books.placement.rank(slot, now_s)
                self._attract(slot)

    def _meet(self, demand: Demand) -> None:
        books, why = self.books, reasons.why_wanted(demand, self.books.now_s)
        books.dequeue(demand.owner)
        if engine := demand.engine:
            books.move(engine, EngineState.WAKING, why)
        else:
            engine = books.start(demand, why)
        engine.pinned = demand.purpose is Purpose.RESERVATION
        demand.model.trend = (0, books.now_s)

    def _attract(self, slot: Slot) -> None:
        """A slot that has fallen idle may have a copy of a model that waits elsewhere."""
        books = self.books
        if slot.demands or slot.device.operating:
            return
        if not any(engine.load(books.now_s) for engine in slot.holders):
            for engine in slot.engines:
                if engine.model.demand and not slot.demands:  # One may just have come.
                    demands.reconsider(books, engine.model)

    def _tick(self) -> None:
        if self.next_tick_s > self.books.now_s:
            return
        due = next(iter(self._timers))
        self._timers.discard(due)
        if isinstance(due, Slot):
            self.books.touched_slots[due] = None
        elif isinstance(due, Model):
            demands.reconsider(self.books, due)
            self.books.touched_models[due] = None
        elif due.offer():
            self._offer_in(0)
        elif self.books.now_s <= self._reported_at_s + turns.QUIET_S:
            self._offer_in(_OFFER_INTERVAL_S)  # A device may yet fall quiet.

    def _offer_in(self, delay_s: float) -> None:
        if self.books.surveyed and self._spares.pending:
            due_s = self._timers.key_of(self._spares)
            at_s = self.books.now_s + delay_s
            self._timers.set(self._spares, at_s if due_s is None else min(due_s, at_s))

    def _set_timer(self, subject: Slot | Model, at_s: float) -> None:
        if at_s == math.inf:
            self._timers.discard(subject)
        else:
            self._timers.set(subject, at_s)
