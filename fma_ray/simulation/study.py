"""A study answers one of two questions: how long requests wait, or how few GPUs are enough."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fma_ray.capacity import feasibility
from fma_ray.config import Config, ConfigError
from fma_ray.errors import FmaError
from fma_ray.simulation.hardware import SimulatedHardware
from fma_ray.simulation.result import SimulationResult
from fma_ray.simulation.simulator import Simulator
from fma_ray.simulation.summary import summarise
from fma_ray.simulation.workload import SimulatedRequest

_PRELOAD_ADVICE = "A model that is not preloaded makes its first requests wait for a start."


@dataclass(frozen=True, kw_only=True)
class _Attempt:
    """What came of simulating one number of GPUs."""

    description: str  # It completes the sentence "With 4 GPUs, ...".
    models_fit: bool = True
    passing_result: SimulationResult | None = None  # It is kept only if the target was met.


def simulate(
    config: Config, hardware: SimulatedHardware, requests: Sequence[SimulatedRequest]
) -> SimulationResult:
    """Run one simulation. Raise ConfigError if the config's models cannot fit the hardware."""
    if problems := feasibility.on_launchers(config, {}, hardware.launchers(config)):
        raise ConfigError("\n".join(problems))
    return Simulator(config, hardware).run(requests)


def fewest_gpus(
    config: Config,
    hardware: SimulatedHardware,
    requests: Sequence[SimulatedRequest],
    target_s: float,
    report: Callable[[int, str], None],
) -> tuple[int, SimulationResult]:
    """Return the fewest GPUs that keep the p99 wait within `target_s` and lose no request.

    The search doubles the number and then bisects, so it assumes that more GPUs never do harm.
    `report` gets each number that is tried, and a description of its result.
    """

    def attempt_with(gpus: int) -> _Attempt:
        attempt = _attempt(config, replace(hardware, gpus=gpus), requests, target_s)
        report(gpus, attempt.description)
        return attempt

    unlisted = {request.model for request in requests} - config.models.keys()
    max_gpus = _max_useful_gpus(config, hardware, len(unlisted))
    too_few = 0
    gpus = 1
    attempt = attempt_with(gpus)
    while attempt.passing_result is None:
        if gpus >= max_gpus:
            message = f"No number of GPUs will do. With {gpus}, {attempt.description}"
            all_preloaded = not unlisted and all(model.preload for model in config.models.values())
            if attempt.models_fit and not all_preloaded:
                message += f" {_PRELOAD_ADVICE}"
            raise FmaError("no_device", message)
        too_few = gpus
        gpus = min(max_gpus, 2 * gpus)
        attempt = attempt_with(gpus)

    best = attempt.passing_result
    while gpus - too_few > 1:
        middle = (too_few + gpus) // 2
        if result := attempt_with(middle).passing_result:
            gpus = middle
            best = result
        else:
            too_few = middle
    return gpus, best


def _attempt(
    config: Config,
    hardware: SimulatedHardware,
    requests: Sequence[SimulatedRequest],
    target_s: float,
) -> _Attempt:
    try:
        result = simulate(config, hardware, requests)
    except ConfigError as error:
        return _Attempt(description=error.message.splitlines()[0], models_fit=False)
    summary = summarise(result, hardware.gpus)
    wait = f"the p99 wait is {summary.wait_p99_s:.1f} s"
    if lost := summary.refused + summary.cut_off:
        return _Attempt(description=f"{wait}, and {lost} requests are refused or cut off.")
    meets_target = summary.wait_p99_s <= target_s
    return _Attempt(description=f"{wait}.", passing_result=result if meets_target else None)


def _max_useful_gpus(config: Config, hardware: SimulatedHardware, unlisted_models: int) -> int:
    """Return enough GPUs for every replica to have its own, however they fall across nodes."""
    gpus = unlisted_models + sum(
        model.replicas.max * (2 * model.share.devices - 1) for model in config.models.values()
    )
    if config.launchers.gpus != "all":  # The launchers may hold only one GPU of each node.
        gpus *= hardware.gpus_per_node
    return gpus
