"""Brings the running engines into line with a new plan of automatic shares, as far as needed."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from fma_ray.scheduling.planner import explain
from fma_ray.scheduling.policy import planned_devices, resizing
from fma_ray.scheduling.settings import ModelPolicy
from fma_ray.scheduling.state import ClusterState, DevicePortion, ModelRecord, PendingActivation


def take_plan(state: ClusterState, policies: Iterable[ModelPolicy]) -> None:
    """Compare all engines with a new plan, and give the pending starts their new shares."""
    portions = state.topology.portions
    queued = dict.fromkeys(activation for portion in portions for activation in portion.activations)
    starts = [start for start in queued if not (start.engine or start.reservation)]
    for start in starts:
        state.withdraw(start)
    state.planned.reset(policies)
    compare_with_plan(state, portions)
    for start in starts:
        resized = replace(start)  # A copy works out its share again.
        if _may_stay(state, resized):  # Its launcher may be downloading the weights.
            state.activations.enqueue(resized)


def compare_with_plan(state: ClusterState, portions: Sequence[DevicePortion]) -> None:
    """Match these portions with the plan's devices, and record the excess of their engines."""
    engines = dict.fromkeys(engine for portion in portions for engine in portion.engines)
    if state.planned:
        for engine in planned_devices.in_matching_order(state, engines):
            state.planned.match(engine.portions[0], engine.model.policy)
    for engine in engines:
        state.engines.record_excess(engine, resizing.excess_bytes(state, engine))


def make_room_beside_pins(
    state: ClusterState, model: ModelRecord, best: PendingActivation | None
) -> bool:
    """Replace the engines whose old shares keep the model from its planned device, or from any.

    `best` is the place that it would get otherwise. Return whether any engine is replaced.
    """
    if not state.engines.oversized or (best and not planned_devices.departs_from_plan(state, best)):
        return False
    planned = (state.planned.portion_for(model.policy, kind) for kind in model.policy.planned)
    portions = list(filter(None, planned))
    if not (best and portions):
        portions += [p for engine in state.engines.oversized for p in engine.portions]
    pins = resizing.pins_in_the_way(model, portions)
    for engine in pins:
        state.engines.replace(engine, explain.why_replaced(engine, model))
    sleepers = resizing.sleepers_that_cannot_wake(model)
    for engine in sleepers:
        state.engines.replace(engine, explain.why_replaced(engine, model))
    return bool(pins or sleepers)


def _may_stay(state: ClusterState, start: PendingActivation) -> bool:
    share, portions = start.share, start.portions
    return (
        share.devices == len(portions)
        and portions[0].device_group.holds(share, start.model.weight_bytes)
        and all(start.share_bytes <= portion.unpinned_bytes for portion in portions)
        and not planned_devices.departs_from_plan(state, start)
    )
