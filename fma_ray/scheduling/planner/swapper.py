"""Begins swaps, and moves a model between a shared engine and one of its own."""

from fma_ray.scheduling.actions import Budget
from fma_ray.scheduling.planner import explain
from fma_ray.scheduling.policy import kept_images, placement, swaps
from fma_ray.scheduling.state import (
    ClusterState,
    EngineRecord,
    ModelRecord,
    PendingActivation,
    Trigger,
)


def begin(state: ClusterState, swap: PendingActivation) -> bool:
    """Order a swap whose engine has no requests, and return whether the budgets allowed it.

    If they did not, its model is placed again.
    """
    engine, now_s = swap.engine, state.now_s
    room = kept_images.room_for(swap, now_s)
    if room is None:
        state.withdraw(swap)
        return False
    budget = Budget.of(room.image.tier)
    keep = True
    for holder, model in room.dropped:
        if holder is engine and model is holder.model:
            keep = False
        else:
            state.shared.drop(holder, model, f"{swap.model.name} needs its room", budget)
    state.shared.begin_swap(swap, room.image, explain.why_activated(swap, now_s), keep=keep)
    return True


def replace_start(state: ClusterState, model: ModelRecord) -> None:
    """Turn the model's pending start into a swap, if that has become the better choice."""
    start = model.activation
    if start is None or start.engine or start.trigger not in (Trigger.REQUEST, Trigger.PRELOAD):
        return
    if state.shared.engines_for(model):
        state.activations.dequeue(model)  # Or its own place in the queue would be in the way.
        best = placement.best_place(state, model, start.trigger, state.now_s)
        state.activations.enqueue(best if best and best.is_swap else start)


def replace_starts_beside(state: ClusterState, engine: EngineRecord) -> None:
    """Let the models that wait to start on the engine's device swap into it instead."""
    for queued in list(engine.portions[0].activations):
        replace_start(state, queued.model)


def separate(state: ClusterState, model: ModelRecord) -> None:
    """Prepare another engine for a model that keeps taking turns in one, if there is room."""
    if swaps.wants_own_engine(model, state.now_s):
        model.history.contested_swaps.reset()
        if activation := placement.best_place(state, model, Trigger.OWN_ENGINE, state.now_s):
            state.activations.enqueue(activation)
