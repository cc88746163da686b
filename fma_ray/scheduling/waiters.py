"""Requests for a model, and orders given by hand. Each is answered now, or joins those who wait."""

import math
from dataclasses import replace

from fma_ray.errors import FmaError
from fma_ray.scheduling import actions, estimates, events
from fma_ray.scheduling.books import Books
from fma_ray.scheduling.lifecycle import Phase
from fma_ray.scheduling.spares import Spares
from fma_ray.scheduling.state import Model, Waiter


def requested(books: Books, event: events.Requested) -> None:
    model, now_s = books.models.get(event.model), books.now_s
    if model is None or model.removed:
        return books.actions.append(actions.Refuse(event.waiter, gone(event.model)))
    model.history.requests.add(1, now_s)
    if serving := [engine for engine in model.engines if engine.serving]:
        engine = min(serving, key=lambda engine: engine.load(now_s))
        books.touch(engine)
        return books.grant(event.waiter, engine, "awake", ticket=not event.by_hand)
    if len(model.waiters) >= model.policy.max_queue:
        return books.actions.append(actions.Refuse(event.waiter, _full(model, now_s)))
    if event.by_hand and model.failure:
        model.failure = replace(model.failure, retry_at_s=0.0)
    if not model.waiters:  # Later ones change nothing: they share the first one's turn.
        books.touched_models[model] = None
    model.waiters[event.waiter] = Waiter(now_s, ticket=not event.by_hand)
    books.waiting_for[event.waiter] = model
    return None


def cancelled(books: Books, waiter: str) -> None:
    """A start that is under way outlives its callers."""
    if model := books.waiting_for.pop(waiter, None):
        del model.waiters[waiter]
        books.touched_models[model] = None
        if model.demand:
            books.touch(model.demand)


def ordered(books: Books, spares: Spares, event: events.Ordered) -> None:
    model = books.models.get(event.model)
    if model is None or model.removed:
        return books.actions.append(actions.Refuse(event.waiter, gone(event.model)))
    if event.goal is Phase.ASLEEP and (why := _why_pinned(model)):
        return books.actions.append(actions.Refuse(event.waiter, FmaError("pinned", why)))
    if event.goal is Phase.STOPPING:
        call_off_starts(books, spares, model)
        if all(engine.phase is Phase.STARTING for engine in model.engines):
            books.refuse_all(model, FmaError("unavailable", f"{model.name} was stopped."))
    engines = [e for e in model.engines if not (e.phase is event.goal is Phase.ASLEEP)]
    for engine in engines:
        engine.orders[event.waiter] = event.goal
        books.dismiss(engine, event.goal, "it was asked for by hand")
    if not engines:
        books.actions.append(actions.Confirm(event.waiter))
    return None


def call_off_starts(books: Books, spares: Spares, model: Model) -> None:
    model.failure, model.crashes.count = None, 0
    spares.call_off(model)
    for demand in model.demands:
        if demand.claim and not demand.claim.bound:  # It may be given another engine.
            books.unplace(demand.claim)
        else:
            books.dequeue(demand.owner)
    books.abandon_downloads(model)
    books.touched_models[model] = None


def gone(model: str) -> FmaError:
    return FmaError("model_not_found", f"The model {model} has been removed.")


def _why_pinned(model: Model) -> str | None:
    if model.policy.min_replicas:
        return f"replicas.min keeps {model.name} awake. Set it to 0 first."
    claim = next(iter(model.claims.values()), None)
    return f"{model.name} is kept awake by {claim.label}. Delete that first." if claim else None


def _full(model: Model, now_s: float) -> FmaError:
    if demand := model.demand:
        wait_s = estimates.wait_s(demand, now_s) + demand.arrival_s
    else:
        cost_s = model.history.cost_s
        coming_s = (cost_s.get(engine.phase, 0.0) for engine in model.engines)
        wait_s = max(coming_s, default=cost_s[Phase.STARTING])
    message = f"{len(model.waiters)} requests already wait for {model.name} (max_queue)."
    return FmaError("queue_full", message, retry_after_s=max(1, math.ceil(wait_s)))
