"""The rules that bring the models which are planned to be awake together onto one device.

A model's *planned device* is the portion that `state/planned_devices.py` has matched with its
`PlannedShare.place`. It starts there, and other models keep away if they have another choice.
"""

from collections.abc import Iterable
from itertools import islice

from fma_ray.protocol.shares import DeviceCapacity, DeviceGroup
from fma_ray.scheduling.state import (
    ClusterState,
    DevicePortion,
    EngineRecord,
    ModelRecord,
    PendingActivation,
    Trigger,
)

# The most portions that are looked at for room beside pinned engines.
_CANDIDATES = 8


def all_fit(state: ClusterState, capacity: DeviceCapacity) -> bool:
    """Return whether there are enough devices of this kind for all models to be awake at once."""
    return 0 < state.planned.devices_needed(capacity) <= state.topology.index.count(capacity)


def preferred(state: ClusterState, model: ModelRecord, group: DeviceGroup) -> DevicePortion | None:
    """Return the model's planned device in this group, or else the one that should become it.

    That is a portion whose pins leave enough room, so that empty ones stay free for larger models.
    """
    capacity = group.capacity
    if portion := state.planned.portion_for(model.policy, capacity):
        return portion if portion.device_group == group else None
    share_bytes = state.planned.share_bytes_with(model.policy, capacity)
    if not share_bytes:
        return None
    fullest = islice(state.topology.index.fullest_first(group, share_bytes), _CANDIDATES)
    portion = next((portion for portion in fullest if not portion.is_planned), None)
    return portion if portion and portion.unpinned_bytes < capacity.usable_bytes else None


def departs_from_plan(state: ClusterState, activation: PendingActivation) -> bool:
    """Return whether the activation puts a model's first engine where the plan does not want it.

    The plan has no room for further engines, except for those of replicas.min. A model that has to
    take turns with others may go anywhere.
    """
    if not state.planned:
        return False
    model, capacity = activation.model, activation.portions[0].capacity
    if model.policy.place_on(capacity) is None and activation.trigger is not Trigger.PIN:
        is_first = all(engine.terminating for engine in model.engines)
        if not (is_first and all_fit(state, capacity)):
            return False
    return any(_is_off_plan(state, portion, model) for portion in activation.portions)


def is_worth_avoiding(state: ClusterState, portion: DevicePortion, model: ModelRecord) -> bool:
    """Return whether a start that no request waits for should hold out for another portion."""
    if model.failure or not _is_off_plan(state, portion, model):
        return False
    return model.policy.place_on(portion.capacity) is not None or all_fit(state, portion.capacity)


def is_misplaced(state: ClusterState, engine: EngineRecord) -> bool:
    """Return whether the plan has another device for the engine's model."""
    model, capacity = engine.model, engine.portions[0].capacity
    if model.policy.place_on(capacity) is not None:
        return state.planned.portion_for(model.policy, capacity) is not engine.portions[0]
    return _has_devices_to_itself(state, model, capacity) and any(
        _is_off_plan(state, portion, model) for portion in engine.portions
    )


def in_matching_order(state: ClusterState, engines: Iterable[EngineRecord]) -> list[EngineRecord]:
    """List the running engines whose portions may become planned devices, the first choice first.

    Pinned engines and large ones cost the most to move, so their neighbours come to them.
    """
    staying = [
        engine
        for engine in engines
        if not (engine.terminating or engine.borrowed)
        and (engine.pinned or not _has_whole_model(state, engine.portions[0], engine.model))
    ]
    return sorted(staying, key=lambda engine: (not engine.pinned, -engine.share_bytes))


def _is_off_plan(state: ClusterState, portion: DevicePortion, model: ModelRecord) -> bool:
    policy, capacity = model.policy, portion.capacity
    if policy.place_on(capacity) is None:
        if policy.min_replicas > 1 and not policy.takes_whole_devices(capacity):
            # Its replicas were planned beside other models, but on several devices.
            return _has_whole_model(state, portion, model)
        is_alone = _has_devices_to_itself(state, model, capacity)
        return portion.is_planned or (is_alone and _has_whole_model(state, portion, model))
    if planned := state.planned.portion_for(policy, capacity):
        return portion is not planned and not _has_engine_on(model, planned)
    if beside_pins := preferred(state, model, portion.device_group):
        return portion is not beside_pins
    lacks_room = portion.unpinned_bytes < state.planned.share_bytes_with(policy, capacity)
    return lacks_room or portion.is_planned or _has_whole_model(state, portion, model)


def _has_devices_to_itself(
    state: ClusterState, model: ModelRecord, capacity: DeviceCapacity
) -> bool:
    """Return whether the model's automatic share is whole devices, which no other model needs."""
    policy = model.policy
    is_whole = policy.has_auto_share and policy.takes_whole_devices(capacity)
    return is_whole and all_fit(state, capacity)


def _has_engine_on(model: ModelRecord, portion: DevicePortion) -> bool:
    return any(portion in engine.portions and not engine.terminating for engine in model.engines)


def _has_whole_model(state: ClusterState, portion: DevicePortion, besides: ModelRecord) -> bool:
    """Return whether the portion is for another model, to which the plan gives whole devices."""
    capacity = portion.capacity
    return any(
        engine.pinned or (engine is engine.model.engines[0] and all_fit(state, capacity))
        for engine in portion.engines
        if engine.model.policy.takes_whole_devices(capacity)
        and engine.model.policy.place_on(capacity) is None
        and not (engine.terminating or engine.model.revision_key[0] == besides.revision_key[0])
    )
