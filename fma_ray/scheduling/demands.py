"""What one model needs next, and in which queue it stands for it."""

import math

from fma_ray.protocol.engine import EngineState
from fma_ray.scheduling import estimates, reasons, replicas, reservations, waiters
from fma_ray.scheduling.books import Books
from fma_ray.scheduling.state import FIRM, SPARE, Demand, Model, Purpose
from fma_ray.units import format_seconds

# How often a demand that waits, or that found no place, looks around again.
RECONSIDER_S = 2.0
# A move has to gain this much, or two places that are much alike would take turns.
_WORTH_A_MOVE_S = 0.5


def review(books: Books, model: Model) -> float:
    """Bring the model's pins, replicas and demand up to date. Return when to look again."""
    if model.demand and model.demand.engine and model.demand.engine.active:
        books.dequeue(model)
    unplaced = reservations.review(books, model)
    _pin(books, model)
    review_at_s = _scale(books, model)
    if model.device_waiters:
        _retry(books, model)
    purpose = _purpose(books, model)
    if (demand := model.demand) and not _stands(demand, purpose, books.now_s):
        books.dequeue(model)
    if purpose and not model.demand:
        _place(books, model, purpose)
    for standing in model.demands:  # After a failed start, hosts look at the files again.
        books.fetch_for(standing)
    if purpose or unplaced:
        review_at_s = min(review_at_s, books.now_s + RECONSIDER_S)
    if model.device_waiters:
        deadline_s = min(waiter.device_deadline_s for waiter in model.device_waiters.values())
        review_at_s = min(review_at_s, deadline_s, books.now_s + RECONSIDER_S)
    return review_at_s


def _retry(books: Books, model: Model) -> None:
    lacks = books.surveyed and len(model.kept_replicas) < model.policy.min_replicas
    queued = model.demand and model.demand.purpose in FIRM
    purpose = Purpose.RESERVATION if lacks else Purpose.REQUEST
    if queued or _is_coming(model) or books.placement.best(model, purpose, books.now_s):
        waiters.requeue(books, model)
    else:
        _no_place(books, model)


def _no_place(books: Books, model: Model) -> None:
    if model.may_start(books.now_s):
        model.refused_at_s = books.now_s
    waiters.hold_or_refuse(books, model, reasons.why_no_place(books, model))


def reconsider(books: Books, model: Model) -> None:
    """Move its waiters to a place that has become better. They keep their age."""
    demand, now_s = model.demand, books.now_s
    if demand is None or demand.purpose is not Purpose.REQUEST:
        return
    other = books.placement.best(model, Purpose.REQUEST, now_s)
    if other is None or other.slots == demand.slots:
        return
    gain_s = books.placement.cost_s(demand, now_s) - books.placement.cost_s(other, now_s)
    # An overdue demand has its bound where it stands. It must not begin a new wait elsewhere.
    free = model.has_files_on(other.launcher) and not estimates.is_contested(other, now_s)
    if gain_s > _WORTH_A_MOVE_S and (free or now_s < demand.deadline_s):
        _join(books, other)


def _purpose(books: Books, model: Model) -> Purpose | None:
    if books.surveyed and len(model.kept_replicas) < model.policy.min_replicas:
        return Purpose.RESERVATION
    if model.waiters and not _is_coming(model):
        return Purpose.REQUEST
    return Purpose.GROWTH if replicas.should_grow(model, books.now_s) else None


def _is_coming(model: Model) -> bool:
    """Whether its waiters will be served without a demand of their own."""
    claimed = (
        reservation.bound and reservation.demand for reservation in model.reservations.values()
    )
    return any(engine.active for engine in model.engines) or any(claimed)


def _stands(demand: Demand, purpose: Purpose | None, now_s: float) -> bool:
    model, engine = demand.model, demand.engine
    if demand.purpose is not purpose and not (purpose is None and demand.purpose in SPARE):
        return False
    if engine and not engine.lasting:
        return False
    if not engine and not (model.may_start(now_s) and _holds(demand)):
        return False
    own = demand.share_bytes if demand.purpose is Purpose.RESERVATION else 0
    return all(slot.unclaimed + own >= demand.share_bytes for slot in demand.slots)


def _holds(demand: Demand) -> bool:
    return demand.slots[0].shape.holds(demand.model.policy.share, demand.model.weight_bytes)


def _place(books: Books, model: Model, purpose: Purpose) -> None:
    if demand := books.placement.best(model, purpose, books.now_s):
        _join(books, demand)
    elif purpose in FIRM and model.waiters and not _is_coming(model):
        _no_place(books, model)


def _join(books: Books, demand: Demand) -> None:
    if (
        demand.engine and demand.engine.state is EngineState.STARTING
    ):  # A spare, which is now wanted.
        demand.engine.spare = None
        books.dequeue(demand.model)
        books.touch(demand.engine)
    else:
        books.enqueue(demand)


def _pin(books: Books, model: Model) -> None:
    pinned = model.kept_replicas
    for engine in pinned[model.policy.min_replicas :]:
        engine.pinned = False
        books.touch(engine)
    lacking = model.policy.min_replicas - len(pinned)
    if model.demand and model.demand.purpose is Purpose.RESERVATION:
        lacking -= 1
    for engine in model.engines if lacking > 0 else ():
        loose = engine.active and not (engine.pinned or engine.goal or engine.reservation)
        if lacking and loose and books.placement.may_pin(engine, books.now_s):
            engine.pinned, lacking = True, lacking - 1
            books.touch(engine)
            for slot in engine.slots:
                books.placement.rank(slot, books.now_s)
            books.touch_neighbours(engine.slots)


def _scale(books: Books, model: Model) -> float:
    now_s, policy = books.now_s, model.policy
    if (direction := replicas.trend(model, now_s)) != model.trend[0]:
        model.trend = (direction, now_s)
    excess = sum(engine.serving for engine in model.engines) > policy.max_replicas
    shrinking = direction < 0 and now_s >= replicas.acts_at_s(model)
    if (excess or shrinking) and (engine := replicas.least_missed(model, now_s)):
        why = f"replicas.max is {policy.max_replicas}" if excess else "its model's load has fallen"
        books.dismiss(engine, EngineState.ASLEEP, why)
    times = [replicas.acts_at_s(model)]
    for engine in model.engines:
        own_idea = engine.lasting and not (engine.orders or engine.reservation or engine.borrowed)
        if model.waiters and engine.state is EngineState.DRAINING and engine.goal and own_idea:
            engine.goal = None  # It was to sleep for want of requests, and now there is one.
            books.touch(engine)
        times.append(replicas.idle_until_s(engine, now_s))
        if now_s >= times[-1]:
            idle = format_seconds(policy.idle_sleep_s or 0)
            books.dismiss(engine, EngineState.ASLEEP, f"it has been idle for {idle} (idle_sleep)")
    return min((at_s for at_s in times if at_s > now_s), default=math.inf)
