"""Handles requests for a model, and administrators' commands."""

from fma_ray.errors import FmaError
from fma_ray.protocol.engine import EngineState
from fma_ray.scheduling import events
from fma_ray.scheduling.planner import admission, explain
from fma_ray.scheduling.state import ClusterState, ModelRecord, Waiter

_COMMANDED = "an administrator asked for it"


def on_model_requested(state: ClusterState, event: events.ModelRequested) -> None:
    model = _configured_model_or_reject(state, event)
    if model is None:
        return
    model.history.record_requests(1, state.now_s)
    model.history.queued_requests.increase(1, state.now_s)
    if not model.waiters:
        _sample_contention(model, state.now_s)
    waiter = Waiter(
        since_s=state.now_s,
        ticket=not event.manual,
        device_deadline_s=state.now_s + event.device_wait_s,
    )
    is_waiting = admission.submit(state, model, event.waiter, waiter)
    if is_waiting and event.manual:
        state.models.end_backoff(model)


def on_admin_command(state: ClusterState, event: events.AdminCommand) -> None:
    model = _configured_model_or_reject(state, event)
    if model is None:
        return
    engines = model.engines
    if event.target is EngineState.ASLEEP:
        if reason := _why_pinned(model):
            state.waiters.reject(event.waiter, FmaError("pinned", reason))
            return
        engines = [e for e in engines if e.state is not EngineState.ASLEEP or e.paused]
    else:
        state.cancel_activations(model)
        state.shared.drop_all(model, _COMMANDED)
        # Requests that wait for a start are rejected with it. Others get a new engine.
        if all(engine.state is EngineState.STARTING for engine in engines):
            stopped = FmaError("unavailable", f"{model.name} was stopped.")
            state.waiters.reject_all(model.waiters, stopped)
    state.waiters.add_command(event.waiter, engines, event.target)
    for engine in engines:
        state.engines.set_target_state(engine, event.target, _COMMANDED)


def on_stop_requested(state: ClusterState, event: events.StopRequested) -> None:
    if engine := state.engines.get(event.engine):
        state.engines.stop_for_bridge(engine, event.reason)


def _sample_contention(model: ModelRecord, now_s: float) -> None:
    sleepers = [engine for engine in model.engines if engine.state is EngineState.ASLEEP]
    blocked = sum(engine.is_blocked(now_s) for engine in sleepers)
    model.history.cluster.record_contention(len(sleepers), blocked, now_s)


def _configured_model_or_reject(
    state: ClusterState, event: events.ModelRequested | events.AdminCommand
) -> ModelRecord | None:
    model = state.models.get(event.model)
    if model is None or model.removed:
        state.waiters.reject(event.waiter, explain.removed_error(event.model))
        return None
    return model


def _why_pinned(model: ModelRecord) -> str | None:
    if model.policy.min_replicas:
        return f"replicas.min keeps {model.name} awake. Set it to 0 first."
    if reservation := next(iter(model.reservations.values()), None):
        return f"{model.name} is kept awake by {reservation.label}. Delete that first."
    return None
