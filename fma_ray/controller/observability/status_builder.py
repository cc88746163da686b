"""This module builds the status, from the scheduler's state and the launchers' details."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from enum import StrEnum, auto

from fma_ray.controller.context import Context
from fma_ray.controller.launchers.handle import LauncherHandle
from fma_ray.controller.model_set import model_name
from fma_ray.controller.sizing.reporter import ModelReport
from fma_ray.protocol.adapters import PinsByModel
from fma_ray.protocol.engine import EngineState
from fma_ray.protocol.launcher import EngineDetails, LauncherDetails
from fma_ray.protocol.memory import Tier
from fma_ray.protocol.revision import WeightsId
from fma_ray.protocol.routing import Target
from fma_ray.scheduling import EngineView, ModelView, NodeView
from fma_ray.status import (
    DeviceStatus,
    DownloadStatus,
    EngineStatus,
    KeptImageStatus,
    LauncherStatus,
    ModelStatus,
    Status,
)
from fma_ray.units import format_bytes, plural

DetailsByLauncher = Mapping[str, LauncherDetails]  # It lacks the launchers that did not answer.


class ShownState(StrEnum):
    """The states that users see, from the nearest to serving to the furthest."""

    AWAKE = auto()
    WAKING = auto()
    DRAINING = auto()
    ASLEEP = auto()
    STARTING = auto()
    STOPPING = auto()
    # The rest are for a model that has no engine.
    DOWNLOADING = auto()
    QUEUED = auto()
    FAILED = auto()
    STOPPED = auto()


_SHOWN_AS = {EngineState.SLEEPING: ShownState.DRAINING, EngineState.REOPENING: ShownState.WAKING}
_NEAREST_TO_SERVING_FIRST = list(ShownState)
_MAX_ADAPTER_NOTES = 5


def build_status(
    context: Context, details: DetailsByLauncher, now_s: float, *, ready: bool
) -> Status:
    """Describe every model and launcher."""
    registry = context.registry
    models = {model.name: model for model in context.queries.models()}
    engines = _engines_by_launcher(context.queries.engines(), details, now_s)
    for model in models.values():
        if failed := _failed_engine_status(model, now_s):
            launcher_id, engine = failed
            engines[launcher_id].append(engine)
    attached = context.launchers.attached
    names: defaultdict[str, dict[str, Target]] = defaultdict(dict)  # By model.
    for name, target in registry.current.names.items():
        names[target.model][name] = target
    return Status(
        ready=ready,
        models=[
            _model_status(
                models[name],
                revision.config.aliases,
                names[name],
                registry.weights.get(revision),
                context.sizer.reporter.report(models[name]),
                now_s,
            )
            for name, revision in registry.current.revisions.items()
            if name not in registry.current.trials
        ],
        rollout=[_trial_progress(models[name], details) for name in registry.current.trials],
        launchers=[
            _launcher_status(
                launcher,
                context.queries.node(launcher.node),
                engines[launcher_id],
                details.get(launcher_id, LauncherDetails()),
                draining=launcher.node in context.launchers.draining_nodes,
            )
            for launcher_id, launcher in sorted(attached.items())
        ],
        notes=[
            *launcher_notes(context),
            *(f"{key}: does not answer." for key in attached if key not in details),
            *(f"{key}: {note}" for key, detail in details.items() for note in detail.notes),
            *context.queries.placement_notes(),
            *context.sizer.reporter.notes(models[name] for name in registry.current.models),
            *_adapter_notes(registry.adapters),
        ],
    )


def launcher_notes(context: Context) -> list[str]:
    """Say which launchers and devices cannot be used, and why."""
    launchers = context.launchers
    return [
        *(f"{key}: waiting for Ray to start it and give it its GPUs." for key in launchers.joining),
        *(f"{key}: {problem}" for key, problem in launchers.problems.items()),
        *(
            f"{each.launcher}: {each.device} is not used, because {each.held_by} already holds it."
            for each in context.queries.unused_devices()
        ),
    ]


def engine_state(engine: EngineView) -> ShownState:
    return _SHOWN_AS.get(engine.state) or ShownState(engine.state)


def model_state(model: ModelView | None) -> ShownState:
    """Return the state of the model's engine that is nearest to serving, or why it has none."""
    if model is None:
        return ShownState.STOPPED
    if model.engines:
        return min(map(engine_state, model.engines), key=_NEAREST_TO_SERVING_FIRST.index)
    if model.kept_in:
        return ShownState.ASLEEP
    if model.queued:
        return ShownState.DOWNLOADING if model.downloading else ShownState.QUEUED
    return ShownState.FAILED if model.failure else ShownState.STOPPED


def oldest_pause_s(model: ModelView, now_s: float) -> float | None:
    """Return how long the model's oldest pause has lasted, or None if no request is paused."""
    beginnings_s = (engine.paused_since_s for engine in model.engines)
    return max((now_s - since_s for since_s in beginnings_s if since_s is not None), default=None)


def _adapter_notes(pins: PinsByModel) -> list[str]:
    """Say why adapters cannot be served. One missing volume may be the cause for a thousand."""
    notes = [
        f"Adapter '{name}' cannot be served: {pin.problem}."
        for adapters in pins.values()
        for name, pin in adapters.items()
        if pin.problem
    ]
    if len(notes) > _MAX_ADAPTER_NOTES:
        others = plural(len(notes) - _MAX_ADAPTER_NOTES, "more adapter")
        notes[_MAX_ADAPTER_NOTES:] = [f"{others} cannot be served. A request for one says why."]
    return notes


def _model_status(
    model: ModelView,
    aliases: list[str],
    names: Mapping[str, Target],
    weights: WeightsId | None,
    report: ModelReport,
    now_s: float,
) -> ModelStatus:
    return ModelStatus(
        name=model.name,
        aliases=aliases,
        adapters=[name for name, target in names.items() if name == target.adapter],
        presets=[name for name, target in names.items() if target.preset is not None],
        weights=str(weights or "") or None,
        group=model.group,
        kind=report.traits.kind,
        engine=report.engine,
        share=report.share,
        max_model_len=report.traits.max_model_len,
        lowered_from=report.lowered_from,
        can_sleep=model.policy.can_sleep,
        state=model_state(model),
        waiting=model.waiting,
        waited_s=None if model.waiting_since_s is None else now_s - model.waiting_since_s,
        paused=model.paused,
        paused_s=oldest_pause_s(model, now_s),
        why_waiting=model.why_waiting,
        error=str(model.failure.error) if model.failure else None,
    )


def _trial_progress(trial: ModelView, details: DetailsByLauncher) -> str:
    """Say how far a new revision has come. Until it has started, the apply is its one waiter."""
    name = model_name(trial.name)
    if not trial.waiting:
        return f"{name}: its new revision has started."
    downloads = (detail.downloads[name] for detail in details.values() if name in detail.downloads)
    done, total = next(downloads, (0, 0))
    amount = f" ({format_bytes(done)} of {format_bytes(total)})" if total else ""
    return f"{name}: waiting for its new revision, because {trial.why_waiting}{amount}."


def _launcher_status(
    launcher: LauncherHandle,
    node: NodeView | None,
    engines: list[EngineStatus],
    details: LauncherDetails,
    *,
    draining: bool,
) -> LauncherStatus:
    status = LauncherStatus(
        id=launcher.id,
        node=launcher.node,
        devices=[DeviceStatus(**asdict(device)) for device in launcher.devices],
        engines=engines,
        draining=draining,
        downloads=[
            DownloadStatus(model=model, done_bytes=done, total_bytes=total)
            for model, (done, total) in details.downloads.items()
        ],
    )
    if node:
        status.host_bytes = node.host_bytes
        status.host_budget_bytes = node.host_budget_bytes or 0
        status.disk_bytes = node.disk_bytes
        status.disk_budget_bytes = node.disk_budget_bytes
    return status


def _engines_by_launcher(
    engines: list[EngineView], details: DetailsByLauncher, now_s: float
) -> defaultdict[str, list[EngineStatus]]:
    found: defaultdict[str, list[EngineStatus]] = defaultdict(list)
    for engine in engines:
        if not engine.external:
            own = details.get(engine.launcher, LauncherDetails()).engines.get(engine.id)
            found[engine.launcher].append(_engine_status(engine, own, now_s))
    return found


def _engine_status(engine: EngineView, details: EngineDetails | None, now_s: float) -> EngineStatus:
    status = EngineStatus(
        id=engine.id,
        model=model_name(engine.model),
        state=engine_state(engine),
        devices=list(engine.devices),
        share=round(float(engine.fraction), 6),
        pinned=engine.pinned,
        paused=engine.paused,
        state_s=now_s - engine.since_s,
        start=engine.start,
        start_s=engine.start_s,
        tier=_tier(engine),
        image_bytes=engine.image.size_bytes if engine.image else None,
        kept=[
            KeptImageStatus(model=model_name(model), tier=image.tier, image_bytes=image.size_bytes)
            for model, image in engine.kept.items()
        ],
    )
    if details:
        status.pid = details.pid
        status.in_flight = details.in_flight
        status.message = details.message
        status.residue_bytes = details.residue_bytes
        status.residue_is_estimate = details.residue_is_estimate
        status.host_bytes = details.host_bytes
        status.loaded_adapters = list(details.adapters)
    if engine.paused:  # Around a wake, the launcher may already count the same requests.
        status.in_flight = 0
    return status


def _failed_engine_status(model: ModelView, now_s: float) -> tuple[str, EngineStatus] | None:
    """Return a model's failed engine and its launcher, for as long as no engine has replaced it."""
    failure = model.failure
    if model.engines or not (failure and failure.engine):
        return None
    return failure.engine.launcher, EngineStatus(
        id=failure.engine.id,
        model=model_name(model.name),
        state=ShownState.FAILED,
        devices=list(failure.engine.devices),
        in_flight=0,
        state_s=now_s - failure.at_s,
        message=str(failure.error),
    )


def _tier(engine: EngineView) -> Tier | None:
    """Return where the engine's weights are, or None if they are moving or it has no image."""
    if engine.state in (EngineState.AWAKE, EngineState.DRAINING):
        return Tier.DEVICE
    if engine.state is EngineState.ASLEEP and engine.image:
        return engine.image.tier
    return None
