"""Finds a place for each of a model's reservations, and pins its engine once it is bound.

This is a part of the model's review. `Reservation` describes the steps that one goes through.
"""

from typing import NamedTuple

from fma_ray.protocol.engine import EngineState
from fma_ray.scheduling.fit import why_it_never_fits
from fma_ray.scheduling.planner import explain
from fma_ray.scheduling.policy import pausing, placement
from fma_ray.scheduling.state import (
    ClusterState,
    DevicePortion,
    EngineRecord,
    ModelRecord,
    PendingActivation,
    Reservation,
    Trigger,
)
from fma_ray.scheduling.state.lifecycle import ACTIVATING


class _NoPlace(NamedTuple):
    """Why a reservation cannot be placed at present."""

    reason: str
    lacks_room: bool = False  # More owned GPUs would help.


def review(state: ClusterState, model: ModelRecord) -> bool:
    """Bring the model's reservations up to date. Return whether one still has no place."""
    for reservation in list(model.reservations.values()):
        is_met = reservation.engine and reservation.engine.pinned
        if not (is_met or reservation.released or reservation.exit_reason):
            _advance(state, reservation)
    if state.reservations_listed:
        for engine in model.engines:
            if engine.borrowed and engine.active and not (engine.reservation or engine.target):
                vacate(state, engine, "no requester holds its GPU")
    return not state.reservations.unplaced.keys().isdisjoint(model.reservations.values())


def vacate(state: ClusterState, engine: EngineRecord, reason: str) -> None:
    """Have an engine that no reservation holds any more put to sleep, or stopped if it must be."""
    # A start may not go on once its GPU has been given back to Kubernetes.
    must_stop = engine.retired or (engine.state is EngineState.STARTING and engine.borrowed)
    target = EngineState.STOPPING if must_stop else EngineState.ASLEEP
    state.engines.set_target_state(engine, target, reason)


def _advance(state: ClusterState, reservation: Reservation) -> None:
    if activation := reservation.activation:
        is_cordoned = activation.launcher in state.reservations.closed_to(reservation)
        if is_cordoned or not _is_still_valid(activation, state.now_s):
            state.reservations.unplace(reservation)
    if not reservation.activation:
        place = _find_place(state, reservation)
        if isinstance(place, _NoPlace):
            state.reservations.record_unplaced(
                reservation, place.reason, lacks_room=place.lacks_room
            )
        else:
            state.reservations.place(reservation, place)
    engine = reservation.engine
    if not reservation.bound or engine is None or engine.target:
        return
    is_coming = engine.serving or engine.state in ACTIVATING
    if is_coming and not pausing.stranded_by_pins(engine.portions, engine):
        state.reservations.pin_engine(reservation, engine)


def _is_still_valid(activation: PendingActivation, now_s: float) -> bool:
    if activation.engine:
        return not activation.engine.terminating
    model, portion = activation.model, activation.portions[0]
    fits = portion.external or portion.device_group.holds(activation.share, model.weight_bytes)
    return fits and not model.removed and not _is_backing_off(activation, now_s)


def _is_backing_off(start: PendingActivation, now_s: float) -> bool:
    """Return whether a start has to wait after a failure. Only a failure on its GPUs counts."""
    model = start.model
    if model.failure is None or model.may_start(now_s):
        return False
    return any(portion.device.id in model.failure.failed_on for portion in start.portions)


def _find_place(state: ClusterState, reservation: Reservation) -> PendingActivation | _NoPlace:
    bound_engine = state.engines.get(reservation.engine_id) if reservation.bound else None
    if not _may_be_placed_yet(state, bound_engine):
        return _NoPlace(reservation.why_unplaced, reservation.lacks_room)
    place = _choose_place(state, reservation, bound_engine)
    if isinstance(place, _NoPlace):
        return place
    if place.portions[0].node.draining:
        return _NoPlace("its node is draining")
    for portion in place.portions:
        if reason := _why_no_room(portion, place.share_bytes):
            return _NoPlace(reason)
    failure = reservation.model.failure
    if failure and not place.engine and _is_backing_off(place, state.now_s):
        return _NoPlace(str(failure.error))
    return place


def _may_be_placed_yet(state: ClusterState, bound_engine: EngineRecord | None) -> bool:
    """Return whether enough is known, after a restart of the controller, to place a reservation."""
    if not state.reservations_listed:
        # It was saved before the restart and may have been released since, so it wakes nothing.
        return bound_engine is not None and bound_engine.active
    # Until all launchers have reported, its engine may be running on one of them.
    return state.initial_sync_done or bound_engine is not None


def _choose_place(
    state: ClusterState, reservation: Reservation, bound_engine: EngineRecord | None
) -> PendingActivation | _NoPlace:
    model = reservation.model
    if bound_engine:
        if bound_engine.terminating or bound_engine.reservation not in (None, reservation):
            return _NoPlace("its engine is still on its way out")
        return _wake(bound_engine, model, state.now_s)
    if model.removed:
        return _NoPlace("its config is gone")
    suitable = [engine for engine in model.engines if _suits(engine, reservation)]
    if any(engine.reservation and engine.reservation.released for engine in suitable):
        return _NoPlace("an engine that it can have is going to sleep")
    unreserved = [engine for engine in suitable if not engine.reservation]
    if reservation.devices:
        return _on_named_devices(state, reservation, unreserved)
    return _on_owned_devices(state, reservation, unreserved)


def _suits(engine: EngineRecord, reservation: Reservation) -> bool:
    """Return whether the engine could be proposed for a reservation that is not bound yet."""
    if reservation.bound or engine.terminating or engine.share != reservation.share:
        return False
    if reservation.devices:
        return set(engine.devices) == set(reservation.devices)
    return engine.portions[0].is_placeable


def _on_named_devices(
    state: ClusterState, reservation: Reservation, engines: list[EngineRecord]
) -> PendingActivation | _NoPlace:
    """Place the reservation on its requester's own GPUs, with one of `engines` if there is any."""
    model, share = reservation.model, reservation.share
    portions = []
    for device in reservation.devices:
        if reservation.external:
            portions.append(state.topology.external_portion(device))
        elif portion := state.topology.borrowed_portion(device):
            portions.append(portion)
        else:
            return _NoPlace(f"no launcher has borrowed the GPU {device}")
    if any(portion.peers is not portions[0].peers for portion in portions):
        return _NoPlace("its GPUs are not all of one kind and in one launcher")
    if not reservation.external:
        if len(portions) != share.devices:  # Its config has changed since it got its GPUs.
            return _NoPlace(f"{model.name} now needs {share}, and it was given {len(portions)}")
        if sizes := why_it_never_fits(share, model.weight_bytes, [portions[0].device_group]):
            return _NoPlace(f"{model.name} can never fit: {sizes}")
    if engines:
        return _wake(engines[0], model, state.now_s)
    return PendingActivation(
        model, Trigger.PIN, tuple(portions), None, state.now_s, reservation=reservation
    )


def _on_owned_devices(
    state: ClusterState, reservation: Reservation, engines: list[EngineRecord]
) -> PendingActivation | _NoPlace:
    """Take one of these engines, awake if possible, or else start one where pins pack best."""
    model, cordoned = reservation.model, state.reservations.closed_to(reservation)
    pinnable = [
        engine
        for engine in engines
        if not (engine.pinned or engine.launcher in cordoned)
        and all(portion.unpinned_bytes >= engine.share_bytes for portion in engine.portions)
    ]
    if engine := min(pinnable, key=lambda engine: not engine.active, default=None):
        return _wake(engine, model, state.now_s)
    if start := placement.best_pinned_start(state, model, state.now_s, cordoned):
        return start
    if cordoned and placement.best_pinned_start(state, model, state.now_s):
        return _NoPlace("no GPU has room for it, except on a cordoned node", lacks_room=True)
    return _NoPlace(_why_no_owned_place(state, model), lacks_room=True)


def _wake(engine: EngineRecord, model: ModelRecord, now_s: float) -> PendingActivation:
    return PendingActivation(model, Trigger.PIN, engine.portions, engine, now_s)


def _why_no_room(portion: DevicePortion, share_bytes: int) -> str | None:
    """Say why a share does not fit beside the pins on the portion's device, or return None."""
    pinned = sum(
        each.fraction_of_device(each.capacity.usable_bytes - each.unpinned_bytes)
        for each in (portion, *portion.foreign_portions)
    )
    needed = portion.fraction_of_device(share_bytes)
    if portion.unpinned_bytes >= share_bytes and pinned + needed <= 1:
        return None
    return (
        f"it does not fit on {portion.device.id}: other requesters hold {float(pinned):.0%} of it,"
        f" and it needs {float(needed):.0%}"
    )


def _why_no_owned_place(state: ClusterState, model: ModelRecord) -> str:
    if model.failure and not model.may_start(state.now_s):
        return str(model.failure.error)
    if explain.fits_draining_node(state, model):
        return "no GPU has room for it, except on a node that is draining"
    groups = state.topology.index.device_groups
    if not groups:
        return "it asks for no GPU, and no launcher owns one"
    if sizes := why_it_never_fits(model.policy.share, model.weight_bytes, groups):
        return f"{model.name} can never fit: {sizes}"
    return "other reservations hold all the owned GPUs"
