"""Decides what happens to a request: it is admitted, queued, kept for a new GPU, or rejected.

A request normally waits in its model's queue, and the model has one pending activation for all of
them. If no device can take the model, its requests are rejected with `no_device`. The exception is
a request that may wait for a missing worker, or for Ray's autoscaler to add a GPU. It stays in
`ModelRecord.device_waiters`, and is submitted again once the model has a place.
"""

import math

from fma_ray.errors import FmaError
from fma_ray.protocol.engine import EngineState, StartKind
from fma_ray.protocol.routing import least_loaded
from fma_ray.scheduling.planner import explain
from fma_ray.scheduling.policy import estimates, unmet_demand
from fma_ray.scheduling.state import ClusterState, ModelRecord, Waiter


def submit(state: ClusterState, model: ModelRecord, waiter_id: str, waiter: Waiter) -> bool:
    """Admit a request to an awake engine, or queue it if there is room. Return whether it waits."""
    now_s = state.now_s
    if serving := [engine for engine in model.engines if engine.serving]:
        engine = least_loaded(serving, lambda engine: engine.load(now_s))
        state.waiters.admit(waiter_id, engine, StartKind.AWAKE, ticket=waiter.ticket)
        return False
    waiting = len(model.waiters) + (len(model.device_waiters) if state.workers_missing else 0)
    if waiting >= model.policy.max_queue:
        state.waiters.reject(waiter_id, _queue_full_error(model, waiting, now_s))
        return False
    state.waiters.enqueue(model, waiter_id, waiter)
    return True


def reject_or_await_device(state: ClusterState, model: ModelRecord) -> None:
    """Reject the requests of a model that has no place, except those that may wait for a GPU."""
    now_s = state.now_s
    if model.may_start(now_s):
        state.models.record_no_place(model)
    error = explain.no_place_error(state, model, now_s)
    device_may_come = error.code == "no_device" and _device_may_come(state, model)
    room = model.policy.max_queue if device_may_come else 0
    state.waiters.await_device(model, from_worker=state.workers_missing)
    state.waiters.trim_device_waiters(model, room, error)


def resubmit_device_waiters(state: ClusterState, model: ModelRecord) -> None:
    """Submit the requests that have waited for a GPU. Their max_wait counts from this moment."""
    for waiter_id, waiter in state.waiters.take_device_waiters(model).items():
        submit(state, model, waiter_id, waiter._replace(since_s=state.now_s))


def _device_may_come(state: ClusterState, model: ModelRecord) -> bool:
    if state.closing:
        return False
    if state.workers_missing:
        return True
    # The deadlines of requests that waited for a worker were not meant for the autoscaler.
    waited_for_worker = model.awaits_worker and model.device_waiters
    return not waited_for_worker and bool(unmet_demand.new_gpu_for(state, model))


def _queue_full_error(model: ModelRecord, waiting: int, now_s: float) -> FmaError:
    if activation := model.activation:
        wait_s = estimates.wait_s(activation, now_s) + activation.duration_s
    else:
        cost_s = model.history.cost_s
        under_way_s = (cost_s.get(engine.state, 0.0) for engine in model.engines)
        wait_s = max(under_way_s, default=cost_s[EngineState.STARTING])
    message = f"{waiting} requests already wait for {model.name} (max_queue)."
    return FmaError("queue_full", message, retry_after_s=max(1, math.ceil(wait_s)))
