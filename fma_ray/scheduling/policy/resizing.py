"""The rules of resizing: which running engines a new plan of automatic shares replaces.

An engine keeps the share that it started with. Its *excess* is what it holds of its device beyond
the present plan. It is replaced only once that excess keeps another engine from being awake.

The excess is worked out when the plan changes, and a new engine has none. So one change of the plan
replaces each engine once at most.
"""

from collections.abc import Iterable

from fma_ray.protocol.engine import EngineState
from fma_ray.scheduling.policy import planned_devices
from fma_ray.scheduling.state import (
    ClusterState,
    DevicePortion,
    EngineRecord,
    ModelRecord,
    PendingActivation,
    Trigger,
)

# A neighbour that has been idle for longer is not worth the start that a request would wait for.
_IN_USE_S = 60.0


def excess_bytes(state: ClusterState, engine: EngineRecord) -> int:
    """Return what the engine holds of each of its portions beyond the plan."""
    capacity = engine.portions[0].capacity
    planned = engine.model.policy.planned.get(capacity)
    if planned is None or planned.share.devices > engine.share.devices:
        return 0
    if not engine.portions[0].is_placeable:  # No other engine could have the room.
        return 0
    if planned.share.devices < engine.share.devices or planned_devices.is_misplaced(state, engine):
        return engine.share_bytes
    return max(0, engine.share_bytes - capacity.share_bytes(planned.share))


def displaced_by_excess(
    wake: PendingActivation, victims: Iterable[EngineRecord], now_s: float
) -> EngineRecord | None:
    """Return a victim in use that would fit beside the waking sleeper, but for that one's excess.

    The sleeper is then replaced instead of woken, or it would displace its neighbour at every turn.
    """
    own = wake.engine
    if not (own and _may_replace(own) and wake.trigger is Trigger.REQUEST):
        return None
    if own.state is not EngineState.ASLEEP or own.paused or wake.is_swap:
        return None
    if not wake.model.may_start(now_s):
        return None
    room_bytes = min(portion.unpinned_bytes for portion in own.portions)
    for victim in victims:
        lacking_bytes = own.share_bytes + victim.share_bytes - victim.excess_bytes - room_bytes
        is_in_use = victim.load(now_s) or now_s < victim.used_at_s + _IN_USE_S
        if is_in_use and 0 < lacking_bytes <= own.excess_bytes:
            return victim
    return None


def residents_in_the_way(activation: PendingActivation) -> list[EngineRecord]:
    """Return the awake engines to replace, if the activation lacks room only for their excess.

    The excess of a sleeper that it wakes counts too. That one is replaced once it is in the way.
    """
    own = activation.engine
    found: list[EngineRecord] = []
    for portion in activation.portions:
        others = [engine for engine in portion.resident_engines if engine is not own]
        oversized = [e for e in others if e.excess_bytes and e.serving and _may_replace(e)]
        if not oversized:
            continue
        staying = (engine for engine in others if not engine.terminating)
        wanted_bytes = activation.share_bytes + sum(engine.share_bytes for engine in staying)
        lacking_bytes = wanted_bytes - portion.capacity.usable_bytes
        if lacking_bytes <= _excess_of(oversized) + (own.excess_bytes if own else 0):
            found += _fewest(oversized, lacking_bytes)
    return list(dict.fromkeys(found))


def pins_in_the_way(model: ModelRecord, portions: Iterable[DevicePortion]) -> list[EngineRecord]:
    """Return the pinned engines whose excess keeps the model off one of these portions."""
    for portion in portions:
        share = model.policy.share_on(portion.capacity)
        if share.devices > 1 or not portion.device_group.holds(share, model.weight_bytes):
            continue
        oversized = [engine for engine in portion.engines if engine.pinned and _may_replace(engine)]
        lacking_bytes = portion.capacity.share_bytes(share) - portion.unpinned_bytes
        if 0 < lacking_bytes <= _excess_of(oversized):
            return _fewest(oversized, lacking_bytes)
    return []


def sleepers_that_cannot_wake(model: ModelRecord) -> list[EngineRecord]:
    """Return the model's sleepers that do not fit beside the pins, though a new engine would."""
    return [
        engine
        for engine in model.engines
        if engine.state is EngineState.ASLEEP
        and _may_replace(engine)
        and all(
            model.policy.share_bytes_on(p.capacity) <= p.unpinned_bytes < engine.share_bytes
            for p in engine.portions
        )
    ]


def _may_replace(engine: EngineRecord) -> bool:
    if not engine.excess_bytes or engine.terminating or engine.reservation:
        return False
    # During a rollout, it may have the only copy of a model's old weights.
    return not any(model.policy.evict_last for model in (engine.model, *engine.kept))


def _excess_of(engines: list[EngineRecord]) -> int:
    return sum(engine.excess_bytes for engine in engines)


def _fewest(oversized: list[EngineRecord], lacking_bytes: int) -> list[EngineRecord]:
    """Return the fewest engines whose excess covers `lacking_bytes`, or else all of them."""
    chosen = []
    for engine in sorted(oversized, key=lambda engine: -engine.excess_bytes):
        if lacking_bytes > 0:
            chosen.append(engine)
            lacking_bytes -= engine.excess_bytes
    return chosen
