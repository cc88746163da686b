"""Whether every model of a config could ever run. The scheduler itself is asked."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fma_ray.capacity.policies import limits, policies
from fma_ray.config.schema import Config, Launchers
from fma_ray.protocol.engine import StartKind
from fma_ray.protocol.shares import DeviceCapacity, DeviceGroup
from fma_ray.scheduling import Scheduler, actions, events, reasons
from fma_ray.scheduling.shares import why_it_never_fits
from fma_ray.scheduling.state import Purpose

_ANY_GPU_BYTES = 2**50


def on_any_machine(config: Config, weights: Mapping[str, int]) -> list[str]:
    """What no GPU could mend: `launchers.gpus` is too small, or a size is."""
    each = config.launchers.gpus if config.launchers.gpus != "all" else 10_000
    capacity = DeviceCapacity(_ANY_GPU_BYTES, min(each, 1), config.budgets.reserve(_ANY_GPU_BYTES))
    shapes = [DeviceGroup(capacity, max(1, int(each)))]
    return [
        f"{name} can never fit: {why}."
        for name, model in config.models.items()
        if (why := why_it_never_fits(model.share, weights.get(name, 0), shapes))
    ]


def on_launchers(
    config: Config, weights: Mapping[str, int], launchers: Sequence[events.LauncherJoined]
) -> list[str]:
    core = Scheduler(limits(config.budgets))
    chosen = {name: replace(policy, preload=False) for name, policy in policies(config).items()}
    core.handle(events.ModelsConfigured(chosen), 0)
    for name, model in core.books.models.items():
        model.weight_bytes = weights.get(name, 0)
    agenda = deque[events.Event]([*launchers, events.InitialSyncDone()])
    while agenda:  # Until every claim that can be met has been.
        for action in core.handle(agenda.popleft(), 0):
            if isinstance(action, actions.Fetch):
                weight_bytes = weights.get(action.model, 0)
                agenda.append(
                    events.FetchFinished(action.launcher, action.model, None, weight_bytes)
                )
            elif isinstance(action, actions.Start):
                agenda.append(events.EngineReady(action.engine, StartKind.WARM))
    problems = []
    for model in core.books.models.values():
        wanted, found = model.policy.min_replicas, len(model.engines)
        if 0 < found < wanted:
            each = f"{wanted} replicas of {model.policy.share}"
            problems.append(f"{model.name} can never have {each}: there is room for {found}.")
        elif not found and not core.books.placement.best(model, Purpose.REQUEST, 0):
            problems.append(reasons.why_no_place(core.books, model).message)
    return problems


def launchers_of(
    node: str, capacities: Mapping[str, DeviceCapacity], settings: Launchers
) -> list[events.LauncherJoined]:
    """The launchers that a node with these GPUs would get, as Ray would fill them."""
    each = len(capacities) if settings.gpus == "all" else min(settings.gpus, len(capacities))
    if each >= 1:
        ids = list(capacities)
        groups = [ids[first : first + int(each)] for first in range(0, len(ids), int(each))]
        groups = [group for group in groups if len(group) == each]
    else:
        groups = [[key] for key in capacities for _ in range(int(round(1 / each, 6)))]
    return [
        events.LauncherJoined(
            f"{node}-{index}",
            node,
            {key: replace(capacities[key], portion=min(each, 1)) for key in keys},
        )
        for index, keys in enumerate(groups[: settings.per_node])
    ]
