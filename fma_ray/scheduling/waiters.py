"""Requests for a model, and orders given by hand. Each is answered now, or joins those who wait."""

import math
from dataclasses import replace

from fma_ray.errors import FmaError
from fma_ray.protocol.engine import EngineState, StartKind
from fma_ray.protocol.routing import least_loaded
from fma_ray.scheduling import actions, estimates, events, shortage
from fma_ray.scheduling.books import Books
from fma_ray.scheduling.spares import Spares
from fma_ray.scheduling.state import Model, Waiter


def requested(books: Books, event: events.ModelRequested) -> None:
    model, now_s = books.models.get(event.model), books.now_s
    if model is None or model.removed:
        return books.actions.append(actions.Reject(event.waiter, gone(event.model)))
    model.history.requests.add(1, now_s)
    if (
        event.manual
        and model.failure
        and not any(e.serving for e in model.engines)
        and len(model.waiters) < model.policy.max_queue
    ):
        model.failure = replace(model.failure, retry_at_s=0.0)
    return _admit_or_queue(
        books, model, event.waiter, Waiter(now_s, not event.manual, now_s + event.device_wait_s)
    )


def _admit_or_queue(books: Books, model: Model, key: str, waiter: Waiter) -> None:
    now_s = books.now_s
    if serving := [engine for engine in model.engines if engine.serving]:
        engine = least_loaded(serving, lambda engine: engine.load(now_s))
        books.touch(engine)
        return books.grant(key, engine, StartKind.AWAKE, ticket=waiter.ticket)
    if len(model.waiters) >= model.policy.max_queue:
        return books.actions.append(actions.Reject(key, _full(model, now_s)))
    if not model.waiters:  # Later ones change nothing: they share the first one's turn.
        books.touched_models[model] = None
    model.waiters[key] = waiter
    books.waiting_for[key] = model
    return None


def requeue(books: Books, model: Model) -> None:
    held, model.device_waiters = model.device_waiters, {}
    for key, waiter in held.items():
        del books.waiting_for[key]
        _admit_or_queue(books, model, key, waiter._replace(since_s=books.now_s))


def hold_or_refuse(books: Books, model: Model, error: FmaError) -> None:
    if model.waiters:
        books.touched_models[model] = None
    everyone = model.device_waiters | model.waiters
    model.waiters, model.device_waiters = {}, {}
    may_help = error.code == "no_device" and shortage.part_on_a_new_gpu(books, model)
    for key, waiter in everyone.items():
        if (
            may_help
            and books.now_s < waiter.device_deadline_s
            and len(model.device_waiters) < model.policy.max_queue
        ):
            model.device_waiters[key] = waiter
        else:
            del books.waiting_for[key]
            books.actions.append(actions.Reject(key, error))


def cancelled(books: Books, waiter: str) -> None:
    """A start that is under way outlives its callers."""
    if model := books.waiting_for.pop(waiter, None):
        model.waiters.pop(waiter, None)
        model.device_waiters.pop(waiter, None)
        books.touched_models[model] = None
        if model.demand:
            books.touch(model.demand)


def ordered(books: Books, spares: Spares, event: events.AdminCommand) -> None:
    model = books.models.get(event.model)
    if model is None or model.removed:
        return books.actions.append(actions.Reject(event.waiter, gone(event.model)))
    if event.goal is EngineState.ASLEEP and (why := _why_pinned(model)):
        return books.actions.append(actions.Reject(event.waiter, FmaError("pinned", why)))
    if event.goal is EngineState.STOPPING:
        call_off_starts(books, spares, model)
        if all(engine.state is EngineState.STARTING for engine in model.engines):
            books.refuse_all(model, FmaError("unavailable", f"{model.name} was stopped."))
    engines = [e for e in model.engines if not (e.state is event.goal is EngineState.ASLEEP)]
    for engine in engines:
        engine.orders[event.waiter] = event.goal
        books.dismiss(engine, event.goal, "it was asked for by hand")
    if not engines:
        books.actions.append(actions.ConfirmCommand(event.waiter))
    return None


def call_off_starts(books: Books, spares: Spares, model: Model) -> None:
    model.failure, model.crashes.count = None, 0
    spares.call_off(model)
    for demand in model.demands:
        if demand.reservation and not demand.reservation.bound:  # It may be given another engine.
            books.unplace(demand.reservation)
        else:
            books.dequeue(demand.owner)
    books.abandon_downloads(model)
    books.touched_models[model] = None


def gone(model: str) -> FmaError:
    return FmaError("model_not_found", f"The model {model} has been removed.")


def _why_pinned(model: Model) -> str | None:
    if model.policy.min_replicas:
        return f"replicas.min keeps {model.name} awake. Set it to 0 first."
    reservation = next(iter(model.reservations.values()), None)
    return (
        f"{model.name} is kept awake by {reservation.label}. Delete that first."
        if reservation
        else None
    )


def _full(model: Model, now_s: float) -> FmaError:
    if demand := model.demand:
        wait_s = estimates.wait_s(demand, now_s) + demand.arrival_s
    else:
        cost_s = model.history.cost_s
        coming_s = (cost_s.get(engine.state, 0.0) for engine in model.engines)
        wait_s = max(coming_s, default=cost_s[EngineState.STARTING])
    message = f"{len(model.waiters)} requests already wait for {model.name} (max_queue)."
    return FmaError("queue_full", message, retry_after_s=max(1, math.ceil(wait_s)))
