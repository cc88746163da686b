"""A study answers one of two questions: what the delays are, or how few GPUs are enough."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from fma_ray.capacity import feasibility
from fma_ray.config import Config, ConfigError
from fma_ray.errors import FmaError
from fma_ray.simulation.hardware import SimulatedHardware
from fma_ray.simulation.result import SimulationResult
from fma_ray.simulation.simulator import ProgressCallback, Simulator
from fma_ray.simulation.summary import delay_p99_s
from fma_ray.simulation.workload import SimulatedRequest
from fma_ray.units import format_names

_PRELOAD_ADVICE = "A model that is not preloaded makes its first requests wait for a start."
_MAX_MODELS_NAMED = 5


@dataclass(frozen=True, kw_only=True)
class _Attempt:
    """What came of simulating one number of GPUs."""

    description: str  # It completes the sentence "With 4 GPUs, ...".
    models_fit: bool = True
    overload: str | None = None  # As `describe_overload` returns it.
    passing_result: SimulationResult | None = None  # It is kept only if the target was met.


def simulate(
    config: Config,
    hardware: SimulatedHardware,
    requests: Sequence[SimulatedRequest],
    progress: ProgressCallback | None = None,
) -> SimulationResult:
    """Run one simulation. Raise ConfigError if the config's models cannot fit the hardware."""
    launchers, plan = hardware.launchers(config), hardware.plan(config)
    if problems := feasibility.on_launchers(config, hardware.measured_weights, launchers, plan):
        raise ConfigError("\n".join(problems))
    return Simulator(config, hardware, progress=progress).run(requests)


def describe_overload(result: SimulationResult) -> str | None:
    """Say that replicas.max is the limit, if it held up enough requests to decide the p99."""
    if result.found_full.total() <= 0.01 * len(result.served):
        return None
    names = format_names([name for name, _ in result.found_full.most_common()], _MAX_MODELS_NAMED)
    return (
        f"replicas.max is the limit: {result.found_full.total()} requests found every engine "
        f"that it allows full. Raise it for {names}."
    )


def fewest_gpus(
    config: Config,
    hardware: SimulatedHardware,
    requests: Sequence[SimulatedRequest],
    target_s: float,
    report: Callable[[int, str], None],
    progress: ProgressCallback | None = None,
) -> tuple[int, SimulationResult]:
    """Return the fewest GPUs that keep the p99 delay within `target_s` and lose no request.

    The search doubles the number and then bisects, so it assumes that more GPUs never do harm.
    `report` gets each number that is tried, and a description of its result.
    """

    @cache
    def attempt_with(gpus: int) -> _Attempt:
        attempt = _attempt(config, replace(hardware, gpus=gpus), requests, target_s, progress)
        report(gpus, attempt.description)
        return attempt

    unlisted = {request.model for request in requests} - config.models.keys()
    max_gpus = _max_useful_gpus(config, hardware, len(unlisted))
    too_few = 0
    gpus = 1
    while not (best := attempt_with(gpus).passing_result):
        # Overloaded runs are slow, and more GPUs may not help. So the most are tried at once.
        may_be_hopeless = gpus == max_gpus or attempt_with(gpus).overload
        if may_be_hopeless and not attempt_with(max_gpus).passing_result:
            all_preloaded = not unlisted and all(model.preload for model in config.models.values())
            raise _no_number_will_do(max_gpus, attempt_with(max_gpus), all_preloaded=all_preloaded)
        too_few = gpus
        gpus = min(max_gpus, 2 * gpus)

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
    progress: ProgressCallback | None,
) -> _Attempt:
    try:
        result = simulate(config, hardware, requests, progress)
    except ConfigError as error:
        return _Attempt(description=error.message.splitlines()[0], models_fit=False)
    delay_s = delay_p99_s(result)
    lost = result.refusals.total() + result.cut_off
    losses = f", and {lost} requests are refused or cut off" if lost else ""
    return _Attempt(
        description=f"the p99 delay is {delay_s:.1f} s{losses}.",
        overload=describe_overload(result),
        passing_result=result if delay_s <= target_s and not lost else None,
    )


def _no_number_will_do(gpus: int, attempt: _Attempt, *, all_preloaded: bool) -> FmaError:
    message = f"No number of GPUs will do. With {gpus}, {attempt.description}"
    if attempt.overload:
        message += f" {attempt.overload}"
    elif attempt.models_fit and not all_preloaded:
        message += f" {_PRELOAD_ADVICE}"
    return FmaError("no_device", message)


def _max_useful_gpus(config: Config, hardware: SimulatedHardware, unlisted_models: int) -> int:
    """Return enough GPUs for every replica to have its own, however they fall across nodes."""
    automatic = replace(hardware, gpus=hardware.gpus_per_node).automatic_shares(config)
    gpus = unlisted_models + sum(
        model.replicas.max * (2 * automatic.get(name, model.share).devices - 1)
        for name, model in config.models.items()
    )
    if config.launchers.gpus != "all":  # The launchers may hold only one GPU of each node.
        gpus *= hardware.gpus_per_node
    return gpus
