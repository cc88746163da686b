"""Claims from outside, such as requester Pods: each keeps one engine of its own awake.

A claim is first only placed, which reserves its room and perhaps a sleeper. Once its maker has
recorded that choice and repeated the claim with the engine's id, the engine is woken or started.
"""

from fma_ray.protocol.bridge import ReservationRequested
from fma_ray.protocol.engine import EngineState
from fma_ray.scheduling.books import Books
from fma_ray.scheduling.lifecycle import COMING
from fma_ray.scheduling.shares import why_it_never_fits
from fma_ray.scheduling.state import Demand, Engine, Model, Purpose, Reservation, Slot


def made(books: Books, event: ReservationRequested) -> None:
    if not (reservation := books.reservations.get(event.reservation)):
        model = books.model(event.model)
        reservation = Reservation(
            event.reservation, model, event.devices, event.external, event.label, event.fraction
        )
        books.reservations[reservation.id] = model.reservations[reservation.id] = reservation
    if event.engine and not reservation.bound:
        if event.engine != reservation.engine_id:
            books.unplace(reservation)
        reservation.engine_id, reservation.bound = event.engine, True
    if reservation.demand:
        books.touch(reservation.demand)
    reservation.released = False
    books.touched_models[reservation.model] = None


def listed(books: Books, reservations: frozenset[str]) -> None:
    for reservation in list(books.reservations.values()):
        if not (reservation.released or reservation.id in reservations):
            _release(books, reservation)
    if not books.reservations_known:
        books.reservations_known = True
        books.touched_models |= {engine.model: None for engine in books.engines.values()}
        books.touched_models |= {
            reservation.model: None for reservation in books.reservations.values()
        }


def _release(books: Books, reservation: Reservation) -> None:
    """It is kept until its engine has left the device."""
    engine, reservation.released, reservation.served = reservation.engine, True, False
    books.dequeue(reservation)
    if engine and reservation.bound and engine.state is not EngineState.ASLEEP:
        _vacate(books, engine, f"{reservation.label} has gone")
    else:
        if engine and engine.retired:
            books.dismiss(engine, EngineState.STOPPING, "its model was changed")
        books.unplace(reservation)


def review(books: Books, model: Model) -> bool:
    """Return whether one of them still lacks a place."""
    for reservation in list(model.reservations.values()):
        held = reservation.engine and reservation.engine.pinned
        if not (held or reservation.released or reservation.exit_reason):
            _advance(books, reservation)
    if books.reservations_known:
        for engine in model.engines:
            if engine.borrowed and engine.active and not (engine.reservation or engine.goal):
                _vacate(books, engine, "no requester holds its GPU")
    return any(reservation in books.unplaced for reservation in model.reservations.values())


def _vacate(books: Books, engine: Engine, why: str) -> None:
    # A start on a GPU that is no longer ours may not go on.
    intruding = engine.state is EngineState.STARTING and engine.borrowed
    books.dismiss(
        engine, EngineState.STOPPING if intruding or engine.retired else EngineState.ASLEEP, why
    )


def _advance(books: Books, reservation: Reservation) -> None:
    if (demand := reservation.demand) and not _stands(demand, books.now_s):
        books.unplace(reservation)
    if not reservation.demand and _may_place(books, reservation):
        reservation.why_unplaced = _place(books, reservation)
    if reservation.demand:
        books.unplaced.pop(reservation, None)
    else:
        books.unplaced[reservation] = None
    engine = reservation.engine
    if (
        reservation.bound
        and engine
        and (engine.serving or engine.state in COMING)
        and not engine.goal
    ):
        books.dequeue(reservation)
        engine.pinned, engine.spare, reservation.served = True, None, engine.serving
        books.touch(engine)
        books.touch_neighbours(engine.slots)


def _may_place(books: Books, reservation: Reservation) -> bool:
    known = books.engines.get(reservation.engine_id) if reservation.bound else None
    if (
        not books.reservations_known
    ):  # It was saved before a restart, and may have been released since.
        return known is not None and known.active
    # Until all hosts have reported, only an engine that has turned up can be taken.
    return books.surveyed or known is not None


def _stands(demand: Demand, now_s: float) -> bool:
    if demand.engine:
        return demand.engine.lasting
    model = demand.model
    fits = demand.slots[0].external or demand.slots[0].shape.holds(demand.share, model.weight_bytes)
    return fits and not model.removed and _may_start(demand, now_s)


def _may_start(demand: Demand, now_s: float) -> bool:
    """A failure on one GPU holds up no claim on another."""
    model = demand.model
    if model.failure is None or model.may_start(now_s):
        return True
    return not any(slot.device.id in model.failure.failed_on for slot in demand.slots)


def _place(books: Books, reservation: Reservation) -> str:
    """Return why not, if it cannot be placed now."""
    model, now_s, reservation.lacks_room = reservation.model, books.now_s, False
    known = books.engines.get(reservation.engine_id) if reservation.bound else None
    if known and not (known.lasting and known.reservation in (None, reservation)):
        return "its engine is still on its way out"
    if known:
        demand: Demand | str = Demand(model, Purpose.RESERVATION, known.slots, known, now_s)
    elif model.removed:
        return "its config is gone"
    elif any(
        _matches(e, reservation) and e.reservation and e.reservation.released for e in model.engines
    ):
        return "an engine that it can have is going to sleep"
    elif reservation.devices:
        demand = _on_named_devices(books, reservation)
    else:
        demand = _anywhere(books, reservation)
        reservation.lacks_room = isinstance(demand, str)
    if isinstance(demand, str):
        return demand
    for slot in demand.slots:
        held = sum(s.part(s.capacity.usable_bytes - s.unclaimed) for s in (slot, *slot.others_kind))
        if slot.unclaimed < demand.share_bytes or held + slot.part(demand.share_bytes) > 1:
            parts = f"other requesters hold {float(held):.0%} of it"
            needed = f"it needs {float(slot.part(demand.share_bytes)):.0%}"
            return f"it does not fit on {slot.device.id}: {parts}, and {needed}"
    if not (demand.engine or _may_start(demand, now_s)):
        assert model.failure is not None
        return str(model.failure.error)
    demand.reservation, reservation.engine = reservation, demand.engine
    if demand.engine:
        demand.engine.reservation = reservation
    if not reservation.bound:
        reservation.engine_id = demand.engine.id if demand.engine else books.new_engine_id()
    books.enqueue(demand)
    return ""


def _matches(engine: Engine, reservation: Reservation) -> bool:
    if not engine.lasting or reservation.bound or engine.share != reservation.share:
        return False
    return (
        set(engine.devices) == set(reservation.devices)
        if reservation.devices
        else not engine.borrowed
    )


def _on_named_devices(books: Books, reservation: Reservation) -> Demand | str:
    model = reservation.model
    found = [
        books.lent_slot(device, external=reservation.external) for device in reservation.devices
    ]
    slots: tuple[Slot, ...] = tuple(filter(None, found))
    if None in found:
        return f"no launcher has borrowed the GPU {reservation.devices[found.index(None)]}"
    if any(slot.peers is not slots[0].peers for slot in slots):
        return "its GPUs are not all of one kind and in one launcher"
    if (
        not reservation.external and len(slots) != reservation.share.devices
    ):  # Its config has changed since.
        return f"{model.name} now needs {reservation.share}, and it was given {len(slots)}"
    shapes = [slots[0].shape]
    if not reservation.external and (
        why := why_it_never_fits(reservation.share, model.weight_bytes, shapes)
    ):
        return f"{model.name} can never fit: {why}"
    free = (
        engine
        for engine in model.engines
        if _matches(engine, reservation) and not engine.reservation
    )
    engine = next(free, None)
    return Demand(
        model,
        Purpose.RESERVATION,
        engine.slots if engine else slots,
        engine,
        books.now_s,
        reservation=reservation,
    )


def _anywhere(books: Books, reservation: Reservation) -> Demand | str:
    """On owned GPUs: an engine that is awake, else a sleeper, else wherever claims pack best."""
    model, now_s = reservation.model, books.now_s
    free = [
        engine
        for engine in model.engines
        if _matches(engine, reservation) and not (engine.reservation or engine.pinned)
        if all(slot.unclaimed >= engine.share_bytes for slot in engine.slots)
    ]
    if engine := min(free, key=lambda engine: not engine.active, default=None):
        return Demand(model, Purpose.RESERVATION, engine.slots, engine, now_s)
    return books.placement.for_new_reservation(model, now_s) or _why_no_place(books, model)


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
