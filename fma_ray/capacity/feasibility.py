"""Finds the models of a config that could never run, for `fma check`, `apply` and `simulate`.

A scheduler of its own answers the question, so the answer agrees with the running cluster's.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fma_ray.capacity.launcher_plan import gpus_of_launchers, launchers_per_gpu
from fma_ray.capacity.policies import limits, policies
from fma_ray.capacity.pools import NO_PLAN, Plan
from fma_ray.config.schema import Config, Launchers
from fma_ray.protocol.engine import StartKind
from fma_ray.protocol.shares import DeviceCapacity, DeviceGroup
from fma_ray.scheduling import Scheduler, actions, events
from fma_ray.scheduling.fit import why_it_never_fits

# These describe a machine that is larger than any real one.
_HUGE_GPU_BYTES = 2**50
_HUGE_GPU_COUNT = 10_000


def on_any_machine(config: Config, weights: Mapping[str, int]) -> list[str]:
    """Return the problems that no hardware would fix: `launchers.gpus` or a size is too small.

    `weights` has the size of each model's weights, where that is known.
    """
    gpus = _HUGE_GPU_COUNT if config.launchers.gpus == "all" else config.launchers.gpus
    capacity = DeviceCapacity(
        memory_bytes=_HUGE_GPU_BYTES,
        portion=min(gpus, 1),
        reserve=config.budgets.reserve(_HUGE_GPU_BYTES),
    )
    groups = [DeviceGroup(capacity, count=max(1, int(gpus)))]
    problems = []
    for name, model in config.models.items():
        if sizes := why_it_never_fits(model.share, weights.get(name, 0), groups):
            problems.append(f"{name} can never fit: {sizes}.")
    return problems


def on_launchers(
    config: Config,
    weights: Mapping[str, int],
    launchers: Sequence[events.LauncherJoined],
    plan: Plan = NO_PLAN,
) -> list[str]:
    """Return a sentence for each model that these launchers have no room for, beside the pins.

    A model with `gpu: auto` that is not in `plan` takes a whole device.
    """
    queries = _boot(config, weights, launchers, plan).queries
    problems = []
    for model in queries.models():
        wanted, started = model.policy.min_replicas, len(model.engines)
        if 0 < started < wanted:
            planned = (each.share for each in model.policy.planned.values())
            replicas = f"{wanted} replicas of {next(planned, model.policy.share)}"
            problems.append(f"{model.name} can never have {replicas}: there is room for {started}.")
        elif not started and (reason := queries.why_no_place(model.name, now_s=0)):
            problems.append(reason)
    return problems


def launchers_of(
    node: str, capacities: Mapping[str, DeviceCapacity], settings: Launchers
) -> list[events.LauncherJoined]:
    """Return the launchers that a node with these GPUs would get, as Ray would hand them out."""
    if not capacities:
        return []
    devices = list(capacities)
    launchers = []
    for index, gpus in enumerate(gpus_of_launchers(len(devices), settings)):
        if gpus >= 1:
            held = devices[index * int(gpus) : (index + 1) * int(gpus)]
        else:
            held = [devices[index // launchers_per_gpu(gpus)]]
        portions = {device: replace(capacities[device], portion=min(gpus, 1)) for device in held}
        joined = events.LauncherJoined(launcher=f"{node}-{index}", node=node, capacities=portions)
        launchers.append(joined)
    return launchers


def _boot(
    config: Config,
    weights: Mapping[str, int],
    launchers: Sequence[events.LauncherJoined],
    plan: Plan,
) -> Scheduler:
    """Return a scheduler that has started every pinned engine that fits, and nothing else."""
    scheduler = Scheduler(limits(config.budgets))
    no_preloads = {
        name: replace(policy, preload=False, planned=plan.get(name, {}))
        for name, policy in policies(config).items()
    }
    pending = deque[events.Event]([events.ModelsConfigured(no_preloads)])
    pending += [events.WeightsMeasured(name, size) for name, size in weights.items()]
    pending += [*launchers, events.InitialSyncDone()]
    while pending:
        for action in scheduler.handle(pending.popleft(), now_s=0):
            match action:
                case actions.Fetch(launcher=launcher, model=model):
                    size = weights.get(model, 0)
                    pending.append(events.FetchFinished(launcher, model, weight_bytes=size))
                case actions.Start(engine=engine):
                    pending.append(events.EngineReady(engine, StartKind.WARM))
    return scheduler
