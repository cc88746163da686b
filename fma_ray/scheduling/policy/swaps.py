"""The rules of shared engines: which engine a model may be swapped into, and when it needs its own.

An engine serves one model of its group at a time. A swap costs about as much as a wake if the
engine has kept the model's image, and otherwise one load of the checkpoint. But requests cannot be
paused across a swap, so it has to wait for them. A model therefore gets an engine of its own if
they take too long, and also if it keeps taking turns with another while there is room for both.
"""

from fma_ray.protocol.engine import EngineState
from fma_ray.scheduling.policy import pausing, preemption
from fma_ray.scheduling.state import (
    DevicePortion,
    EngineRecord,
    ModelRecord,
    PendingActivation,
    Trigger,
)

TRIGGERS = frozenset({Trigger.REQUEST, Trigger.PRELOAD, Trigger.OWN_ENGINE})
# An overdue swap waits for a drain for this fraction of max_wait, or of a start if that is less.
_PATIENCE_FRACTION = 0.5
# A model wants an engine of its own once its `contested_swaps` exceed this.
_CONTESTED_SWAPS = 2.0


def is_allowed(swap: PendingActivation, now_s: float) -> bool:
    """Return whether the activation's model may take its engine, now or once that is free."""
    engine, model = swap.engine, swap.model
    assert engine is not None
    if swap.trigger not in TRIGGERS or not (_shares(model) and _shares(engine.model)):
        return False
    if engine.ends or engine.pinned or engine.reservation or engine.borrowed:
        return False
    if not _suits_share(engine, model):
        return False
    if model in engine.kept:
        return True
    if _risks_old_weights(engine, model):
        return False
    # One model whose files are bad must not keep ending the engine of a whole group.
    may_load = model.may_start(now_s) and not model.ended_engine
    return bool(may_load and engine.group and model.group and engine.group.admits(model.group))


def is_stuck(swap: PendingActivation, now_s: float) -> bool:
    """Return whether an overdue swap waits for requests that any other engine could have paused.

    The model then has to use another engine, so that its wait stays bounded.
    """
    engine = swap.engine
    assert engine is not None
    if not engine.in_flight or now_s < swap.deadline_s:
        return False
    if engine.paused or engine.state is EngineState.SLEEPING:
        return True
    if engine.state is not EngineState.DRAINING or engine.pausable < engine.in_flight:
        return False
    start_s = swap.model.history.cost_s[EngineState.STARTING]
    patience_s = _PATIENCE_FRACTION * min(swap.model.policy.max_wait_s, start_s)
    is_about_to_finish = now_s < pausing.finish_by_s(engine, swap, now_s)
    has_drained_long = now_s >= engine.since_s + patience_s
    return has_drained_long and pausing.may_pause(engine) and not is_about_to_finish


def wants_own_engine(model: ModelRecord, now_s: float) -> bool:
    """Return whether the model keeps displacing other models from engines that they are using."""
    if model.activation or any(engine.prewarm for engine in model.engines):
        return False
    return model.history.contested_swaps.at(now_s) > _CONTESTED_SWAPS


def has_room_beside_group(
    portion: DevicePortion, activation: PendingActivation, now_s: float
) -> bool:
    """Return whether the activation's engine could be awake together with those that are in use.

    All the other engines of its group count as in use, or it would be of no more use than they are.
    """
    own, model = activation.engine, activation.model
    if portion.device.starting or (own and (own.was_used_lately(now_s) or own.in_flight)):
        return False
    taken_bytes = sum(
        engine.share_bytes
        for engine in portion.engines
        if engine is not own and (is_of_group(engine, model) or _is_in_use(engine, now_s))
    )
    return taken_bytes + activation.share_bytes <= portion.capacity.usable_bytes


def is_of_group(engine: EngineRecord, model: ModelRecord) -> bool:
    """Return whether the engine is of a kind that the model can share."""
    if not (engine.group and model.group and _shares(model)):
        return False
    return engine.group.admits(model.group) and not engine.ends


def successor(engine: EngineRecord, now_s: float) -> ModelRecord:
    """Return the model to which a sleeper goes when its own is stopped: the next to be needed."""
    return max(
        engine.kept, key=lambda model: (bool(model.waiters), model.history.requests_per_s(now_s))
    )


def _suits_share(engine: EngineRecord, model: ModelRecord) -> bool:
    """Return whether the model may have the engine's share, and take it from the engine's model.

    The models of a group need the same memory, so any automatic share will do for all of them. But
    one that is planned to be awake beside the others shares only with its own other revision.
    """
    policy, capacity = model.policy, engine.portions[0].capacity
    if not policy.has_auto_share:
        return engine.share == policy.share
    if max(engine.share.devices, policy.share_on(capacity).devices) > 1:
        return False
    is_same_model = engine.model.revision_key[0] == model.revision_key[0]
    return is_same_model or policy.place_on(capacity) is None


def _risks_old_weights(engine: EngineRecord, model: ModelRecord) -> bool:
    """Return whether a trial's load could end an engine that has weights whose files are gone."""
    trial = model.policy.trial_of
    if trial is None or not trial.replaces_files:
        return False
    return any(other.policy.evict_last for other in (engine.model, *engine.kept))


def _shares(model: ModelRecord) -> bool:
    return model.policy.shares_engine and not model.reservations


def _is_in_use(engine: EngineRecord, now_s: float) -> bool:
    if engine.state is EngineState.ASLEEP:
        return engine.paused > 0
    return engine.pinned or not preemption.are_quiet([engine], now_s)
