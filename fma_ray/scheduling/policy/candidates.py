"""Lists the wakes, swaps and starts that are possible for a model, among which placement chooses.

Only a few promising ones are listed, so that the cost does not grow with the cluster.
"""

from collections.abc import Container, Iterable, Iterator
from itertools import islice

from fma_ray.protocol.shares import DeviceGroup
from fma_ray.scheduling.policy import (
    eviction,
    kept_images,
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

# The most portions of each device group for a start, and the most engines for a first load.
_CANDIDATES = 4
# A start is also considered on this many launchers that have the weights, or are downloading them.
_LAUNCHERS_WITH_WEIGHTS = 2


def find_wakes(
    state: ClusterState, model: ModelRecord, trigger: Trigger, now_s: float
) -> list[PendingActivation]:
    """Return an activation for each of the model's engines that could be brought back."""
    wakes = (
        PendingActivation(model, trigger, engine.portions, engine, now_s)
        for engine in model.engines
        if not (engine.terminating or engine.active or engine.pinned)
    )
    return [wake for wake in wakes if all(_may_use(state, p, wake, now_s) for p in wake.portions)]


def find_swaps(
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
        if not (engine.model is model or model in engine.kept) and engine.portions[0].is_placeable
    ]
    if len(others) > _CANDIDATES:
        others.sort(key=rank)
    return [*swaps_into(model.kept_in), *islice(swaps_into(others), _CANDIDATES)]


def find_starts(
    state: ClusterState,
    model: ModelRecord,
    trigger: Trigger,
    now_s: float,
    avoided: Container[str] = (),
) -> Iterator[PendingActivation]:
    """Yield starts of a new engine on a few promising portions, outside the `avoided` launchers."""
    index = state.topology.index
    count = 1 if trigger in PREWARMING else _CANDIDATES  # Nobody waits for a prewarmed engine.
    if model.failure:
        count += len(model.failure.failed_on)

    def first_starts_on(portions: Iterable[DevicePortion]) -> Iterator[PendingActivation]:
        allowed = (portion for portion in portions if portion.launcher not in avoided)
        starts = (_start_on(state, portion, model, trigger, now_s) for portion in allowed)
        return islice(filter(None, starts), count)

    for group in index.device_groups:
        if not _may_start_in(group, model, now_s):
            continue
        if state.planned and (preferred := planned_devices.preferred(state, model, group)):
            yield from first_starts_on([preferred])
        least_used = index.least_used_first(group)
        # A preempting activation searches until it finds room. Pinned portions sort last, so the
        # search is rarely long.
        if trigger not in PREEMPTING:
            least_used = islice(least_used, 2 * _CANDIDATES)
        yield from first_starts_on(least_used)
        if trigger is Trigger.PIN:
            share_bytes = model.policy.share_bytes_on(group.capacity)
            yield from first_starts_on(index.fullest_first(group, share_bytes))
    if trigger in PREEMPTING:
        yield from first_starts_on(_portions_near_weights(state, model, now_s))


def _portions_near_weights(
    state: ClusterState, model: ModelRecord, now_s: float
) -> Iterator[DevicePortion]:
    """Yield the least used portion of each launcher that has lately fetched the model."""
    for launcher in [*model.fetching_on, *reversed(model.fetched_on)][:_LAUNCHERS_WITH_WEIGHTS]:
        portions = [
            portion
            for portion in state.topology.portions_by_launcher[launcher]
            if portion.is_placeable and _may_start_in(portion.device_group, model, now_s)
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
    further = start.share.devices - 1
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
    if not portion.is_placeable or portion.unpinned_bytes < activation.share_bytes:
        return False
    # A second engine on one device is of use only if both are to be awake together.
    is_lone_start = activation.engine is None and trigger in (Trigger.REQUEST, Trigger.STANDBY)
    if is_lone_start and any(not engine.terminating for engine in replicas_on(portion, model)):
        return False
    if trigger in PREEMPTING:
        return True
    may_wait = state.planned and trigger in (Trigger.PRELOAD, Trigger.RESTART)
    if may_wait and planned_devices.is_worth_avoiding(state, portion, model):
        return False
    if trigger is Trigger.RESTART:
        queued = (a for a in portion.activations if a.model is not model)
        return activation.share_bytes + sum(a.share_bytes for a in queued) <= portion.free_bytes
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
    if has_queue_or_operation(portion):
        return False
    own = None if activation.is_swap else activation.engine
    residents = [engine for engine in portion.resident_engines if engine is not own]
    free_bytes = portion.capacity.usable_bytes - sum(engine.share_bytes for engine in residents)
    lacking_bytes = activation.share_bytes - free_bytes
    victims = preemption.select_victims_for(activation, residents, lacking_bytes, now_s)
    if any(victim.model is activation.model and victim.active for victim in victims or ()):
        return False
    return preemption.may_displace(activation, victims, now_s)


def has_queue_or_operation(portion: DevicePortion) -> bool:
    return bool(portion.activations or portion.device.switching or portion.device.starting)


def _may_start_in(group: DeviceGroup, model: ModelRecord, now_s: float) -> bool:
    if model.awaits_size(now_s) and group.capacity not in model.policy.planned:
        return False
    return group.holds(model.policy.share_on(group.capacity), model.weight_bytes)


def replicas_on(portion: DevicePortion, model: ModelRecord) -> Iterator[EngineRecord]:
    """Iterate over the model's engines on the portion's device, under any launcher."""
    return (e for e in model.engines if any(own.device is portion.device for own in e.portions))
