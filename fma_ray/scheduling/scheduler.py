"""The scheduler: it records each event, then plans again for the models and slots it touched."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import assert_never

from fma_ray.errors import FmaError
from fma_ray.scheduling import (
    actions,
    claims,
    demands,
    estimates,
    events,
    outcomes,
    planning,
    turns,
)
from fma_ray.scheduling.books import Books
from fma_ray.scheduling.hosts import Hosts
from fma_ray.scheduling.lifecycle import Phase
from fma_ray.scheduling.policy import Limits, Policy
from fma_ray.scheduling.ranking import Ranking
from fma_ray.scheduling.spares import Spares
from fma_ray.scheduling.state import Demand, Model, Purpose, Slot, Waiter

_OFFER_INTERVAL_S = 2.0


class Scheduler:
    def __init__(self, limits: Limits, id_prefix: str = "e") -> None:
        self.books = Books(limits, id_prefix)
        self.hosts = Hosts(self.books)
        self._spares = Spares(self.books)
        self._timers: Ranking[Slot | Model | Spares] = Ranking()
        self._reported_at_s = -math.inf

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
            if model.removed and not (model.engines or model.fetching or model.claims):
                del books.models[model.name]
        return books.actions

    @property
    def next_tick_s(self) -> float:
        """When to send a Tick. It may be due at once."""
        first = next(iter(self._timers), None)
        return math.inf if first is None else float(self._timers.key_of(first))

    def preloading(self, now_s: float) -> bool:
        """Whether a preload or a claim's engine is on its way. It looks at every slot."""
        at_boot = (Purpose.PRELOAD, Purpose.CLAIM)
        offer_due = (self._timers.key_of(self._spares) or math.inf) <= now_s
        return offer_due or any(
            any(demand.purpose in at_boot for demand in slot.demands)
            or any(e.spare in at_boot or (e.pinned and not e.serving) for e in slot.engines)
            for slot in self.slots()
        )

    def slots(self) -> Iterator[Slot]:
        return (slot for node in self.hosts.nodes.values() for slot in node.slots)

    def _record(self, event: events.Event) -> None:
        books = self.books
        match event:
            case events.Reading() | events.Awoke() | events.Slept() | events.Ended():
                self._reported(event)
            case events.Deferred():
                self._reported(event)
            case events.Requested():
                self._requested(event)
            case events.Tick():
                self._tick()
            case events.Cancelled():
                if model := books.waiting_for.pop(event.waiter, None):
                    del model.waiters[event.waiter]  # A start under way outlives its callers.
                    books.touched_models[model] = None
                    if model.demand:
                        books.touch(model.demand)
            case events.Ordered():
                self._ordered(event)
            case events.Claimed():
                claims.made(books, event)
            case events.ClaimsListed():
                self._claims_listed(event.claims)
            case events.Dismissed():
                if engine := books.engines.get(event.engine):
                    books.dismiss(engine, Phase.STOPPING, event.why)
            case events.GuestFound():
                self.hosts.adopt_guest(event.engine)
            case events.Fetched():
                outcomes.fetched(books, event)
            case events.Configured():
                self._configured(event.policies)
            case events.HostJoined():
                self.hosts.join(event)
                self._offer_in(0)
            case events.HostLost():
                for slot in books.placement.by_host.get(event.host, ()):
                    self._timers.discard(slot)
                for model in self.hosts.lose(event.host):
                    self._spares.preload(model)
                self._offer_in(0)
            case events.Surveyed():
                books.surveyed = True
                # The largest claims first, as any packing goes best that way.
                wanted = [m for m in books.models.values() if m.policy.min_replicas or m.claims]
                books.touched_models |= dict.fromkeys(sorted(wanted, key=self._largest_first))
                self._offer_in(0)
            case _:
                assert_never(event)

    # Waiters

    def _requested(self, event: events.Requested) -> None:
        books, now_s = self.books, self.books.now_s
        model = books.models.get(event.model)
        if model is None or model.removed:
            return books.actions.append(actions.Refuse(event.waiter, _gone(event.model)))
        model.history.requests.add(1, now_s)
        if serving := [engine for engine in model.engines if engine.serving]:
            engine = min(serving, key=lambda engine: engine.load(now_s))
            books.touch(engine)
            return books.grant(event.waiter, engine, "awake", ticket=not event.by_hand)
        if len(model.waiters) >= model.policy.max_queue:
            return books.actions.append(actions.Refuse(event.waiter, self._full(model)))
        if event.by_hand and model.failure:
            model.failure = replace(model.failure, retry_at_s=0.0)
        if not model.waiters:  # Later ones change nothing: they share the first one's turn.
            books.touched_models[model] = None
        model.waiters[event.waiter] = Waiter(now_s, ticket=not event.by_hand)
        books.waiting_for[event.waiter] = model
        return None

    def _full(self, model: Model) -> FmaError:
        if demand := model.demand:
            wait_s = estimates.wait_s(demand, self.books.now_s) + demand.arrival_s
        else:
            cost_s = model.history.cost_s
            coming_s = (cost_s.get(engine.phase, 0.0) for engine in model.engines)
            wait_s = max(coming_s, default=cost_s[Phase.STARTING])
        message = f"{len(model.waiters)} requests already wait for {model.name} (max_queue)."
        return FmaError("queue_full", message, retry_after_s=max(1, math.ceil(wait_s)))

    def _ordered(self, event: events.Ordered) -> None:
        books, model = self.books, self.books.models.get(event.model)
        if model is None or model.removed:
            return books.actions.append(actions.Refuse(event.waiter, _gone(event.model)))
        if event.goal is Phase.ASLEEP and model.policy.min_replicas:
            error = FmaError("pinned", f"replicas.min keeps {model.name} awake. Set it to 0 first.")
            return books.actions.append(actions.Refuse(event.waiter, error))
        if event.goal is Phase.ASLEEP and (claim := next(iter(model.claims.values()), None)):
            error = FmaError("pinned", f"{claim.label} keeps {model.name} awake. Delete it first.")
            return books.actions.append(actions.Refuse(event.waiter, error))
        if event.goal is Phase.STOPPING:
            self._call_off_starts(model)
            if all(engine.phase is Phase.STARTING for engine in model.engines):
                books.refuse_all(model, FmaError("unavailable", f"{model.name} was stopped."))
        engines = [e for e in model.engines if not (e.phase is event.goal is Phase.ASLEEP)]
        for engine in engines:
            engine.orders[event.waiter] = event.goal
            books.dismiss(engine, event.goal, "it was asked for by hand")
        if not engines:
            books.actions.append(actions.Confirm(event.waiter))
        return None

    def _call_off_starts(self, model: Model) -> None:
        model.failure = None
        self._spares.call_off(model)
        for demand in model.demands:
            self.books.dequeue(demand.owner)
        self.books.abandon_downloads(model)
        self.books.touched_models[model] = None

    # Models

    def _configured(self, policies: Mapping[str, Policy]) -> None:
        books = self.books
        for model in books.models.values():
            if not (model.removed or model.name in policies):
                self._retire(model, "its model was removed")
                model.removed, model.policy = True, replace(model.policy, min_replicas=0)
                books.refuse_all(model, _gone(model.name))
        changed = []
        books.placement.keep_hosts_whole = any(p.share.devices > 1 for p in policies.values())
        for name, policy in policies.items():
            model = books.model(name)
            if policy == model.policy and not model.removed:
                continue
            if policy.revision != model.policy.revision:
                self._retire(model, "its model was changed")
            model.policy, model.removed = policy, False
            self._spares.call_off(model)
            self._spares.preload(model)
            changed.append(model)
            books.touched_slots |= dict.fromkeys(model.demand.slots if model.demand else ())
        # Claims that go are released before new ones look for room.
        changed.sort(key=lambda m: (not any(e.pinned for e in m.engines), self._largest_first(m)))
        for model in changed:
            books.touched_models.pop(model, None)
            books.touched_models[model] = None
        self._offer_in(0)

    def _retire(self, model: Model, why: str) -> None:
        self._call_off_starts(model)
        model.fetched.clear()
        model.weight_bytes = 0
        for engine in model.engines:
            if engine.claim and not (engine.claim.bound or engine.claim.released):
                self.books.unplace(engine.claim)
            self.books.retire(engine, why)

    def _claims_listed(self, listed: frozenset[str]) -> None:
        books = self.books
        for claim in [claim for key, claim in books.claims.items() if key not in listed]:
            if not claim.released:
                claims.released(books, claim)
        if not books.claims_known:
            books.claims_known = True
            books.touched_models |= {engine.model: None for engine in books.engines.values()}

    def _largest_first(self, model: Model) -> int:
        share, shapes = model.policy.share, self.books.placement.shapes
        return -share.devices * max((shape.card.need(share) for shape in shapes), default=0)

    def _review(self, model: Model) -> None:
        at_s = demands.review(self.books, model)
        due_s = self._timers.key_of(model) if model.demand else None
        self._set_timer(model, at_s if due_s is None else min(at_s, due_s))

    # Slots

    def _reported(self, event: events.Report) -> None:
        # An engine's exit may overtake the outcome of its last operation.
        if not (engine := self.books.engines.get(event.engine)):
            return
        model, spare, node = engine.model, engine.spare, engine.node
        if isinstance(event, events.Awoke) and engine.phase is Phase.WAKING:
            since = (engine.since_s - waiter.since_s for waiter in model.waiters.values())
            # The sleep of an idle neighbour is as good as a switch gets.
            over = (seconds - model.history.cost_s[Phase.SLEEPING] for seconds in since)
            model.history.delay_s.add(
                sum(seconds for seconds in over if seconds > 0), self.books.now_s
            )
        outcomes.reported(self.books, engine, event)
        self._reported_at_s = self.books.now_s
        self._offer_in(0 if spare else _OFFER_INTERVAL_S)
        if not isinstance(event, events.Reading):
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
        for engine, to, why, evicted in plan.moves:
            books.move(engine, to, why, evicted=evicted)
        for demand in plan.met:
            self._meet(demand)
        self._set_timer(slots[0], plan.review_at_s)
        for slot in touched:
            if slot not in books.touched_slots:  # Or else it comes here again.
                books.placement.rank(slot, now_s)
                self._attract(slot)

    def _meet(self, demand: Demand) -> None:
        books, why = self.books, demands.why_wanted(demand, self.books.now_s)
        books.dequeue(demand.owner)
        if engine := demand.engine:
            books.move(engine, Phase.WAKING, why)
        else:
            engine = books.start(demand, why)
        engine.pinned = demand.purpose is Purpose.CLAIM
        demand.model.trend = (0, books.now_s)

    def _attract(self, slot: Slot) -> None:
        """A slot that has fallen idle may have a copy of a model that waits elsewhere."""
        books = self.books
        if slot.demands or slot.device.operating:
            return
        if not any(engine.load(books.now_s) for engine in slot.holders):
            for engine in slot.engines:
                if engine.model.demand and not slot.demands:
                    demands.reconsider(books, engine.model)

    # Time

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
        else:
            if due.offer():
                self._offer_in(0)
            elif self.books.now_s <= self._reported_at_s + turns.QUIET_S:  # May yet fall quiet.
                self._offer_in(_OFFER_INTERVAL_S)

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


def _gone(model: str) -> FmaError:
    return FmaError("model_not_found", f"The model {model} has been removed.")
