"""Compare the simulator's mean wait and mean delay with those of the same requests on a real Ray.

The engine is a double whose starts and switches take the simulator's times, and which pauses.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from benchmarks.figure import Figure, Target
from fma_ray.config import from_data
from fma_ray.simulation import study, workload
from fma_ray.simulation.hardware import SimulatedHardware
from fma_ray.simulation.summary import summarise
from fma_ray.simulation.workload import SimulatedRequest
from testkit.load import Connection, post
from testkit.processes import INSTANT, serving

# A switch of 2 s, a start of 30 s and the simulator's usual durations, this many times as fast.
_SPEED = 5
_SWITCH_S = 2 / _SPEED
_HARDWARE = SimulatedHardware(
    gpus=2,
    switch_s=_SWITCH_S,
    start_s=30 / _SPEED,
    # The double has no profiling to end, is not slowed by load, and has nothing to prefill.
    profile_fraction=1,
    half_speed_at=math.inf,
    prefill_tokens_per_s=math.inf,
)
_MODELS = "abcdef"
_LONG_EVERY, _LONG_FACTOR = 25, 10  # Some requests are long enough to be paused.
_TOKEN_S = 0.05


class _Measured(NamedTuple):
    wait_s: float
    delay_s: float


async def measure(directory: Path) -> AsyncIterator[Figure]:
    requests = _requests()
    model = {"model": "none", "preload": True, "max_wait": 30 / _SPEED}
    args = f"--pausable --switch-s {_SWITCH_S / 2} --start-s {_HARDWARE.start_s}"
    config = {"models": dict.fromkeys(_MODELS, model | {"engine": INSTANT, "args": args})}
    with serving(directory, config, "--cpu-devices", str(_HARDWARE.gpus)) as platform:
        url, zero_s = platform.url, time.monotonic()
        real = await asyncio.gather(*(_send(url, zero_s, each) for each in requests))
    # The simulator lets only built-in engines pause, so its models do not name the double.
    built_in = from_data({"models": dict.fromkeys(_MODELS, model)})
    summary = summarise(study.simulate(built_in, _HARDWARE, requests), _HARDWARE.gpus)
    paused = sum(each.delay_s - each.wait_s > _SWITCH_S for each in real)
    if not paused:
        raise RuntimeError("No request of the real run was paused.")
    yield _figure("mean wait", summary.wait_mean_s, mean(each.wait_s for each in real))
    title = f"mean delay, with {summary.paused} requests paused against {paused}"
    yield _figure(title, summary.delay_mean_s, mean(each.delay_s for each in real))


def _requests() -> list[SimulatedRequest]:
    weights = workload.zipf_weights(len(_MODELS), 1.1)
    slow = workload.synthetic(_MODELS, weights, 0.7, 120 * _SPEED, seed=0)
    return [
        request._replace(
            at_s=request.at_s / _SPEED,
            duration_s=request.duration_s / _SPEED * (1 if index % _LONG_EVERY else _LONG_FACTOR),
        )
        for index, request in enumerate(slow)
    ]


async def _send(url: str, zero_s: float, request: SimulatedRequest) -> _Measured:
    """Stream a request at its time. Its delay is what it takes beyond its duration."""
    await asyncio.sleep(zero_s + request.at_s - time.monotonic())
    intervals = math.ceil(request.duration_s / _TOKEN_S)
    fields = {
        "model": request.model,
        "stream": True,
        "chunks": intervals + 1,
        "interval_s": request.duration_s / intervals,
    }
    connection = await Connection.open(url)
    try:
        began_s = time.monotonic()
        wait_s = await connection.send(post("/v1/completions", fields))
        return _Measured(wait_s=wait_s, delay_s=time.monotonic() - began_s - request.duration_s)
    finally:
        connection.close()


def _figure(title: str, simulated_s: float, real_s: float) -> Figure:
    return Figure(
        measure=f"Simulated {title}, off the real run's by",
        ours=f"{simulated_s:.2f} s",
        baseline=f"{real_s:.2f} s",
        value=100 * abs(simulated_s / real_s - 1),
        target=Target.at_most(20, "%"),
    )
