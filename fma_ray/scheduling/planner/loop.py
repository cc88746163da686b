"""Runs the two stages of planning over whatever is dirty, and applies their decisions."""

from fma_ray.protocol.engine import EngineState
from fma_ray.scheduling.planner import device_planner, explain, model_review, swapper
from fma_ray.scheduling.planner.plan_builder import DevicePlan
from fma_ray.scheduling.planner.prewarmer import RETRY_S, Prewarmer
from fma_ray.scheduling.policy import prewarm, swaps, tiers
from fma_ray.scheduling.state import (
    ClusterState,
    DevicePortion,
    ModelRecord,
    PendingActivation,
    Trigger,
)
from fma_ray.scheduling.state.change_set import ChangeSet


class PlanningLoop:
    """Plans after each event. Outside `state/`, only this class sees what is dirty."""

    def __init__(self, state: ClusterState, changes: ChangeSet, prewarmer: Prewarmer) -> None:
        self._state = state
        self._changes = changes
        self._prewarmer = prewarmer

    def run(self) -> None:
        """Plan until nothing is dirty. Then publish the routes that have changed.

        Models go first, so that a portion is planned with all the activations that it will get.
        A decision may make further models and portions dirty, which is why this is a loop.
        """
        dirty_models, dirty_portions = self._changes.dirty_models, self._changes.dirty_portions
        for portion in self._changes.toggled_portions:
            self._refresh(portion)
        reviewed: dict[ModelRecord, None] = {}
        preloads = self._state.prewarm_queue.preloads
        queued_preloads = len(preloads)
        while dirty_models or dirty_portions:
            if dirty_models:
                model = next(iter(dirty_models))
                del dirty_models[model]
                reviewed[model] = None
                self._review(model)
            else:
                self._plan(device_planner.linked_portions(next(iter(dirty_portions))))
        if len(preloads) > queued_preloads:  # One has lost its place, and has to try again.
            self._prewarmer.schedule(RETRY_S)
        for model in reviewed:
            self._changes.note_changed_wait(model)
            self._state.models.publish_routes(model)
            self._state.models.forget_if_unused(model)

    def fire_timer(self) -> None:
        """Act on the earliest timer, if it is due."""
        subject = self._state.timers.take_due(self._state.now_s)
        if isinstance(subject, DevicePortion):
            self._changes.mark_portions([subject])
        elif isinstance(subject, ModelRecord):
            model_review.reconsider_place(self._state, subject)
            self._changes.mark_model(subject)
        elif subject is not None:
            self._prewarmer.on_timer()

    def _review(self, model: ModelRecord) -> None:
        state = self._state
        review_at_s = model_review.review(state, model)
        preload_at_s = prewarm.preload_retry_at_s(model)
        if preload_at_s <= state.now_s:
            state.prewarm_queue.request_preload(model)
            self._prewarmer.schedule()
        else:
            review_at_s = min(review_at_s, preload_at_s)
        if model.activation:  # Frequent events must not keep postponing `reconsider_place`.
            review_at_s = min(review_at_s, state.timers.due_s(model))
        state.timers.schedule(model, review_at_s)

    def _plan(self, portions: list[DevicePortion]) -> None:
        state, dirty = self._state, self._changes.dirty_portions
        plan = device_planner.plan(portions, state.limits, state.now_s)
        were_dirty = [portion for portion in portions if portion in dirty]
        for portion in portions:
            dirty.pop(portion, None)
            state.timers.cancel(portion)
        state.activations.record_waits(
            portions, plan.waiting, short_of_host_memory=plan.short_of_host_memory
        )
        self._apply(plan)
        state.timers.schedule(portions[0], plan.review_at_s)
        for portion in were_dirty:
            if portion not in dirty:  # Otherwise it is planned again first.
                self._refresh(portion)

    def _refresh(self, portion: DevicePortion) -> None:
        self._state.topology.index.refresh(portion, self._state.now_s)
        self._offer_if_idle(portion)

    def _apply(self, plan: DevicePlan) -> None:
        state = self._state
        for activation in plan.dropped:
            state.activations.dequeue(activation.model)
            if activation.trigger is Trigger.PRELOAD:
                state.prewarm_queue.request_preload(activation.model)
        for transition in plan.transitions:
            state.engines.begin(transition)
        for engine, reason in plan.replacements.items():
            state.engines.replace(engine, reason)
        for engine in plan.handovers:
            if engine.state is EngineState.ASLEEP:  # Otherwise it has just been evicted.
                state.shared.hand_over(engine, swaps.successor(engine, state.now_s))
                swapper.replace_starts_beside(state, engine)
        for activation in plan.ready:
            if activation.owner.activation is activation:  # A step above may have replaced it.
                self._activate(activation)
        for drop in plan.image_drops:  # The steps above may have used or dropped its image.
            if drop.kept_for and drop.kept_for in drop.engine.kept:
                state.shared.drop(drop.engine, drop.kept_for, drop.reason, drop.budget)
        for move in plan.image_moves:  # The steps above may have taken its engine or its room.
            if tiers.can_begin(move, state.now_s):
                state.memory.begin_move(move.engine, move.image, move.reason)

    def _activate(self, activation: PendingActivation) -> None:
        state = self._state
        if activation.is_swap:
            swapper.begin(state, activation)
            return
        engine = state.engines.activate(activation, explain.why_activated(activation, state.now_s))
        if activation.engine is None and activation.model.group:
            state.shared.set_group(engine, activation.model.group)
            swapper.replace_starts_beside(state, engine)

    def _offer_if_idle(self, portion: DevicePortion) -> None:
        """Let a model that waits elsewhere move to its sleeper here, if this portion is idle."""
        if portion.activations or portion.device.operating:
            return
        if any(engine.load(self._state.now_s) for engine in portion.resident_engines):
            return
        for engine in portion.engines:
            if engine.model.waiters and not portion.activations:  # Only one model may move.
                if engine.model.activation:
                    model_review.reconsider_place(self._state, engine.model)
                else:
                    model_review.wake_instead_of_start(self._state, engine)
            for model in engine.kept:
                if model.waiters and not portion.activations:
                    model_review.reconsider_place(self._state, model)
