"""Simulate waits: against two simpler ways to share a GPU, and with many models on few GPUs."""

import os
import random
from collections.abc import AsyncIterator, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks import baselines
from benchmarks.figure import Figure, Target
from fma_ray.config import from_data
from fma_ray.simulation import study, trace, workload
from fma_ray.simulation.hardware import SimulatedHardware
from fma_ray.simulation.summary import percentile, summarise
from fma_ray.simulation.workload import SimulatedRequest, zipf_weights

AZURE_VARIABLE = "FMA_BENCH_AZURE"
_SLEEPERS = 8
_REQUESTS = 8000
# GPUs, and the models' weights.
_MIXES: dict[str, tuple[int, Sequence[float]]] = {
    "2 equal models": (1, [1, 1]),
    "4 equal models": (1, [1] * 4),
    "95% for one of 3 models": (1, [38, 1, 1]),
    "6 Zipf models": (1, zipf_weights(6, 1.1)),
    "12 Zipf models, 3 too many to sleep": (1, zipf_weights(12, 1.1)),
    "16 Zipf models on 4 GPUs": (4, zipf_weights(16, 1.1)),
}
_RATES_PER_GPU = (0.02, 0.05, 0.1, 0.2, 0.5, 1, 2)
# A model is almost never idle if, with a GPU to itself, it would be busy this much of the time.
_NEVER_IDLE = 0.99


class Workload(NamedTuple):
    """Some requests, and the models and GPUs that serve them."""

    name: str
    gpus: int
    models: list[str]
    requests: Sequence[SimulatedRequest]


class Outcome(NamedTuple):
    """One workload's p99 wait under the scheduler, and under the better baseline."""

    name: str
    ours_s: float
    baseline_s: float
    dominated: bool  # One model, and no other, is almost never idle.

    @property
    def ratio(self) -> float:
        return self.ours_s / self.baseline_s

    def figure(self, measure: str, target: float) -> Figure:
        return Figure(
            measure=f"{measure} ({self.name})",
            ours=f"{self.ours_s:.1f} s",
            baseline=f"{self.baseline_s:.1f} s",
            value=self.ratio,
            target=Target.at_most(target, "x"),
        )


async def measure(directory: Path) -> AsyncIterator[Figure]:
    with ProcessPoolExecutor() as pool:
        outcomes = list(pool.map(_compare, [*_poisson(), *_azure()]))
        dominated = [outcome for outcome in outcomes if outcome.dominated]
        title = f"Simulated p99 wait, worst of {len(dominated)} with one model almost never idle"
        yield max(dominated, key=lambda outcome: outcome.ratio).figure(title, 0.25)
        title = f"Simulated p99 wait, worst of all {len(outcomes)} workloads"
        yield max(outcomes, key=lambda outcome: outcome.ratio).figure(title, 1.15)
        runs = [(seed, standbys) for standbys in (True, False) for seed in range(5)]
        p99s = list(pool.map(_density, *zip(*runs, strict=True)))
    ours, fixed = p99s[:5], p99s[5:]
    title = "Simulated p99 wait, 100 models on 16 GPUs, against a fixed spread"
    yield Figure(
        measure=title,
        ours=f"{min(ours):.1f} to {max(ours):.1f} s",
        baseline=f"{median(fixed):.1f} s",
        value=median(ours),
        target=Target.at_most(12, " s"),
    )


def _poisson() -> Iterator[Workload]:
    for mix, (gpus, weights) in _MIXES.items():
        models = _names(len(weights))
        for rate in _RATES_PER_GPU:
            per_s = rate * gpus
            requests = workload.synthetic(models, weights, per_s, _REQUESTS / per_s, seed=0)
            yield Workload(f"{mix}, {per_s:g}/s", gpus, models, requests)


def _azure() -> Iterator[Workload]:
    """Yield workloads with Azure's real arrivals and token counts, spread over made-up models."""
    if not (directory := os.environ.get(AZURE_VARIABLE)):
        print(f"(Without Azure's traces: {AZURE_VARIABLE} is not set.)", flush=True)
        return
    for name in ("code", "conv"):
        real = trace.read(Path(directory, f"{name}.csv"), {"any": "any"}, tokens_per_s=50)
        for mix, (gpus, weights) in _MIXES.items():
            models, source = _names(len(weights)), random.Random(0)
            for fraction in (0.1, 1):
                kept = (request for request in real if source.random() < fraction)
                requests = [r._replace(model=source.choices(models, weights)[0]) for r in kept]
                yield Workload(f"{mix}, {fraction:.0%} of Azure's {name}", gpus, models, requests)


def _compare(load: Workload) -> Outcome:
    hardware = SimulatedHardware(gpus=load.gpus)
    waits = (
        baselines.waits_under(rule, load.models, load.requests, hardware, _SLEEPERS)
        for rule in (baselines.arrival_order, baselines.until_idle)
    )
    better_s = min(percentile(each, 0.99) for each in waits)
    busy = [_busy_fraction(load.requests, model) >= _NEVER_IDLE for model in load.models]
    return Outcome(load.name, _p99_s(load, standbys=True), better_s, sum(busy) == 1)


def _density(seed: int, standbys: bool) -> float:
    """Return the p99 wait of 100 models on 16 GPUs, with or without standby replicas."""
    models = _names(100)
    requests = workload.synthetic(models, zipf_weights(100, 1.1), 2, 2 * 3600, seed)
    return _p99_s(Workload("", 16, models, requests), standbys=standbys)


def _p99_s(load: Workload, *, standbys: bool) -> float:
    models = {name: {"model": name, "preload": True} for name in load.models}
    budgets = {"sleepers_per_gpu": _SLEEPERS, "spare_copies": standbys}
    config = from_data({"models": models, "budgets": budgets})
    summary = summarise(
        study.simulate(config, SimulatedHardware(gpus=load.gpus), load.requests), load.gpus
    )
    if summary.refused or summary.cut_off:
        raise RuntimeError(f"Requests were lost in {load.name}, so its waits do not compare.")
    return summary.wait_p99_s


def _busy_fraction(requests: Sequence[SimulatedRequest], model: str) -> float:
    """Return the fraction of the time for which `model` would be busy on a GPU of its own."""
    busy_s = until_s = 0.0
    for at_s, _, duration_s in (request for request in requests if request.model == model):
        busy_s += max(0.0, at_s + duration_s - max(at_s, until_s))
        until_s = max(until_s, at_s + duration_s)
    return busy_s / max(until_s, requests[-1].at_s)


def _names(count: int) -> list[str]:
    return [f"m{rank}" for rank in range(count)]
