"""Handles changes of the config: models that are added, changed, removed or promoted."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from fma_ray.protocol.engine import StartKind
from fma_ray.protocol.swap import EngineGroup
from fma_ray.scheduling import events
from fma_ray.scheduling.planner import explain, resizer
from fma_ray.scheduling.policy import placement
from fma_ray.scheduling.settings import ModelPolicy
from fma_ray.scheduling.state import ClusterState, EngineRecord, ModelRecord


class _Handover(NamedTuple):
    """What a rollout's trial model passes to the model that takes over its revision."""

    engines: list[EngineRecord]
    fetched_on: list[str]
    weight_bytes: int
    group: EngineGroup | None


def on_models_configured(state: ClusterState, event: events.ModelsConfigured) -> None:
    handovers = {
        successor: _handover_from(state.models.get_or_create(trial))
        for trial, successor in event.promoted.items()
    }
    handed_over = {engine for handover in handovers.values() for engine in handover.engines}
    gone = [model for model in state.models if not (model.removed or model.name in event.policies)]
    for model in gone:
        if model.name not in event.promoted:
            _remove(state, model)
    state.models.record_shares(event.policies)
    changed = []
    is_new_plan = any(model.policy.planned for model in gone)
    for name, policy in event.policies.items():
        model = state.models.get_or_create(name)
        if model.removed or policy != model.policy:
            is_new_plan |= bool(policy.planned or model.policy.planned)
            _update(state, model, policy)
            changed.append(model)
    for trial, name in event.promoted.items():
        state.shared.reassign_images(state.models[trial], state.models[name])
        _remove(state, state.models[trial], keep=handed_over)
    for name, handover in handovers.items():
        _take_over(state, state.models[name], handover)
    if is_new_plan:
        resizer.take_plan(state, event.policies.values())
    state.models.review_in_order(placement.in_packing_order(state, changed))


def on_weights_measured(state: ClusterState, event: events.WeightsMeasured) -> None:
    if model := state.models.get(event.model):
        state.models.record_weights(model, event.weight_bytes)


def _remove(state: ClusterState, model: ModelRecord, keep: Collection[EngineRecord] = ()) -> None:
    _retire_revision(state, model, "its model was removed", keep)
    state.models.set_removed(model)
    waiters = [*model.waiters, *model.device_waiters]
    state.waiters.reject_all(waiters, explain.removed_error(model.name))


def _update(state: ClusterState, model: ModelRecord, policy: ModelPolicy) -> None:
    old, was_removed = model.policy, model.removed
    if policy.revision != old.revision:
        _retire_revision(state, model, "its model was changed")
    elif old.has_auto_share and not policy.has_auto_share:  # `gpu: 1` is the same revision.
        for engine in model.engines:
            if engine.share != policy.share and not engine.reservation:
                share = explain.share_text(policy.share, engine.portions[0])
                state.engines.replace(engine, f"its model now takes {share}")
    state.models.set_policy(model, policy)
    # A new plan alone must not bring back a model that has been stopped or evicted.
    if was_removed or policy != replace(old, planned=policy.planned, is_sized=policy.is_sized):
        state.prewarm_queue.cancel(model)
        state.prewarm_queue.request_preload(model)


def _retire_revision(
    state: ClusterState, model: ModelRecord, reason: str, keep: Collection[EngineRecord] = ()
) -> None:
    """Drop all that belongs to the model's present revision, except the engines in `keep`."""
    state.cancel_activations(model)
    state.shared.drop_all(model, reason)
    state.models.forget_weights(model)
    for engine in model.engines:
        if engine not in keep:
            state.engines.retire(engine, reason)


def _handover_from(trial: ModelRecord) -> _Handover:
    return _Handover(
        engines=[engine for engine in trial.engines if not engine.retired],
        fetched_on=list(trial.fetched_on),
        weight_bytes=trial.weight_bytes,
        group=trial.group,
    )


def _take_over(state: ClusterState, model: ModelRecord, handover: _Handover) -> None:
    state.models.forget_weights(model)
    state.models.record_weights(model, handover.weight_bytes, handover.fetched_on)
    state.models.record_group(model, handover.group)
    for engine in handover.engines:
        state.engines.reassign(engine, model)
        if engine.serving:
            state.waiters.admit_all(engine, engine.start or StartKind.AWAKE)
