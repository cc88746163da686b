"""Chooses the devices on which a model wakes or starts.

A request goes wherever its first token is expected soonest. A pinned engine is packed onto the
fullest device that has room, so that whole devices stay free for the other models. Before either
comes the plan of automatic shares, which `planned_devices.py` applies.
"""

from collections.abc import Container, Iterable
from typing import NamedTuple

from fma_ray.protocol.engine import EngineState
from fma_ray.scheduling.policy import (
    candidates,
    estimates,
    eviction,
    pausing,
    planned_devices,
    preemption,
    retention,
    swaps,
)
from fma_ray.scheduling.state import (
    PREEMPTING,
    PREWARMING,
    ClusterState,
    DevicePortion,
    EngineRecord,
    ModelRecord,
    PendingActivation,
    Trigger,
)
from fma_ray.scheduling.state.portion_index import unpinned_bytes_of_peers

_DOWNLOAD_BYTES_PER_S = 2e8
# An eviction is taken to cost what the sleeper would have saved in this time.
_EVICTION_HORIZON_S = 1800.0
# A device on which starts fail stays empty, and without this penalty would always look the best.
_FAILED_HERE_S = 1e6
# A start that departs from the plan causes switches from then on, which outweighs any one wait.
_OFF_PLAN_S = 1e5


class _Packing(NamedTuple):
    """How badly a place suits a pinned engine. As a sort key, it puts the best place first."""

    failed_here: bool
    departs_from_plan: bool
    other_worker_group: bool
    beside_pinned_replica: bool
    unpinned_bytes: int
    unpinned_bytes_of_launcher: int


def best_place(
    state: ClusterState, model: ModelRecord, trigger: Trigger, now_s: float
) -> PendingActivation | None:
    """Return the model's best wake, swap or start, not yet queued, or None if it has no place."""
    if state.closing and trigger is not Trigger.REQUEST:
        return None
    wakes = [] if trigger in PREWARMING else candidates.find_wakes(state, model, trigger, now_s)
    if model.group and trigger in swaps.TRIGGERS:
        wakes += candidates.find_swaps(state, model, trigger, now_s)
    if trigger is Trigger.REQUEST and len(wakes) == 1 and _is_unhindered(wakes[0], now_s):
        return wakes[0]  # This is the usual case, and needs no estimate.
    costs_s = {wake: cost_s(state, wake, now_s) for wake in wakes}
    if trigger is Trigger.REQUEST and costs_s:
        consider_starts = min(costs_s.values()) > model.history.cost_s[EngineState.STARTING]
    else:
        consider_starts = trigger is Trigger.PIN or not costs_s
    if consider_starts and model.may_start(now_s):
        costs_s |= {
            s: cost_s(state, s, now_s) for s in candidates.find_starts(state, model, trigger, now_s)
        }
    if trigger is Trigger.PIN:
        keys = {a: (_packing(state, a), a.engine is None, costs_s[a]) for a in costs_s}
        return min(keys, key=keys.__getitem__, default=None)
    return min(costs_s, key=costs_s.__getitem__, default=None)


def unhindered_wake(
    state: ClusterState, sleeper: EngineRecord, now_s: float
) -> PendingActivation | None:
    """Return a wake of this sleeper for its model's requests, if it could begin at once."""
    wakes = candidates.find_wakes(state, sleeper.model, Trigger.REQUEST, now_s)
    return next((w for w in wakes if w.engine is sleeper and _is_unhindered(w, now_s)), None)


def best_pinned_start(
    state: ClusterState, model: ModelRecord, now_s: float, avoided: Container[str] = ()
) -> PendingActivation | None:
    """Return the best start of a new pinned engine, whether or not the model has a sleeper."""
    starts = candidates.find_starts(state, model, Trigger.PIN, now_s, avoided)
    return min(starts, key=lambda s: (_packing(state, s), cost_s(state, s, now_s)), default=None)


def may_pin(state: ClusterState, engine: EngineRecord, now_s: float) -> bool:
    """Return whether an awake engine may be pinned where it is, as no new one would pack better."""
    model = engine.model
    if any(not p.is_placeable or p.unpinned_bytes < engine.share_bytes for p in engine.portions):
        return False
    if pausing.stranded_by_pins(engine.portions, engine):
        return False
    if not model.may_start(now_s):
        return True
    here = _packing(state, PendingActivation(model, Trigger.PIN, engine.portions, engine, now_s))
    return all(
        here <= _packing(state, s) for s in candidates.find_starts(state, model, Trigger.PIN, now_s)
    )


def has_quiet_devices(state: ClusterState, now_s: float) -> bool:
    """Return whether each device group has a portion that a prewarm could use, if it had room."""
    index = state.topology.index

    def is_quiet(portion: DevicePortion) -> bool:
        return not candidates.has_queue_or_operation(portion) and preemption.are_quiet(
            portion.resident_engines, now_s
        )

    return all(is_quiet(next(index.least_used_first(group))) for group in index.device_groups)


def in_packing_order(state: ClusterState, models: Iterable[ModelRecord]) -> list[ModelRecord]:
    """Sort models for review, so that their pins pack well.

    Those that have pins go first, because they may release some. Then the largest go first.
    """
    capacities = [group.capacity for group in state.topology.index.device_groups]

    def key(model: ModelRecord) -> tuple[bool, int]:
        policy = model.policy
        sizes = (policy.share_on(kind).devices * policy.share_bytes_on(kind) for kind in capacities)
        return not any(engine.pinned for engine in model.engines), -max(sizes, default=0)

    return sorted(models, key=key)


def cost_s(state: ClusterState, activation: PendingActivation, now_s: float) -> float:
    """Estimate the seconds until the engine is ready, plus the delay to other models."""
    model, engine = activation.model, activation.engine
    if engine and engine.state is EngineState.STARTING and not activation.is_swap:
        return max(0.0, engine.since_s + model.history.cost_s[EngineState.STARTING] - now_s)
    total_s = estimates.wait_s(activation, now_s) + activation.duration_s
    total_s += estimates.preemption_cost_s(activation, now_s)
    start_s = model.history.cost_s[EngineState.STARTING]
    if not activation.loads_weights:
        return total_s
    if activation.trigger in PREEMPTING and not model.has_files_on(activation.launcher):
        fraction_left = 0.5 if model.fetching_on.get(activation.launcher) else 1.0
        total_s += fraction_left * (start_s + model.weight_bytes / _DOWNLOAD_BYTES_PER_S)
    if _failed_here(activation):
        total_s += _FAILED_HERE_S
    if planned_devices.departs_from_plan(state, activation):
        total_s += _OFF_PLAN_S
    if engine:
        return total_s
    full = (p for p in activation.portions if not eviction.has_room(p, model, state.limits, now_s))
    # The sleeper that it evicts may have to start again.
    lost_s = sum(_EVICTION_HORIZON_S * retention.least_worth_on(p, now_s) for p in full)
    total_s += min(start_s, lost_s)
    if _in_other_worker_group(activation):
        total_s += start_s
    return total_s


def _is_unhindered(wake: PendingActivation, now_s: float) -> bool:
    """Return whether a wake, or a swap to a kept image, has only idle engines in its way."""
    assert wake.engine is not None
    is_free = wake.engine.state is EngineState.ASLEEP or (wake.is_swap and wake.engine.serving)
    return is_free and not wake.loads_weights and not estimates.is_contested(wake, now_s)


def _packing(state: ClusterState, activation: PendingActivation) -> _Packing:
    portion = activation.portions[0]
    # If a model needs several devices, pins are also packed into few launchers.
    pack_launchers = state.models.any_needs_several_devices
    return _Packing(
        failed_here=_failed_here(activation),
        departs_from_plan=planned_devices.departs_from_plan(state, activation),
        other_worker_group=_in_other_worker_group(activation),
        beside_pinned_replica=any(
            e.pinned for e in candidates.replicas_on(portion, activation.model)
        ),
        unpinned_bytes=portion.unpinned_bytes,
        unpinned_bytes_of_launcher=unpinned_bytes_of_peers(portion) if pack_launchers else 0,
    )


def _in_other_worker_group(activation: PendingActivation) -> bool:
    """Return whether the place is outside the worker group named by the launcher config."""
    preferred = activation.model.policy.launcher_config
    return bool(preferred) and preferred != activation.portions[0].worker_group


def _failed_here(activation: PendingActivation) -> bool:
    failure = activation.model.failure
    if failure is None or not activation.loads_weights:
        return False
    return any(portion.device.id in failure.failed_on for portion in activation.portions)
