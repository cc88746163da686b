"""Handles launchers that join, drain or are lost, and adopts the engines that already run.

Launchers outlive the controller, so after a restart the state is rebuilt from what they report.
"""

from fma_ray.protocol.engine import DiscoveredEngine, Drain, EngineState, StartKind
from fma_ray.scheduling import events
from fma_ray.scheduling.planner import resizer
from fma_ray.scheduling.policy import placement, planned_devices
from fma_ray.scheduling.state import ClusterState, DevicePortion

# The scheduler cannot follow the drain of an engine that it has not adopted, so that has a limit.
_UNFOLLOWED_DRAIN = Drain(timeout_s=120.0)


def on_launcher_joined(state: ClusterState, event: events.LauncherJoined) -> None:
    lacking = [c for c in event.capacities.values() if not planned_devices.all_fit(state, c)]
    with state.adding_launcher(event) as portions:
        for found in event.engines:
            # Nobody would report the end of a start that the previous controller ordered.
            is_starting = found.state is EngineState.STARTING
            if is_starting or any(device not in portions for device in found.devices):
                state.engines.stop_unknown(event.launcher, found.engine, _UNFOLLOWED_DRAIN)
            else:
                _adopt(state, found, tuple(portions[device] for device in found.devices))
    if any(planned_devices.all_fit(state, capacity) for capacity in lacking):
        # Models that have taken turns can now have devices of their own.
        resizer.take_plan(state, [model.policy for model in state.models if not model.removed])
    else:
        resizer.compare_with_plan(state, list(portions.values()))


def on_launcher_lost(state: ClusterState, event: events.LauncherLost) -> None:
    if event.launcher in state.topology.portions_by_launcher:
        for model in state.remove_launcher(event.launcher):
            state.prewarm_queue.request_preload(model)


def on_nodes_draining(state: ClusterState, event: events.NodesDraining) -> None:
    """Record which nodes drain. `planner/evacuation.py` then stops their engines."""
    resizer.compare_with_plan(state, state.set_draining(event))


def on_initial_sync_done(state: ClusterState) -> None:
    models = state.finish_initial_sync()
    state.models.review_in_order(placement.in_packing_order(state, models))


def on_external_engine_discovered(
    state: ClusterState, event: events.ExternalEngineDiscovered
) -> None:
    portions = tuple(state.topology.external_portion(device) for device in event.engine.devices)
    _adopt(state, event.engine, portions)


def _adopt(
    state: ClusterState, found: DiscoveredEngine, portions: tuple[DevicePortion, ...]
) -> None:
    model = state.models.get_or_create(found.model)
    for reservation in list(model.reservations.values()):
        if reservation.engine_id == found.engine:  # It was about to start this very engine.
            state.reservations.unplace(reservation)
    engine = state.engines.adopt(found, model, portions)
    if model.removed or found.revision != model.policy.revision:
        state.engines.retire(engine, "its model has changed, or is gone")
    elif engine.serving:
        state.waiters.admit_all(engine, StartKind.AWAKE)
    state.shared.adopt(engine, found)
