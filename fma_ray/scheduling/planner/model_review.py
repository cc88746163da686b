"""The first stage of planning: works out what one model needs, and where it should queue for it."""

import math

from fma_ray.protocol.engine import EngineState
from fma_ray.scheduling.planner import admission, evacuation, reservation_review, resizer
from fma_ray.scheduling.policy import (
    estimates,
    kept_images,
    pausing,
    placement,
    preemption,
    replicas,
    swaps,
)
from fma_ray.scheduling.state import (
    PREEMPTING,
    PREWARMING,
    ClusterState,
    EngineRecord,
    LoadTrend,
    ModelRecord,
    PendingActivation,
    Trigger,
)
from fma_ray.units import format_seconds

# A model that waits, or that has found no place, looks for a better place this often.
RECONSIDER_S = 2.0
# A change of place has to gain this much, or a model would alternate between two similar places.
_MIN_GAIN_S = 0.5


def review(state: ClusterState, model: ModelRecord) -> float:
    """Bring the model's pins, replicas and activation up to date. Return when to do so again."""
    wake = model.activation
    if wake and wake.engine and wake.engine.active and not wake.is_swap:
        state.activations.dequeue(model)
    _queue_resumes(state, model)
    has_unplaced_reservation = reservation_review.review(state, model)
    _update_pins(state, model)
    # Most models have one replica at most, and then there is no trend to follow.
    if model.policy.max_replicas > 1 or sum(engine.active for engine in model.engines) > 1:
        _remove_surplus_replica(state, model)
    else:
        state.models.record_trend(model, LoadTrend.STEADY)
    review_at_s = _apply_idle_sleep(state, model)
    if model.device_waiters:
        _retry_device_waiters(state, model)
    wants_engine = _update_activation(state, model)
    if state.topology.draining_nodes:
        review_at_s = min(review_at_s, evacuation.review(state, model))
    if model.device_waiters:
        review_at_s = min(review_at_s, model.device_deadline_s)
    waits_to_pin = _postponed_pins(model) or any(
        r.bound and r.activation for r in model.reservations.values()
    )
    if wants_engine and model.awaits_size(state.now_s):
        review_at_s = min(review_at_s, model.size_due_s)
    if wants_engine or has_unplaced_reservation or model.device_waiters or waits_to_pin:
        return min(review_at_s, state.now_s + RECONSIDER_S)
    return review_at_s


def reconsider_place(state: ClusterState, model: ModelRecord) -> None:
    """Move the model's requests to a better place, if there is one. Their wait is not reset."""
    current, now_s = model.activation, state.now_s
    if current is None or current.trigger is not Trigger.REQUEST:
        return
    best = placement.best_place(state, model, Trigger.REQUEST, now_s)
    if best is None:
        return
    # A drain that has begun is not given up for another, or the two could alternate for ever.
    has_begun = current.has_its_room and current.engine and not current.engine.serving
    if has_begun and best.is_swap and best.engine and best.engine.in_flight:
        return
    is_same_queue = best.portions == current.portions
    if is_same_queue and (best.engine is current.engine or not (best.is_swap or current.is_swap)):
        return
    gain_s = placement.cost_s(state, current, now_s) - placement.cost_s(state, best, now_s)
    # An overdue activation's wait is bounded where it is. It must not begin a new wait elsewhere.
    is_free = model.has_files_on(best.launcher) and not estimates.is_contested(best, now_s)
    if gain_s > _MIN_GAIN_S and (is_free or is_same_queue or now_s < current.deadline_s):
        _enqueue(state, best)


def wake_instead_of_start(state: ClusterState, sleeper: EngineRecord) -> None:
    """Give a model's requests to its sleeper, if that is sooner than the start that they wait for.

    They began the start because the sleeper's device was busy. It goes on as a standby replica.
    """
    model, now_s = sleeper.model, state.now_s
    coming = [engine for engine in model.engines if engine.active]
    if len(coming) != 1 or coming[0].state is not EngineState.STARTING or coming[0].pinned:
        return
    wake = placement.unhindered_wake(state, sleeper, now_s)
    if wake is None:
        return
    start_left_s = coming[0].since_s + model.history.cost_s[EngineState.STARTING] - now_s
    if placement.cost_s(state, wake, now_s) + _MIN_GAIN_S < start_left_s:
        state.engines.make_standby(coming[0])
        state.activations.enqueue(wake)


def _queue_resumes(state: ClusterState, model: ModelRecord) -> None:
    """Queue a wake for each sleeper that holds paused requests, for as long as it holds some."""
    for engine in model.engines:
        if engine.paused and engine.state is EngineState.ASLEEP:
            if not engine.activation:
                state.activations.enqueue(
                    PendingActivation(
                        model, Trigger.RESUME, engine.portions, engine, engine.paused_since_s
                    )
                )
        elif engine.activation:
            state.activations.dequeue(engine)


# The model's activation


def _update_activation(state: ClusterState, model: ModelRecord) -> bool:
    """Keep, replace or drop the model's activation. Return whether it needs a further engine."""
    trigger = _trigger(state, model)
    if model.activation and not _is_still_valid(model.activation, trigger, state.now_s):
        if model.activation.is_swap:
            state.withdraw(model.activation)
        else:
            state.activations.dequeue(model)
    if trigger and not model.activation:
        if activation := _find_place(state, model, trigger):
            _enqueue(state, activation)
        elif trigger in PREEMPTING and model.waiters and not _may_yet_be_served(state, model):
            admission.reject_or_await_device(state, model)
    if model.wants_restart and not (trigger is Trigger.RESTART and model.activation):
        state.models.cancel_restart(model)
    # A failed start makes its launcher look at the files again, also for these activations.
    for activation in model.all_activations:
        state.activations.ensure_fetch(activation)
    return trigger is not None


def _find_place(
    state: ClusterState, model: ModelRecord, trigger: Trigger
) -> PendingActivation | None:
    best = placement.best_place(state, model, trigger, state.now_s)
    may_resize = trigger in PREEMPTING and _could_start(model, state.now_s)
    if may_resize and resizer.make_room_beside_pins(state, model, best):
        return placement.best_place(state, model, trigger, state.now_s)
    return best


def _could_start(model: ModelRecord, now_s: float) -> bool:
    return model.may_start(now_s) and not model.awaits_size(now_s)


def _may_yet_be_served(state: ClusterState, model: ModelRecord) -> bool:
    """Return whether the requests of a model that has no place should keep waiting."""
    awaits_size = model.awaits_size(state.now_s) and state.topology.index.device_groups
    return bool(awaits_size) or _has_engine_coming(model)


def _trigger(state: ClusterState, model: ModelRecord) -> Trigger | None:
    """Return the strongest reason for which the model needs a further engine, if it has one."""
    if _lacks_pinned_replica(state, model):
        return Trigger.PIN
    if model.waiters and not _has_engine_coming(model):
        return Trigger.REQUEST
    if model.wants_restart and not _has_engine_coming(model):
        return Trigger.RESTART
    return Trigger.SCALE_UP if replicas.should_grow(model, state.now_s) else None


def _lacks_pinned_replica(state: ClusterState, model: ModelRecord) -> bool:
    lacking = model.policy.min_replicas - len(model.pinned_replicas)
    may_pin = state.initial_sync_done and not state.closing
    return may_pin and lacking > 0 and lacking > _postponed_pins(model)


def _postponed_pins(model: ModelRecord) -> int:
    """Count the engines that serve unpinned until other engines' requests have finished."""
    if not model.policy.min_replicas:
        return 0
    return sum(map(_is_pin_postponed, model.engines))


def _is_pin_postponed(engine: EngineRecord) -> bool:
    if engine.pinned or engine.terminating or engine.node.draining:
        return False
    stranded = pausing.stranded_by_pins(engine.portions, engine)
    # An engine that takes new requests may never finish, unless a pending pin makes it drain.
    return stranded is not None and (engine.active or stranded.terminating)


def _has_engine_coming(model: ModelRecord) -> bool:
    """Return whether the model's requests will be served without an activation of their own."""
    return any(engine.active for engine in model.engines) or any(
        reservation.bound and reservation.activation for reservation in model.reservations.values()
    )


def _is_still_valid(activation: PendingActivation, trigger: Trigger | None, now_s: float) -> bool:
    """Return whether the activation is still what its model needs, and can still be met."""
    model, portions = activation.model, activation.portions
    is_undisturbed_prewarm = trigger is None and activation.trigger in PREWARMING
    if activation.trigger is not trigger and not is_undisturbed_prewarm:
        return False
    if activation.is_swap:
        if not swaps.is_allowed(activation, now_s) or swaps.is_stuck(activation, now_s):
            return False
    elif activation.engine:
        if activation.engine.terminating:
            return False
    elif not (
        model.may_start(now_s)
        and portions[0].device_group.holds(activation.share, model.weight_bytes)
    ):
        return False
    # A pending pin has already been subtracted from `unpinned_bytes`.
    needed_bytes = 0 if activation.trigger is Trigger.PIN else activation.share_bytes
    return all(portion.unpinned_bytes >= needed_bytes for portion in portions)


def _enqueue(state: ClusterState, activation: PendingActivation) -> None:
    engine = activation.engine
    if engine and engine.state is EngineState.STARTING and not activation.is_swap:
        # It was being prewarmed. Its start is under way, so there is nothing to queue for.
        state.activations.dequeue(activation.model)
        state.engines.keep_awake(engine)
    else:
        state.activations.enqueue(activation)


def _retry_device_waiters(state: ClusterState, model: ModelRecord) -> None:
    trigger = Trigger.PIN if _lacks_pinned_replica(state, model) else Trigger.REQUEST
    has_place = (
        (model.activation and model.activation.trigger in PREEMPTING)
        or _may_yet_be_served(state, model)
        or _find_place(state, model, trigger)
    )
    if has_place:
        admission.resubmit_device_waiters(state, model)
    else:
        admission.reject_or_await_device(state, model)


# The model's awake engines


def _update_pins(state: ClusterState, model: ModelRecord) -> None:
    """Pin or unpin engines that are awake already, towards replicas.min."""
    pinned = model.pinned_replicas
    for engine in pinned[model.policy.min_replicas :]:
        state.engines.unpin(engine)
    lacking = model.policy.min_replicas - len(pinned)
    if model.activation and model.activation.trigger is Trigger.PIN:
        lacking -= 1
    for engine in model.engines:
        if lacking <= 0:
            return
        is_free = engine.active and not (engine.pinned or engine.target or engine.reservation)
        if is_free and placement.may_pin(state, engine, state.now_s):
            state.engines.pin(engine)
            lacking -= 1


def _remove_surplus_replica(state: ClusterState, model: ModelRecord) -> None:
    """Have one replica put to sleep, if there are too many or the load has stayed low."""
    now_s, max_replicas = state.now_s, model.policy.max_replicas
    state.models.record_trend(model, replicas.load_trend(model, now_s))
    if sum(e.serving and not e.node.draining for e in model.engines) > max_replicas:
        reason = f"replicas.max is {max_replicas}"
    elif replicas.should_shrink(model, now_s):
        reason = "its model's load has fallen"
    else:
        return
    if engine := replicas.replica_to_remove(model, now_s):
        state.engines.set_target_state(engine, EngineState.ASLEEP, reason)


def _apply_idle_sleep(state: ClusterState, model: ModelRecord) -> float:
    """Have idle engines put to sleep. Return when the next such sleep or load trend is due."""
    now_s = state.now_s
    due_s = [replicas.trend_due_s(model)]
    for engine in model.engines:
        if model.waiters and _drains_for_lack_of_requests(engine):
            state.engines.clear_target_state(engine)
        sleep_at_s = replicas.idle_sleep_at_s(engine, now_s)
        if now_s >= sleep_at_s:
            idle_for = format_seconds(model.policy.idle_sleep_s or 0)
            reason = f"it has been idle for {idle_for} (idle_sleep)"
            state.engines.set_target_state(engine, EngineState.ASLEEP, reason)
        due_s.append(sleep_at_s)
        if engine.kept:
            due_s.append(_sleep_to_move_image(state, engine))
    return min((at_s for at_s in due_s if at_s > now_s), default=math.inf)


def _sleep_to_move_image(state: ClusterState, engine: EngineRecord) -> float:
    """Have an idle shared engine sleep if its image is to move to host memory, or say when.

    Only a sleeper's image moves, and a shared engine would otherwise hardly ever sleep.
    """
    now_s = state.now_s
    if engine.pinned or engine.is_wanted or not engine.serving or engine.load(now_s):
        return math.inf
    if kept_images.displaced_by(engine, now_s) is None:
        return math.inf
    sleep_at_s = engine.used_at_s + preemption.QUIET_S
    if now_s >= sleep_at_s:
        reason = "it is idle, and its weights are to move from the disk to host memory"
        state.engines.set_target_state(engine, EngineState.ASLEEP, reason)
    return sleep_at_s


def _drains_for_lack_of_requests(engine: EngineRecord) -> bool:
    """Return whether the engine drains for a sleep that no command or requester Pod caused."""
    if engine.state is not EngineState.DRAINING or engine.target is None:
        return False
    return not (engine.terminating or engine.commands or engine.reservation or engine.borrowed)
