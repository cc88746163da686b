"""Compare the simulator's mean wait with that of the same requests on a real Ray.

The engine is a double whose starts and switches take the simulator's times.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from pathlib import Path
from statistics import mean

from benchmarks.figure import Figure, Target
from fma_ray.config import from_data
from fma_ray.simulation import study, workload
from fma_ray.simulation.hardware import SimulatedHardware
from fma_ray.simulation.summary import summarise
from testkit.load import Connection, post
from testkit.processes import INSTANT, serving

# The simulator's usual costs and durations, this many times as fast.
_SPEED = 5
_HARDWARE = SimulatedHardware(gpus=2, sleep_s=1 / _SPEED, wake_s=1 / _SPEED, start_s=30 / _SPEED)


async def measure(directory: Path) -> AsyncIterator[Figure]:
    args = f"--switch-s {_HARDWARE.wake_s} --start-s {_HARDWARE.start_s}"
    model = {"model": "none", "engine": INSTANT, "args": args, "preload": True}
    config = {"models": dict.fromkeys("abcdef", model | {"max_wait": 30 / _SPEED})}
    slow = workload.synthetic("abcdef", workload.zipf_weights(6, 1.1), 0.7, 120 * _SPEED, seed=0)
    requests = [
        workload.SimulatedRequest(r.at_s / _SPEED, r.model, r.duration_s / _SPEED) for r in slow
    ]
    with serving(directory, config, "--cpu-devices", str(_HARDWARE.gpus)) as platform:
        url, zero_s = platform.url, time.monotonic()
        real_s = mean(await asyncio.gather(*(_wait_s(url, zero_s, each) for each in requests)))
    record = study.simulate(from_data(config), _HARDWARE, requests)
    simulated_s = summarise(record, _HARDWARE.gpus).wait_mean_s
    error = 100 * abs(simulated_s / real_s - 1)
    yield Figure(
        measure="Simulated mean wait, off the real run's by",
        ours=f"{simulated_s:.2f} s",
        baseline=f"{real_s:.2f} s",
        value=error,
        target=Target.at_most(20, "%"),
    )


async def _wait_s(url: str, zero_s: float, request: workload.SimulatedRequest) -> float:
    """Send a request at its time, and return the seconds until its stream's first event."""
    await asyncio.sleep(zero_s + request.at_s - time.monotonic())
    fields = {"model": request.model, "stream": True, "chunks": 2, "interval_s": request.duration_s}
    connection = await Connection.open(url)
    try:
        return await connection.send(post("/v1/completions", fields))
    finally:
        connection.close()
