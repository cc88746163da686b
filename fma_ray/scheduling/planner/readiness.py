"""Says what a pending activation has to wait for, apart from room on its portions."""

from collections.abc import Collection

from fma_ray.protocol.waits import WaitCause
from fma_ray.scheduling.planner import explain
from fma_ray.scheduling.policy import eviction, pausing
from fma_ray.scheduling.settings import SleeperLimits
from fma_ray.scheduling.state import PREEMPTING, EngineRecord, Obstacle, PendingActivation, Trigger


def why_not_ready(activation: PendingActivation, limits: SleeperLimits) -> Obstacle | None:
    """Say why the activation could not begin even if it had room, or return None.

    An activation that is not ready is promised no room, so it delays no other.
    """
    if activation.downloading:
        return Obstacle("its weights are being downloaded", cause=WaitCause.DOWNLOAD)
    if activation.engine and activation.engine.moving_to:
        return Obstacle("its weights are being moved to or from the disk", cause=WaitCause.WAKE)
    if activation.is_swap and (obstacle := _why_engine_is_taken(activation)):
        return obstacle
    if activation.reservation and not activation.reservation.bound:
        return Obstacle("its binding is being recorded", cause=WaitCause.DEVICE)
    if engine := _foreign_engine_in_the_way(activation):
        return explain.obstacle(engine.model, "still holds its GPU")
    return _why_requests_go_first(activation, limits)


def blocking_engine(
    activation: PendingActivation, victims: Collection[EngineRecord] = ()
) -> EngineRecord | None:
    """Return an engine whose operation has to end before the activation can begin."""
    blocking = [p.device.blocking(activation, victims) for p in activation.portions]
    return next(filter(None, blocking), None)


def _why_engine_is_taken(swap: PendingActivation) -> Obstacle | None:
    engine = swap.engine
    assert engine is not None
    if engine.paused:
        return explain.obstacle(
            engine.model, "has paused requests to finish on the engine that they share"
        )
    if engine.pinned:
        return explain.obstacle(engine.model, "is pinned in the engine that they share")
    if engine.terminating:
        return explain.obstacle(engine.model, "is leaving the engine that they share")
    return None


def _why_requests_go_first(activation: PendingActivation, limits: SleeperLimits) -> Obstacle | None:
    """Say which requests that engines already hold have to finish first, or return None."""
    own, trigger = activation.engine, activation.trigger
    if trigger is Trigger.RESUME or trigger not in PREEMPTING:
        return None
    if own and own.target and own.in_flight:
        return Obstacle("its engine first finishes its requests, and goes to sleep")
    if trigger is Trigger.PIN and (engine := pausing.stranded_by_pins(activation.portions, own)):
        return explain.obstacle(engine.model, "has earlier requests to finish on its device")
    if any(eviction.is_full_of_paused(p.device, limits, own) for p in activation.portions):
        return Obstacle("the sleepers on its device have paused requests to finish")
    return None


def _foreign_engine_in_the_way(activation: PendingActivation) -> EngineRecord | None:
    """Return an engine that leaves too little of a device, and that the activation cannot preempt.

    External engines and a launcher's engines never preempt each other, so the activation waits.
    """
    for own in activation.portions:
        foreign = [(p, engine) for p in own.foreign_portions for engine in p.resident_engines]
        if not foreign:
            continue
        pinned_bytes = sum(e.share_bytes for e in own.resident_engines if e.pinned)
        own_fraction = own.fraction_of_device(activation.share_bytes + pinned_bytes)
        if own_fraction + sum(p.fraction_of_device(e.share_bytes) for p, e in foreign) > 1:
            _, engine = foreign[0]
            return engine
    return None
