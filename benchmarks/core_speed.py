"""Time the scheduler's handling of one event in large clusters, and a whole simulation."""

import time
from collections.abc import AsyncIterator
from pathlib import Path
from statistics import median

from benchmarks import simulator_speed
from benchmarks.figure import Figure, Target, median_ratio
from fma_ray.config import from_data
from fma_ray.scheduling import Scheduler, SleeperLimits, actions, events
from fma_ray.simulation import workload
from fma_ray.simulation.hardware import SimulatedHardware
from fma_ray.simulation.simulator import Simulator
from fma_ray.simulation.summary import percentile

_SPAN_S = 300
_SHARES = ("1", "1", "0.5", "1", "0.25", "1", "20GiB", "1", "1", "2")


class _Timed(Scheduler):
    """A scheduler that times every event from the first request on."""

    def __init__(self) -> None:
        super().__init__(SleeperLimits())
        self.times_s: list[float] = []

    def handle(self, event: events.Event, now_s: float) -> list[actions.Action]:
        began = time.perf_counter()
        result = super().handle(event, now_s)
        if self.times_s or isinstance(event, events.ModelRequested):
            self.times_s.append(time.perf_counter() - began)
        return result


async def measure(directory: Path) -> AsyncIterator[Figure]:
    rounds = [(_p99_ms(1000, seed), _p99_ms(100, seed)) for seed in range(3)]
    large, small = zip(*rounds, strict=True)
    title = "The scheduler's time for an event, p99, at 1,000 GPUs and 10,000 models"
    yield Figure(
        measure=title,
        ours=f"{median(large):.2f} ms",
        value=median(large),
        target=Target.at_most(1, " ms"),
    )
    title = "The same, against a tenth of that size"
    yield Figure(
        measure=title,
        ours=f"{median(large):.2f} ms",
        baseline=f"{median(small):.2f} ms",
        value=median_ratio(large, small),
        target=Target.at_most(2, "x"),
    )
    yield simulator_speed.compare(directory)


def _p99_ms(gpus: int, seed: int) -> float:
    """Simulate a cluster, and return the p99 time for an event.

    Half of the models are preloaded, and the load grows with the cluster.
    """
    models = {
        f"m{rank}": {"model": "m", "gpu": _SHARES[rank % len(_SHARES)], "preload": rank < 5 * gpus}
        for rank in range(10 * gpus)
    }
    per_s, weights = gpus / 8, workload.zipf_weights(len(models), 1.1)
    requests = workload.synthetic(list(models), weights, per_s, _SPAN_S, seed)
    core = _Timed()
    Simulator(from_data({"models": models}), SimulatedHardware(gpus=gpus), core).run(requests)
    return 1000 * percentile(sorted(core.times_s), 0.99)
