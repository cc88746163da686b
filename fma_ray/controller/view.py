"""The scheduler's state and the hosts' details, put together as the status."""

import math
from collections.abc import Mapping
from dataclasses import asdict

from fma_ray.controller.hosts import LauncherPool
from fma_ray.controller.roster import Roster, model_name
from fma_ray.controller.weights import RevisionWeights
from fma_ray.protocol.engine import EngineState
from fma_ray.protocol.launcher import LauncherDetails
from fma_ray.protocol.memory import Tier
from fma_ray.protocol.revision import Revision, WeightsId
from fma_ray.scheduling import Scheduler, reasons
from fma_ray.scheduling.shares import why_it_never_fits
from fma_ray.scheduling.state import Engine, Model
from fma_ray.status import (
    DeviceStatus,
    DownloadStatus,
    EngineStatus,
    LauncherStatus,
    ModelStatus,
    Status,
)
from fma_ray.units import format_bytes

_SHOWN_AS = {EngineState.SLEEPING: "draining", EngineState.REOPENING: "waking"}
# A model with several engines has the state of the one that is nearest to serving.
_NEAREST_FIRST = ("awake", "waking", "draining", "asleep", "starting", "stopping")


def status(
    roster: Roster,
    weights: RevisionWeights,
    core: Scheduler,
    launchers: LauncherPool,
    details: Mapping[str, LauncherDetails],
    now_s: float,
    *,
    ready: bool,
) -> Status:
    return Status(
        ready=ready,
        models=[
            _model(core, revision, weights.get(revision), now_s)
            for name, revision in roster.revisions.items()
            if name not in roster.trials
        ],
        rollout=[_trial(core.books.models[name], details) for name in roster.trials],
        launchers=_launchers(core, launchers, details, now_s),
        notes=[
            *launcher_notes(core, launchers),
            *(f"{key}: does not answer." for key in launchers.members if key not in details),
            *(f"{key}: {note}" for key, detail in details.items() for note in detail.notes),
            *_misfits(core),
        ],
    )


def model_state(core: Scheduler, name: str) -> str:
    if not (model := core.books.models.get(name)):
        return "stopped"
    if model.engines:
        return min(map(engine_state, model.engines), key=_NEAREST_FIRST.index)
    if model.demand:
        return "downloading" if model.demand.downloading else "queued"
    return "failed" if model.failure else "stopped"


def launcher_notes(core: Scheduler, launchers: LauncherPool) -> list[str]:
    return [
        *(f"{key}: waiting for Ray to start it and give it its GPUs." for key in launchers.joining),
        *(f"{key}: {problem}" for key, problem in launchers.problems.items()),
        *(
            f"{key}: {device} is not used, because {holder} already holds it."
            for (key, device), holder in core.launchers.refused.items()
        ),
    ]


def _trial(model: Model, details: Mapping[str, LauncherDetails]) -> str:
    """Say how far a new revision has come."""
    name = model_name(model.name)
    if not model.waiters:
        return f"{name}: its new revision has started."
    downloads = (detail.downloads[name] for detail in details.values() if name in detail.downloads)
    done, total = next(downloads, (0, 0))
    amount = f" ({format_bytes(done)} of {format_bytes(total)})" if total else ""
    return f"{name}: waiting for its new revision, because {reasons.why_waiting(model)}{amount}."


def _model(
    core: Scheduler, revision: Revision, weights: WeightsId | None, now_s: float
) -> ModelStatus:
    model = core.books.models[revision.name]
    oldest = next(iter(model.waiters.values()), None)
    return ModelStatus(
        name=model.name,
        aliases=revision.config.aliases,
        weights=str(weights or "") or None,
        state=model_state(core, model.name),
        waiting=len(model.waiters),
        waited_s=now_s - oldest.since_s if oldest else None,
        why_waiting=reasons.why_waiting(model) if oldest else None,
        error=str(model.failure.error) if model.failure else None,
    )


def _misfits(core: Scheduler) -> list[str]:
    shapes, notes = core.books.placement.shapes, []
    for model in core.books.models.values() if shapes and core.books.surveyed else ():
        if model.removed or model.reservations or any(e.borrowed for e in model.engines):
            continue
        wanted, held = model.policy.min_replicas, sum(e.pinned for e in model.engines)
        if why := why_it_never_fits(model.policy.share, model.weight_bytes, shapes):
            notes.append(f"{model.name} can never fit: {why}.")
        elif held < wanted and not (model.demand or model.failure):
            notes.append(f"{model.name}: replicas.min is {wanted}, and there is room for {held}.")
    return notes


def _launchers(
    core: Scheduler, launchers: LauncherPool, details: Mapping[str, LauncherDetails], now_s: float
) -> list[LauncherStatus]:
    found = {}
    for launcher_id, member in sorted(launchers.members.items()):
        node = core.launchers.nodes.get(member.node)
        known = node is not None and math.isfinite(node.host_budget_bytes)
        found[launcher_id] = LauncherStatus(
            id=launcher_id,
            node=member.node,
            devices=[DeviceStatus(**asdict(device)) for device in member.devices],
            engines=[],
            downloads=[
                DownloadStatus(model=model, done_bytes=done, total_bytes=total)
                for model, (done, total) in details.get(
                    launcher_id, LauncherDetails()
                ).downloads.items()
            ],
            host_bytes=node.host_bytes if node else 0,
            host_budget_bytes=int(node.host_budget_bytes) if node and known else 0,
            disk_bytes=node.disk_bytes if node else 0,
            disk_budget_bytes=node.disk_budget_bytes if node else 0,
        )
    for engine in (e for e in core.books.engines.values() if not e.external):
        shown = _engine(engine, now_s)
        if detail := details.get(engine.launcher, LauncherDetails()).engines.get(engine.id):
            shown = shown.model_copy(update=asdict(detail))
        found[engine.launcher].engines.append(shown)
    for model in core.books.models.values():
        failure = None if model.engines else model.failure
        if failure and (casualty := failure.casualty) and casualty.launcher in found:
            shown = EngineStatus(
                id=casualty.engine,
                model=model_name(model.name),
                state="failed",
                devices=list(casualty.devices),
                in_flight=0,
                state_s=now_s - failure.at_s,
                message=str(failure.error),
            )
            found[casualty.launcher].engines.append(shown)
    return list(found.values())


def _engine(engine: Engine, now_s: float) -> EngineStatus:
    capacity = engine.slots[0].capacity
    return EngineStatus(
        id=engine.id,
        model=model_name(engine.model.name),
        state=engine_state(engine),
        devices=list(engine.devices),
        share=round(engine.share_bytes / capacity.usable_bytes * capacity.portion, 6),
        pinned=engine.pinned,
        state_s=now_s - engine.since_s,
        start=engine.start,
        start_s=engine.start_s,
        tier=_tier(engine),
        image_bytes=engine.memory.image.size_bytes if engine.memory.image else None,
    )


def _tier(engine: Engine) -> Tier | None:
    if engine.state is not EngineState.ASLEEP:
        return Tier.DEVICE if engine.state in (EngineState.AWAKE, EngineState.DRAINING) else None
    return engine.memory.image.tier if engine.memory.image else None


def engine_state(engine: Engine) -> str:
    return _SHOWN_AS.get(engine.state, str(engine.state))
