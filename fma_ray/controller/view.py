"""The scheduler's state and the hosts' details, put together as the status."""

from collections.abc import Mapping
from dataclasses import asdict

from fma_ray.config import Config
from fma_ray.controller.hosts import Hosts
from fma_ray.launcher.messages import Details
from fma_ray.scheduling.scheduler import Scheduler
from fma_ray.scheduling.state import Engine
from fma_ray.status import (
    DeviceStatus,
    DownloadStatus,
    EngineStatus,
    LauncherStatus,
    ModelStatus,
)


def models(config: Config, core: Scheduler) -> list[ModelStatus]:
    return [
        ModelStatus(
            name=name,
            aliases=model.aliases,
            state=model_state(core, name),
            waiting=len(core.queues.demands[name].waiters) if name in core.queues.demands else 0,
            error=core.failures[name].error.message if name in core.failures else None,
        )
        for name, model in config.models.items()
    ]


def model_state(core: Scheduler, name: str) -> str:
    if engine := core.by_model.get(name):
        return str(engine.phase)
    if demand := core.queues.demands.get(name):
        return "downloading" if (demand.slot.host, name) in demand.slot.node.fetching else "queued"
    return "failed" if name in core.failures else "stopped"


def launchers(
    core: Scheduler, hosts: Hosts, details: Mapping[str, Details], now_s: float
) -> list[LauncherStatus]:
    found = {
        host_id: LauncherStatus(
            id=host_id,
            node=member.node,
            devices=[DeviceStatus(**asdict(device)) for device in member.devices],
            engines=[],
            downloads=[
                DownloadStatus(model=model, done_bytes=done, total_bytes=total)
                for model, (done, total) in details.get(host_id, Details()).downloads.items()
            ],
        )
        for host_id, member in sorted(hosts.members.items())
    }
    for engine in core.engines.values():
        status = _engine(engine, str(engine.phase), now_s - engine.since_s)
        if detail := details.get(engine.slot.host, Details()).engines.get(engine.id):
            status = status.model_copy(update=asdict(detail))
        found[engine.slot.host].engines.append(status)
    for model, failure in core.failures.items():
        if failure.engine and model not in core.by_model and failure.engine.slot.host in found:
            status = _engine(failure.engine, "failed", now_s - failure.at_s)
            status.in_flight, status.message = 0, failure.error.message
            found[failure.engine.slot.host].engines.append(status)
    return list(found.values())


def notes(core: Scheduler, hosts: Hosts, details: Mapping[str, Details]) -> list[str]:
    return [
        *(f"{key}: waiting for Ray to start it and give it its GPUs." for key in hosts.joining),
        *(f"{key}: {problem}" for key, problem in hosts.problems.items()),
        *(f"{key}: does not answer." for key in hosts.members if key not in details),
        *(f"{key}: {note}" for key, detail in details.items() for note in detail.notes),
        *(
            f"{key}: {device} is not used, because {holder} already holds it."
            for (key, device), holder in core.refused_devices.items()
        ),
    ]


def _engine(engine: Engine, state: str, state_s: float) -> EngineStatus:
    return EngineStatus(
        id=engine.id,
        model=engine.model,
        state=state,
        devices=[engine.slot.device],
        state_s=state_s,
        start=engine.start,
        start_s=engine.start_s,
    )
