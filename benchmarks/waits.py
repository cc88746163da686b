"""Simulate delays: against simpler ways to share a GPU, and with many models on few GPUs.

A delay is a request's wait plus its time paused. The baselines never pause, so theirs is the wait.
"""

import math
import os
import random
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks import baselines, bursty
from benchmarks.figure import Figure, Target
from fma_ray.config import from_data
from fma_ray.simulation import study, trace, workload
from fma_ray.simulation.hardware import SimulatedHardware
from fma_ray.simulation.summary import SimulationSummary, percentile, summarise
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
_DRAINING = {"drain_timeout": "1h"}  # A model with this setting is never paused.
# With these budgets all of 100 models can sleep on 6 GPUs, as docs/sizing.md advises.
_ROOM_FOR_ALL = {"sleepers_per_gpu": 24, "sleeper_gpu_memory": "20%"}


class Workload(NamedTuple):
    """Some requests, and the models and GPUs that serve them."""

    name: str
    gpus: int
    models: list[str]
    requests: Sequence[SimulatedRequest]


class Outcome(NamedTuple):
    """One workload's p99 delay under the scheduler, and under a baseline."""

    name: str
    ours_s: float
    baseline_s: float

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


class Comparison(NamedTuple):
    """One workload against each baseline."""

    with_simpler: Outcome  # Against the better of the rules in `baselines`.
    with_draining: Outcome  # Against the scheduler itself, if no request may be paused.
    dominated: bool  # One model, and no other, is almost never idle.


async def measure(directory: Path) -> AsyncIterator[Figure]:
    with ProcessPoolExecutor() as pool:
        for has_room in (False, True):
            for figure in pool.map(partial(_bursty, has_room=has_room), bursty.FAMILY):
                yield figure
        found = list(pool.map(_compare, [*_poisson(), *_azure()]))
        dominated = [each.with_simpler for each in found if each.dominated]
        title = f"Simulated p99 delay, worst of {len(dominated)} with one model almost never idle"
        yield _worst(dominated).figure(title, 0.25)
        title = f"Simulated p99 delay, worst of all {len(found)} workloads"
        yield _worst(each.with_simpler for each in found).figure(title, 1.15)
        title = f"Simulated p99 delay against draining, worst of all {len(found)}"
        yield _worst(each.with_draining for each in found).figure(title, 1.1)
        runs = [(seed, standbys) for standbys in (True, False) for seed in range(5)]
        p99s = list(pool.map(_density, *zip(*runs, strict=True)))
    ours, fixed = p99s[:5], p99s[5:]
    title = "Simulated p99 delay, 100 models on 16 GPUs, against a fixed spread"
    yield Figure(
        measure=title,
        ours=f"{min(ours):.1f} to {max(ours):.1f} s",
        baseline=f"{median(fixed):.1f} s",
        value=median(ours),
        target=Target.at_most(12, " s"),
    )


def _worst(outcomes: Iterable[Outcome]) -> Outcome:
    return max(outcomes, key=lambda outcome: outcome.ratio)


def _bursty(name: str, *, has_room: bool) -> Figure:
    """Simulate one kind of bursty traffic with the default assumptions, against draining."""
    traffic = bursty.FAMILY[name]
    requests = bursty.generate(traffic, seed=0)
    load = Workload(name, bursty.gpus_for(requests), traffic.names, requests)
    hardware = SimulatedHardware(gpus=load.gpus)
    budgets = _ROOM_FOR_ALL if has_room else {}
    ours = _simulate(load, hardware, budgets=budgets)
    draining = _simulate(load, hardware, budgets=budgets, model=_DRAINING)
    title = f"Simulated p99 delay, {len(load.models)} bursty models on {load.gpus} GPUs ({name})"
    which = "budgets in which all can sleep" if has_room else "the default budgets"
    return Figure(
        measure=f"{title}, with {which}, against draining",
        ours=f"{ours.delay_p99_s:.1f} s, {ours.cut_off} cut off",
        baseline=f"{draining.delay_p99_s:.1f} s",
        value=ours.delay_p99_s,
        target=Target.at_most(10, " s"),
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


def _compare(load: Workload) -> Comparison:
    hardware = _plain_hardware(load.gpus)
    waits = (
        baselines.waits_under(rule, load.models, load.requests, hardware, _SLEEPERS)
        for rule in (baselines.arrival_order, baselines.until_idle)
    )
    simpler_s = min(percentile(each, 0.99) for each in waits)
    budgets = {"sleepers_per_gpu": _SLEEPERS}
    ours_s = _simulate(load, hardware, budgets=budgets).delay_p99_s
    draining_s = _simulate(load, hardware, budgets=budgets, model=_DRAINING).delay_p99_s
    busy = [_busy_fraction(load.requests, model) >= _NEVER_IDLE for model in load.models]
    return Comparison(
        with_simpler=Outcome(load.name, ours_s, simpler_s),
        with_draining=Outcome(load.name, ours_s, draining_s),
        dominated=sum(busy) == 1,
    )


def _density(seed: int, standbys: bool) -> float:
    """Return the p99 delay of 100 models on 16 GPUs, with or without standby replicas."""
    models = _names(100)
    requests = workload.synthetic(models, zipf_weights(100, 1.1), 2, 2 * 3600, seed)
    load = Workload("100 models", 16, models, requests)
    budgets = {"sleepers_per_gpu": _SLEEPERS, "spare_copies": standbys}
    return _simulate(load, _plain_hardware(load.gpus), budgets=budgets).delay_p99_s


def _plain_hardware(gpus: int) -> SimulatedHardware:
    """Return what `baselines` assumes: a fixed switch time, and engines that no load slows."""
    return SimulatedHardware(gpus=gpus, switch_s=2, concurrency=10**9, half_speed_at=math.inf)


def _simulate(
    load: Workload,
    hardware: SimulatedHardware,
    *,
    budgets: Mapping[str, object],
    model: Mapping[str, object] | None = None,
) -> SimulationSummary:
    """Simulate the workload with every model preloaded. No request may be refused or cut off."""
    models = {name: {"model": name, "preload": True, **(model or {})} for name in load.models}
    config = from_data({"models": models, "budgets": budgets})
    summary = summarise(study.simulate(config, hardware, load.requests), load.gpus)
    if summary.refused or summary.cut_off:
        raise RuntimeError(f"Requests were lost in {load.name}, so its delays do not compare.")
    return summary


def _busy_fraction(requests: Sequence[SimulatedRequest], model: str) -> float:
    """Return the fraction of the time for which `model` would be busy on a GPU of its own."""
    busy_s = until_s = 0.0
    for at_s, _, duration_s in (request for request in requests if request.model == model):
        busy_s += max(0.0, at_s + duration_s - max(at_s, until_s))
        until_s = max(until_s, at_s + duration_s)
    return busy_s / max(until_s, requests[-1].at_s)


def _names(count: int) -> list[str]:
    return [f"m{rank}" for rank in range(count)]
