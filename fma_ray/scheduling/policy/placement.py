"""Chooses the devices on which a model wakes or starts.

A request goes wherever its first token is expected soonest. A pinned engine is packed onto the
fullest device that has room, so that whole devices stay free for the other models.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from fma_ray.protocol.engine import EngineState
from fma_ray.protocol.shares import DeviceGroup
from fma_ray.scheduling.policy import (
    estimates,
    eviction,
    kept_images,
    pausing,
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

# A start's cost is estimated on only this many portions of each device group, in any cluster.
_CANDIDATES = 4
# It is also estimated on this many launchers that have the weights, or are downloading them.
_LAUNCHERS_WITH_WEIGHTS = 2
_DOWNLOAD_BYTES_PER_S = 2e8
# An eviction is taken to cost what the sleeper would have saved in this time.
_EVICTION_HORIZON_S = 1800.0
# A device on which starts fail stays empty, and without this penalty would always look the best.
_FAILED_HERE_S = 1e6


class _Packing(NamedTuple):
    """How badly a place suits a pinned engine. As a sort key, it puts the best place first."""

    failed_here: bool
    other_worker_group: bool
    beside_pinned_replica: bool
    unpinned_bytes: int
    unpinned_bytes_of_launcher: int


def best_place(
    state: ClusterState, model: ModelRecord, trigger: Trigger, now_s: float
) -> PendingActivation | None:
    """Return the model's best wake, swap or start, not yet queued, or None if it has no place."""
    wakes = [] if trigger in PREWARMING else _wakes(state, model, trigger, now_s)
    if model.group and trigger in swaps.TRIGGERS:
        wakes += _swaps(state, model, trigger, now_s)
    if trigger is Trigger.REQUEST and len(wakes) == 1 and _is_unhindered(wakes[0], now_s):
        return wakes[0]  # This is the usual case, and needs no estimate.
    costs_s = {wake: cost_s(state, wake, now_s) for wake in wakes}
    if trigger is Trigger.REQUEST and costs_s:
        consider_starts = min(costs_s.values()) > model.history.cost_s[EngineState.STARTING]
    else:
        consider_starts = trigger is Trigger.PIN or not costs_s
    if consider_starts and model.may_start(now_s):
        costs_s |= {s: cost_s(state, s, now_s) for s in _starts(state, model, trigger, now_s)}
    if trigger is Trigger.PIN:
        keys = {a: (_packing(state, a), a.engine is None, costs_s[a]) for a in costs_s}
        return min(keys, key=keys.__getitem__, default=None)
    return min(costs_s, key=costs_s.__getitem__, default=None)


def unhindered_wake(
    state: ClusterState, sleeper: EngineRecord, now_s: float
) -> PendingActivation | None:
    """Return a wake of this sleeper for its model's requests, if it could begin at once."""
    wakes = _wakes(state, sleeper.model, Trigger.REQUEST, now_s)
    return next((w for w in wakes if w.engine is sleeper and _is_unhindered(w, now_s)), None)


def best_pinned_start(
    state: ClusterState, model: ModelRecord, now_s: float
) -> PendingActivation | None:
    """Return the best start of a new pinned engine, whether or not the model has a sleeper."""
    starts = _starts(state, model, Trigger.PIN, now_s)
    return min(starts, key=lambda s: (_packing(state, s), cost_s(state, s, now_s)), default=None)


def may_pin(state: ClusterState, engine: EngineRecord, now_s: float) -> bool:
    """Return whether an awake engine may be pinned where it is, as no new one would pack better."""
    model = engine.model
    if any(p.borrowed or p.unpinned_bytes < engine.share_bytes for p in engine.portions):
        return False
    if pausing.stranded_by_pins(engine.portions, engine):
        return False
    if not model.may_start(now_s):
        return True
    here = _packing(state, PendingActivation(model, Trigger.PIN, engine.portions, engine, now_s))
    return all(here <= _packing(state, s) for s in _starts(state, model, Trigger.PIN, now_s))


def has_quiet_devices(state: ClusterState, now_s: float) -> bool:
    """Return whether each device group has a portion that a prewarm could use, if it had room."""
    index = state.topology.index

    def is_quiet(portion: DevicePortion) -> bool:
        return not _has_queue_or_operation(portion) and preemption.are_quiet(
            portion.resident_engines, now_s
        )

    return all(is_quiet(next(index.least_used_first(group))) for group in index.device_groups)


def in_packing_order(state: ClusterState, models: Iterable[ModelRecord]) -> list[ModelRecord]:
    """Sort models for review, so that their pins pack well.

    Those that have pins go first, because they may release some. Then the largest go first.
    """
    capacities = [group.capacity for group in state.topology.index.device_groups]

    def key(model: ModelRecord) -> tuple[bool, int]:
        share = model.policy.share
        share_bytes = max((capacity.share_bytes(share) for capacity in capacities), default=0)
        return not any(engine.pinned for engine in model.engines), -share.devices * share_bytes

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


def _wakes(
    state: ClusterState, model: ModelRecord, trigger: Trigger, now_s: float
) -> list[PendingActivation]:
    """Return an activation for each of the model's engines that could be brought back."""
    wakes = (
        PendingActivation(model, trigger, engine.portions, engine, now_s)
        for engine in model.engines
        if not (engine.terminating or engine.active or engine.pinned)
    )
    return [wake for wake in wakes if all(_may_use(state, p, wake, now_s) for p in wake.portions)]


def _swaps(
    state: ClusterState, model: ModelRecord, trigger: Trigger, now_s: float
) -> list[PendingActivation]:
    """Return a swap into each engine that keeps the model's image, and into a few that do not."""

    def is_possible(swap: PendingActivation) -> bool:
        engine = swap.engine
        assert engine is not None
        # An overdue request must not begin to wait for the drain of yet another engine.
        is_too_late = engine.in_flight and trigger is Trigger.REQUEST and now_s >= swap.deadline_s
        if is_too_late or not swaps.is_allowed(swap, now_s):
            return False
        if not _may_use(state, engine.portions[0], swap, now_s):
            return False
        # Whether a second image fits shows only once the engine has made its first.
        return not engine.has_slept or kept_images.room_for(swap, now_s) is not None

    def rank(engine: EngineRecord) -> tuple[object, ...]:
        occupancy = state.topology.index.occupancy(engine.portions[0])
        return not model.has_files_on(engine.launcher), engine.in_flight > 0, occupancy

    def swaps_into(engines: Iterable[EngineRecord]) -> Iterator[PendingActivation]:
        found = (PendingActivation(model, trigger, e.portions, e, now_s) for e in engines)
        return filter(is_possible, found)

    others = [
        engine
        for engine in state.shared.engines_for(model)
        if not (engine.model is model or model in engine.kept or engine.borrowed)
    ]
    if len(others) > _CANDIDATES:
        others.sort(key=rank)
    return [*swaps_into(model.kept_in), *islice(swaps_into(others), _CANDIDATES)]


def _starts(
    state: ClusterState, model: ModelRecord, trigger: Trigger, now_s: float
) -> Iterator[PendingActivation]:
    """Yield starts of a new engine on a few promising portions."""
    index, share = state.topology.index, model.policy.share
    count = 1 if trigger in PREWARMING else _CANDIDATES  # Nobody waits for a prewarmed engine.
    if model.failure:
        count += len(model.failure.failed_on)

    def first_starts_on(portions: Iterable[DevicePortion]) -> Iterator[PendingActivation]:
        starts = (_start_on(state, portion, model, trigger, now_s) for portion in portions)
        return islice(filter(None, starts), count)

    for group in index.device_groups:
        if not _group_holds(group, model):
            continue
        least_used = index.least_used_first(group)
        # A preempting activation searches until it finds room. Pinned portions sort last, so the
        # search is rarely long.
        if trigger not in PREEMPTING:
            least_used = islice(least_used, 2 * _CANDIDATES)
        yield from first_starts_on(least_used)
        if trigger is Trigger.PIN:
            yield from first_starts_on(
                index.fullest_first(group, group.capacity.share_bytes(share))
            )
    if trigger in PREEMPTING:
        yield from first_starts_on(_portions_near_weights(state, model))


def _portions_near_weights(state: ClusterState, model: ModelRecord) -> Iterator[DevicePortion]:
    """Yield the least used portion of each launcher that has lately fetched the model."""
    for launcher in [*model.fetching_on, *reversed(model.fetched_on)][:_LAUNCHERS_WITH_WEIGHTS]:
        portions = [
            portion
            for portion in state.topology.portions_by_launcher[launcher]
            if not portion.borrowed and _group_holds(portion.device_group, model)
        ]
        if portions:
            yield min(portions, key=state.topology.index.occupancy)


def _start_on(
    state: ClusterState, portion: DevicePortion, model: ModelRecord, trigger: Trigger, now_s: float
) -> PendingActivation | None:
    """Return a start on `portion`, and on its least used peers if the model needs several."""
    start = PendingActivation(model, trigger, (portion,), None, now_s)
    if not _may_use(state, portion, start, now_s):
        return None
    further = model.policy.share.devices - 1
    if not further:
        return start
    peers = [p for p in portion.peers if p is not portion and _may_use(state, p, start, now_s)]
    if len(peers) < further:
        return None
    chosen = [portion, *sorted(peers, key=state.topology.index.occupancy)[:further]]
    in_device_order = tuple(peer for peer in portion.peers if peer in chosen)
    return PendingActivation(model, trigger, in_device_order, None, now_s)


def _may_use(
    state: ClusterState, portion: DevicePortion, activation: PendingActivation, now_s: float
) -> bool:
    model, trigger = activation.model, activation.trigger
    if portion.borrowed or portion.unpinned_bytes < activation.share_bytes:
        return False
    # A second engine on one device is of use only if both are to be awake together.
    is_lone_start = activation.engine is None and trigger in (Trigger.REQUEST, Trigger.STANDBY)
    if is_lone_start and any(not engine.terminating for engine in _replicas_on(portion, model)):
        return False
    if trigger in PREEMPTING:
        return True
    if trigger is Trigger.OWN_ENGINE:
        fits_budgets = activation.is_swap or eviction.has_room(
            portion, model, state.limits, now_s, may_drop_images=True
        )
        return fits_budgets and swaps.has_room_beside_group(portion, activation, now_s)
    # An engine that the model can share serves as its standby, at the cost of one load.
    is_standby = trigger is Trigger.STANDBY
    if is_standby and model.group and any(swaps.is_of_group(e, model) for e in portion.engines):
        return False
    if not _is_free_for_opportunist(portion, activation, now_s):
        return False
    if activation.is_swap or trigger is Trigger.SCALE_UP:
        return True
    if eviction.has_room(portion, model, state.limits, now_s):
        return True
    return is_standby and retention.may_replace_on(portion, model, now_s)


def _is_free_for_opportunist(
    portion: DevicePortion, activation: PendingActivation, now_s: float
) -> bool:
    """Return whether nobody waits for the portion, and only quiet engines would have to leave."""
    if _has_queue_or_operation(portion):
        return False
    own = None if activation.is_swap else activation.engine
    residents = [engine for engine in portion.resident_engines if engine is not own]
    free_bytes = portion.capacity.usable_bytes - sum(engine.share_bytes for engine in residents)
    lacking_bytes = activation.share_bytes - free_bytes
    victims = preemption.select_victims_for(activation, residents, lacking_bytes, now_s)
    if any(victim.model is activation.model and victim.active for victim in victims or ()):
        return False
    return preemption.are_quiet(victims, now_s)


def _has_queue_or_operation(portion: DevicePortion) -> bool:
    return bool(portion.activations or portion.device.switching or portion.device.starting)


def _packing(state: ClusterState, activation: PendingActivation) -> _Packing:
    portion = activation.portions[0]
    # If a model needs several devices, pins are also packed into few launchers.
    pack_launchers = state.models.any_needs_several_devices
    return _Packing(
        failed_here=_failed_here(activation),
        other_worker_group=_in_other_worker_group(activation),
        beside_pinned_replica=any(e.pinned for e in _replicas_on(portion, activation.model)),
        unpinned_bytes=portion.unpinned_bytes,
        unpinned_bytes_of_launcher=unpinned_bytes_of_peers(portion) if pack_launchers else 0,
    )


def _group_holds(group: DeviceGroup, model: ModelRecord) -> bool:
    return group.holds(model.policy.share, model.weight_bytes)


def _replicas_on(portion: DevicePortion, model: ModelRecord) -> Iterator[EngineRecord]:
    """Iterate over the model's engines on the portion's device, under any launcher."""
    return (e for e in model.engines if any(own.device is portion.device for own in e.portions))


def _in_other_worker_group(activation: PendingActivation) -> bool:
    """Return whether the place is outside the worker group named by the launcher config."""
    preferred = activation.model.policy.launcher_config
    return bool(preferred) and preferred != activation.portions[0].worker_group


def _failed_here(activation: PendingActivation) -> bool:
    failure = activation.model.failure
    if failure is None or not activation.loads_weights:
        return False
    return any(portion.device.id in failure.failed_on for portion in activation.portions)
