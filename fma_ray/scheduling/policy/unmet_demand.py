"""Works out what more GPUs would be used for, so that Ray's autoscaler can be asked for them."""

from fractions import Fraction

from fma_ray.protocol.shares import DeviceCapacity
from fma_ray.scheduling.policy import placement, replicas
from fma_ray.scheduling.state import ClusterState, ModelRecord, Trigger
from fma_ray.scheduling.views import UnmetDemand

# A request that found no place counts as demand for this long, though it has been rejected.
NO_PLACE_MEMORY_S = 60.0
# What a new GPU is taken to be like, in a cluster that has never had one.
_DEFAULT_GPU = DeviceCapacity(memory_bytes=80 * 2**30, reserve=0.1)


def of_model(state: ClusterState, model: ModelRecord, now_s: float) -> UnmetDemand | None:
    """Return the model's demand for more GPUs, or None if it has none that they would meet."""
    if model.failure and model.failure.failed_starts:  # It would fail on a new GPU too.
        return None
    if model.awaits_size(now_s) and state.topology.index.device_groups:
        return None
    unplaced = _engines_without_place(state, model, now_s)
    if not (unplaced or _is_late(model, now_s)):
        return None
    capacity = new_gpu_for(state, model)
    if capacity is None:
        return None
    return UnmetDemand(
        fraction=_fraction_of(capacity, model),
        devices=model.policy.share_on(capacity).devices,
        engines=unplaced or 1,
        only_late=not unplaced,
    )


def new_gpu_for(state: ClusterState, model: ModelRecord) -> DeviceCapacity | None:
    """Return the kind of new GPU of which the model would take most, or None if none would help.

    New GPUs are taken to be of the kinds seen so far. They do not help where all are borrowed.
    """
    capacities = state.topology.index.capacities_ever_seen
    only_borrowed = not capacities and any(state.topology.portions_by_launcher.values())
    if model.removed or only_borrowed or state.closing:
        return None
    large_enough = (
        capacity
        for capacity in capacities or [_DEFAULT_GPU]
        if capacity.holds(model.policy.share_on(capacity), model.weight_bytes)
    )
    return max(large_enough, key=lambda capacity: _fraction_of(capacity, model), default=None)


def _fraction_of(capacity: DeviceCapacity, model: ModelRecord) -> Fraction:
    return Fraction(model.policy.share_bytes_on(capacity), capacity.usable_bytes)


def _engines_without_place(state: ClusterState, model: ModelRecord, now_s: float) -> int:
    """Count the pinned engines that have no room, or else 1 if a request has lately found none."""
    pins = sum(
        reservation in state.reservations.unplaced and reservation.lacks_room
        for reservation in model.reservations.values()
    )
    if not model.activation:
        pins += max(0, model.policy.min_replicas - len(model.pinned_replicas))
    if pins:
        return pins
    has_place = model.activation or any(engine.active for engine in model.engines)
    if has_place or now_s >= model.no_place_at_s + NO_PLACE_MEMORY_S:
        return 0
    return 0 if placement.best_place(state, model, Trigger.REQUEST, now_s) else 1


def _is_late(model: ModelRecord, now_s: float) -> bool:
    """Return whether the model's requests have waited beyond max_wait, or it cannot scale up."""
    activation = model.activation
    if activation is None:
        return replicas.should_grow(model, now_s)
    is_for_requests = activation.trigger is Trigger.REQUEST
    return is_for_requests and not activation.downloading and now_s > activation.deadline_s
