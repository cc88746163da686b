"""Handles what launchers report: the outcomes of operations and downloads, stats, and exits."""

from typing import assert_never

from fma_ray.protocol.engine import (
    DrainIncomplete,
    EngineSlept,
    EngineState,
    EngineStats,
    WakeDeferred,
)
from fma_ray.protocol.launcher import SwapRefused
from fma_ray.protocol.memory import Tier
from fma_ray.protocol.profile import ShareTooSmall
from fma_ray.scheduling import events
from fma_ray.scheduling.planner import explain, swapper
from fma_ray.scheduling.policy import swaps
from fma_ray.scheduling.state import ClusterState, EngineRecord, PendingActivation, Trigger
from fma_ray.scheduling.state.backoff import ModelFailure
from fma_ray.scheduling.state.lifecycle import ACTIVATING
from fma_ray.scheduling.views import FailedEngine

_PREWARMED = {
    Trigger.PRELOAD: "preloaded",
    Trigger.STANDBY: "a standby replica",
    Trigger.OWN_ENGINE: "an engine for its model alone",
}


def on_fetch_finished(state: ClusterState, event: events.FetchFinished) -> None:
    model = state.models.get(event.model)
    if model is None or event.launcher not in model.fetching_on:
        return
    was_cancelled = not model.fetching_on[event.launcher]
    state.models.end_fetch(model, event.launcher)
    launchers = {activation.launcher for activation in model.all_activations}
    if event.error and launchers and event.launcher not in launchers:
        return  # Its requests have moved to another launcher.
    if was_cancelled:  # An activation may have come since, which needs a download of its own.
        for activation in model.all_activations:
            state.activations.enqueue(activation)
    elif event.error:
        failure = ModelFailure(error=event.error, at_s=state.now_s, engine=None)
        portions = state.topology.portions_by_launcher[event.launcher]
        state.models.record_failed_start(model, failure, {p.device.id for p in portions})
    else:
        state.models.record_weights(model, event.weight_bytes, [event.launcher])
        state.models.record_group(model, event.group)
        swapper.replace_start(state, model)


def on_engine_event(state: ClusterState, engine: EngineRecord, event: events.EngineEvent) -> None:
    match event:
        case EngineStats():
            was_paused = engine.paused
            state.load.record_stats(engine, event)
            if event.memory and engine.has_slept:
                state.memory.record_sample(engine, event.memory)
            if not was_paused or engine.paused:
                return
            if engine.state is EngineState.ASLEEP:  # The last of its clients has left.
                _settle_sleep(state, engine)
        case events.EngineReady():
            if engine.state in ACTIVATING:  # Otherwise its start has been cancelled meanwhile.
                _on_ready(state, engine, event)
        case EngineSlept() if engine.swap_for:
            _on_drained_for_swap(state, engine.swap_for, event)
        case EngineSlept():
            _on_slept(state, engine, event)
        case DrainIncomplete():
            state.engines.record_incomplete_drain(engine, event.stats)
        case WakeDeferred():
            _on_wake_deferred(state, engine, event)
        case SwapRefused():
            _on_swap_refused(state, engine, event)
        case events.ImageMoved():
            state.shared.record_move(engine, event.memory.image)
            state.memory.record_stored(engine, event.memory, expected=engine.moving_to)
        case events.ImageStoreFailed():
            state.memory.record_store_failure(engine, event.reason)
            if engine.state is EngineState.SLEEPING:  # The next plan finds a tier, or stops it.
                state.engines.record_failed_sleep(engine)
        case events.EngineExited():
            _on_exited(state, engine, event)
        case ShareTooSmall():
            _on_share_too_small(state, engine, event)
        case _:
            assert_never(event)
    # An eviction for host memory may have been waiting for this engine, or for its device.
    state.memory.retry_host_memory_waits(engine.node)


def _on_ready(state: ClusterState, engine: EngineRecord, event: events.EngineReady) -> None:
    model = engine.model
    # A wake says nothing about whether a start would succeed, so it clears no failed start.
    swap = engine.swap
    has_loaded = engine.state is EngineState.STARTING or (swap is not None and not swap.kept)
    if model.failure and (has_loaded or not model.failure.failed_starts):
        state.models.record_failure(model, None)
    if engine.state is EngineState.STARTING:
        state.shared.set_group(engine, event.group)
        state.models.record_load_outcome(model, ended_engine=False)
    if event.memory:
        state.memory.record(engine, event.memory)
    resumes_only = engine.resumes_only
    state.engines.record_ready(engine, event.start)
    if engine.prewarm and engine.can_sleep and not model.waiters:
        reason = f"it is {_PREWARMED[engine.prewarm]}, and nobody has asked for it yet"
        state.engines.set_target_state(engine, EngineState.ASLEEP, reason)
    # A requester keeps a retired engine serving.
    elif engine.serving or not (engine.retired or resumes_only):
        state.engines.put_in_service(engine)
        state.waiters.admit_all(engine, event.start)
        if swap:
            swapper.separate(state, model)


def _on_drained_for_swap(state: ClusterState, swap: PendingActivation, event: EngineSlept) -> None:
    """Swap at once, because the engine still holds its device memory, and is no real sleeper."""
    engine = state.engines[event.engine]
    state.load.record_pause(engine, event.stats)
    is_wanted = swap.model.activation is swap and swaps.is_allowed(swap, state.now_s)
    if not (
        is_wanted and not (engine.terminating or swap.downloading) and swapper.begin(state, swap)
    ):
        state.engines.enter(engine, EngineState.DRAINING)


def _on_swap_refused(state: ClusterState, engine: EngineRecord, event: SwapRefused) -> None:
    """Give the engine back to the previous model. Bad files count as the new one's failed start."""
    model, is_current = engine.model, not engine.retired
    state.engines.log_failure(engine, event.error)
    state.undo_swap(engine)
    if event.is_disk_full:  # Its requests keep waiting, and the next plan finds another place.
        state.memory.avoid_disk(engine.node)
    elif is_current:
        state.models.require_fetch(model, [engine.launcher] if model.copies else model.fetched_on)
        failure = ModelFailure(error=event.error, at_s=state.now_s, engine=None)
        state.models.record_failed_start(model, failure, set(engine.devices))


def _on_slept(state: ClusterState, engine: EngineRecord, event: EngineSlept) -> None:
    if engine.memory.image == event.memory.image:  # Otherwise it has also made its weight image.
        engine.model.history.record_cost(EngineState.SLEEPING, state.now_s - engine.since_s)
    state.memory.record_stored(engine, event.memory, expected=engine.memory.image)
    state.load.record_pause(engine, event.stats)
    state.engines.record_asleep(engine)
    _settle_sleep(state, engine)


def _on_wake_deferred(state: ClusterState, engine: EngineRecord, event: WakeDeferred) -> None:
    if engine.swap:
        state.undo_swap(engine)
    else:
        state.engines.record_asleep(engine)
        _settle_sleep(state, engine)
    for engine_id, memory in event.changed.items():
        if sleeper := state.engines.get(engine_id):
            state.memory.record_sample(sleeper, memory)
    if event.lacking_bytes:
        state.memory.record_shortfall(engine, event.lacking_bytes)


def _settle_sleep(state: ClusterState, engine: EngineRecord) -> None:
    """Answer whatever has waited for the engine to sleep, unless it still holds requests."""
    if engine.paused:
        return
    if not engine.terminating:
        state.engines.clear_target_state(engine)
    state.waiters.settle_commands(engine, EngineState.ASLEEP)
    if engine.reservation and engine.reservation.released and not engine.terminating:
        state.reservations.unplace(engine.reservation)


def _on_share_too_small(state: ClusterState, engine: EngineRecord, event: ShareTooSmall) -> None:
    """Have the start repeated at once, if the model has been given a larger share meanwhile."""
    model, capacity = engine.model, engine.portions[0].capacity
    share = model.policy.share_on(capacity)
    had = (engine.share.devices, engine.share_bytes)
    if engine.terminating or (share.devices, capacity.share_bytes(share)) <= had:
        _on_exited(state, engine, events.EngineExited(engine.id, event.error))
        return
    state.engines.log_restart(engine, explain.why_started_again(engine, share))
    state.remove_engine(engine)
    if engine.prewarm is Trigger.PRELOAD:
        state.prewarm_queue.request_preload(model)
    elif not (engine.prewarm or engine.target):
        state.models.request_restart(model)


def _on_exited(state: ClusterState, engine: EngineRecord, event: events.EngineExited) -> None:
    model, error, kept = engine.model, event.error, list(engine.kept)
    if engine.replaced and not (engine.retired or engine.commands):
        state.models.request_restart(model)
    if engine.state is EngineState.STOPPING and not engine.can_sleep:
        stop_s = state.now_s - engine.since_s
        model.history.record_cost(EngineState.SLEEPING, stop_s, is_typical=False)
    state.remove_engine(engine, error)
    if engine.node.draining:
        for displaced in (model, *kept):
            state.prewarm_queue.request_preload(displaced)
    if error is None or engine.state is EngineState.STOPPING:
        return
    state.engines.log_failure(engine, error)
    for other in kept:
        state.prewarm_queue.request_preload(other)
    if engine.retired:  # Its failure says nothing about the model's present revision.
        return
    failed = FailedEngine(id=engine.id, launcher=engine.launcher, devices=engine.devices)
    failure = ModelFailure(error=error, at_s=state.now_s, engine=failed)
    if engine.state is EngineState.STARTING:
        # The files may be at fault, so the next start fetches them again. If the model has no
        # engine left, every launcher fetches again, so that all can move to newer files.
        state.models.require_fetch(model, [engine.launcher] if model.copies else model.fetched_on)
        state.models.record_failed_start(model, failure, set(engine.devices))
    elif engine.swap and not engine.swap.kept:  # Its requests keep waiting, for a start.
        if engine.memory.image_bytes_in(Tier.DISK):
            state.memory.avoid_disk(engine.node)
        state.models.record_load_outcome(model, ended_engine=True)
        state.models.record_failure(model, failure)
    elif event.by_request:  # There is no back-off, or one client could lock the others out.
        state.models.record_failure(model, failure)
    else:  # The model's requests keep waiting, and get another engine.
        state.models.record_crash(model, failure, engine.started_at_s)
