"""Claims from outside, such as requester Pods: each keeps one engine of its own awake.

A claim is first only placed, which reserves its room and perhaps a sleeper. Once its maker has
recorded that choice and repeated the claim with the engine's id, the engine is woken or started.
"""

from fma_ray.scheduling import events
from fma_ray.scheduling.books import Books
from fma_ray.scheduling.lifecycle import COMING, Phase
from fma_ray.scheduling.shares import why_it_never_fits
from fma_ray.scheduling.state import Claim, Demand, Engine, Model, Purpose, Slot


def made(books: Books, event: events.Claimed) -> None:
    if not (claim := books.claims.get(event.claim)):
        model = books.model(event.model)
        claim = Claim(event.claim, model, event.devices, event.guest, event.label, event.part)
        books.claims[claim.id] = model.claims[claim.id] = claim
    if event.engine and not claim.bound:
        if event.engine != claim.engine_id:
            books.unplace(claim)
        claim.engine_id, claim.bound = event.engine, True
    if claim.demand:
        books.touch(claim.demand)
    claim.released = False
    books.touched_models[claim.model] = None


def listed(books: Books, claims: frozenset[str]) -> None:
    for claim in list(books.claims.values()):
        if not (claim.released or claim.id in claims):
            _release(books, claim)
    if not books.claims_known:
        books.claims_known = True
        books.touched_models |= {engine.model: None for engine in books.engines.values()}
        books.touched_models |= {claim.model: None for claim in books.claims.values()}


def _release(books: Books, claim: Claim) -> None:
    """It is kept until its engine has left the device."""
    engine, claim.released, claim.served = claim.engine, True, False
    books.dequeue(claim)
    if engine and claim.bound and engine.phase is not Phase.ASLEEP:
        _vacate(books, engine, f"{claim.label} has gone")
    else:
        if engine and engine.retired:
            books.dismiss(engine, Phase.STOPPING, "its model was changed")
        books.unplace(claim)


def review(books: Books, model: Model) -> bool:
    """Return whether one of them still lacks a place."""
    for claim in list(model.claims.values()):
        held = claim.engine and claim.engine.pinned
        if not (held or claim.released or claim.death):
            _advance(books, claim)
    if books.claims_known:
        for engine in model.engines:
            if engine.borrowed and engine.active and not (engine.claim or engine.goal):
                _vacate(books, engine, "no requester holds its GPU")
    return any(claim in books.unplaced for claim in model.claims.values())


def _vacate(books: Books, engine: Engine, why: str) -> None:
    # A start on a GPU that is no longer ours may not go on.
    intruding = engine.phase is Phase.STARTING and engine.borrowed
    books.dismiss(engine, Phase.STOPPING if intruding or engine.retired else Phase.ASLEEP, why)


def _advance(books: Books, claim: Claim) -> None:
    if (demand := claim.demand) and not _stands(demand, books.now_s):
        books.unplace(claim)
    if not claim.demand and _may_place(books, claim):
        claim.why_unplaced = _place(books, claim)
    if claim.demand:
        books.unplaced.pop(claim, None)
    else:
        books.unplaced[claim] = None
    engine = claim.engine
    if claim.bound and engine and (engine.serving or engine.phase in COMING) and not engine.goal:
        books.dequeue(claim)
        engine.pinned, engine.spare, claim.served = True, None, engine.serving
        books.touch(engine)
        books.touch_neighbours(engine.slots)


def _may_place(books: Books, claim: Claim) -> bool:
    known = books.engines.get(claim.engine_id) if claim.bound else None
    if not books.claims_known:  # It was saved before a restart, and may have been released since.
        return known is not None and known.active
    # Until all hosts have reported, only an engine that has turned up can be taken.
    return books.surveyed or known is not None


def _stands(demand: Demand, now_s: float) -> bool:
    if demand.engine:
        return demand.engine.lasting
    model = demand.model
    fits = demand.slots[0].guest or demand.slots[0].shape.holds(demand.share, model.weight_bytes)
    return fits and not model.removed and _may_start(demand, now_s)


def _may_start(demand: Demand, now_s: float) -> bool:
    """A failure on one GPU holds up no claim on another."""
    model = demand.model
    if model.failure is None or model.may_start(now_s):
        return True
    return not any(slot.device.id in model.failure.failed_on for slot in demand.slots)


def _place(books: Books, claim: Claim) -> str:
    """Return why not, if it cannot be placed now."""
    model, now_s, claim.lacks_room = claim.model, books.now_s, False
    known = books.engines.get(claim.engine_id) if claim.bound else None
    if known and not (known.lasting and known.claim in (None, claim)):
        return "its engine is still on its way out"
    if known:
        demand: Demand | str = Demand(model, Purpose.CLAIM, known.slots, known, now_s)
    elif model.removed:
        return "its config is gone"
    elif any(_matches(e, claim) and e.claim and e.claim.released for e in model.engines):
        return "an engine that it can have is going to sleep"
    elif claim.devices:
        demand = _on_named_devices(books, claim)
    else:
        demand = _anywhere(books, claim)
        claim.lacks_room = isinstance(demand, str)
    if isinstance(demand, str):
        return demand
    for slot in demand.slots:
        held = sum(s.part(s.card.capacity - s.unclaimed) for s in (slot, *slot.others_kind))
        if slot.unclaimed < demand.need or held + slot.part(demand.need) > 1:
            parts = f"other requesters hold {float(held):.0%} of it"
            needed = f"it needs {float(slot.part(demand.need)):.0%}"
            return f"it does not fit on {slot.device.id}: {parts}, and {needed}"
    if not (demand.engine or _may_start(demand, now_s)):
        assert model.failure is not None
        return str(model.failure.error)
    demand.claim, claim.engine = claim, demand.engine
    if demand.engine:
        demand.engine.claim = claim
    if not claim.bound:
        claim.engine_id = demand.engine.id if demand.engine else books.new_engine_id()
    books.enqueue(demand)
    return ""


def _matches(engine: Engine, claim: Claim) -> bool:
    if not engine.lasting or claim.bound or engine.share != claim.share:
        return False
    return set(engine.devices) == set(claim.devices) if claim.devices else not engine.borrowed


def _on_named_devices(books: Books, claim: Claim) -> Demand | str:
    model = claim.model
    found = [books.lent_slot(device, guest=claim.guest) for device in claim.devices]
    slots: tuple[Slot, ...] = tuple(filter(None, found))
    if None in found:
        return f"no launcher has borrowed the GPU {claim.devices[found.index(None)]}"
    if any(slot.peers is not slots[0].peers for slot in slots):
        return "its GPUs are not all of one kind and in one launcher"
    if not claim.guest and len(slots) != claim.share.devices:  # Its config has changed since.
        return f"{model.name} now needs {claim.share}, and it was given {len(slots)}"
    shapes = [slots[0].shape]
    if not claim.guest and (why := why_it_never_fits(claim.share, model.weight_bytes, shapes)):
        return f"{model.name} can never fit: {why}"
    free = (engine for engine in model.engines if _matches(engine, claim) and not engine.claim)
    engine = next(free, None)
    return Demand(
        model, Purpose.CLAIM, engine.slots if engine else slots, engine, books.now_s, claim=claim
    )


def _anywhere(books: Books, claim: Claim) -> Demand | str:
    """On owned GPUs: an engine that is awake, else a sleeper, else wherever claims pack best."""
    model, now_s = claim.model, books.now_s
    free = [
        engine
        for engine in model.engines
        if _matches(engine, claim) and not (engine.claim or engine.pinned)
        if all(slot.unclaimed >= engine.need for slot in engine.slots)
    ]
    if engine := min(free, key=lambda engine: not engine.active, default=None):
        return Demand(model, Purpose.CLAIM, engine.slots, engine, now_s)
    return books.placement.for_new_claim(model, now_s) or _why_no_place(books, model)


def _why_no_place(books: Books, model: Model) -> str:
    if model.failure and not model.may_start(books.now_s):
        return str(model.failure.error)
    share, shapes = model.policy.share, books.placement.shapes
    if not shapes:
        return "it asks for no GPU, and no launcher owns one"
    sizes = why_it_never_fits(share, model.weight_bytes, shapes)
    return (
        f"{model.name} can never fit: {sizes}" if sizes else "other claims hold all the owned GPUs"
    )
