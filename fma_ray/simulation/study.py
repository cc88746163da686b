"""The two questions that a simulation answers: how long are the waits, and how few GPUs will do."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from fma_ray.capacity import feasibility
from fma_ray.config import Config, ConfigError
from fma_ray.errors import FmaError
from fma_ray.simulation.simulator import Hardware, SimulationResult, Simulator
from fma_ray.simulation.summary import summarise
from fma_ray.simulation.workload import Request


def simulate(config: Config, hardware: Hardware, requests: Sequence[Request]) -> SimulationResult:
    if problems := feasibility.on_launchers(config, {}, hardware.launchers(config)):
        raise ConfigError("\n".join(problems))
    return Simulator(config, hardware).run(requests)


def fewest_gpus(
    config: Config,
    hardware: Hardware,
    requests: Sequence[Request],
    target_s: float,
    tell: Callable[[int, str], None],
) -> tuple[int, SimulationResult]:
    """The fewest with which the p99 wait is within `target_s`, and no request is lost.

    It doubles and then halves, so it takes for granted that more GPUs do no harm.
    """
    outcomes: dict[int, SimulationResult | str] = {}

    def will_do(gpus: int) -> bool:
        try:
            record = simulate(config, replace(hardware, gpus=gpus), requests)
        except ConfigError as error:
            outcomes[gpus] = verdict = error.message.splitlines()[0]
        else:
            summary = summarise(record, gpus)
            verdict = f"the p99 wait is {summary.wait_p99_s:.1f} s"
            lost = summary.refused + summary.cut_off
            verdict += f", and {lost} requests are refused or cut off." if lost else "."
            good = summary.wait_p99_s <= target_s and not lost
            outcomes[gpus] = record if good else verdict
        tell(gpus, verdict)
        return isinstance(outcomes[gpus], SimulationResult)

    unlisted = {request.model for request in requests} - config.models.keys()
    # Enough for every replica to have GPUs of its own, however they fall across nodes.
    most = len(unlisted) + sum(
        model.replicas.max * (2 * model.share.devices - 1) for model in config.models.values()
    )
    if config.launchers.gpus != "all":  # They leave most of each node to others.
        most *= hardware.gpus_per_node
    too_few, enough = 0, 1
    while not will_do(enough):
        if enough >= most:
            cold = bool(unlisted) or not all(model.preload for model in config.models.values())
            advice = "A model that is not preloaded makes its first requests wait for a start."
            found = f"No number of GPUs will do. With {enough}, {outcomes[enough]}"
            raise FmaError("no_device", found + f" {advice}" * (cold and "p99" in found))
        too_few, enough = enough, min(most, 2 * enough)
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if will_do(middle) else (middle, enough)
    best = outcomes[enough]
    assert isinstance(best, SimulationResult)
    return enough, best
