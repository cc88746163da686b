"""Stops a model's engines on draining nodes, and keeps its pinned ones until they are replaced.

This is the last part of the model's review, so it knows whether replicas.min has found room
elsewhere. An engine that is told to stop takes no new request, and finishes those that it has.
"""

import math

from fma_ray.protocol.engine import EngineState
from fma_ray.scheduling.policy import pausing
from fma_ray.scheduling.state import ClusterState, EngineRecord, ModelRecord, Trigger


def review(state: ClusterState, model: ModelRecord) -> float:
    """Stop the engines on draining nodes that need not serve on. Return when to look again."""
    leaving = [engine for engine in model.engines if engine.node.draining]
    if not leaving:
        return math.inf
    able = [engine for engine in leaving if _may_serve_on(engine, state.now_s)]
    able.sort(key=lambda engine: not engine.pinned)
    kept = able[: _awaited_replicas(state, model)]
    for engine in leaving:
        if engine in kept:
            if not engine.pinned:  # It has been adopted, after a restart of the controller.
                state.engines.pin(engine)
        elif not engine.terminating:
            state.engines.set_target_state(engine, EngineState.STOPPING, "its node is draining")
    return min((engine.node.replace_by_s for engine in kept), default=math.inf)


def _may_serve_on(engine: EngineRecord, now_s: float) -> bool:
    if not engine.serving or engine.reservation or engine.borrowed:
        return False
    if now_s >= engine.node.replace_by_s:
        return False
    return engine.pinned or not pausing.stranded_by_pins(engine.portions, engine)


def _awaited_replicas(state: ClusterState, model: ModelRecord) -> int:
    """Count the replicas of replicas.min that do not serve on other nodes yet, but are to."""
    pinned = model.pinned_replicas
    serving = sum(engine.serving for engine in pinned)
    # Pins are placed one after another, so there may be room for more while one is pending.
    is_placing = model.activation is not None and model.activation.trigger is Trigger.PIN
    if is_placing or not state.initial_sync_done:
        return max(0, model.policy.min_replicas - serving)
    return len(pinned) - serving
