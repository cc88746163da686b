"""One contestant's run through the trace."""

import asyncio
import random
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil

from benchmarks.load import Connection, post
from benchmarks.race.contestants import Reach
from fma_ray import devices
from fma_ray.simulation.workload import zipf_weights

_BURSTS, _MEAN_GAP_S, _TOKENS = 12, 15, 16
_SAMPLE_INTERVAL_S = 2


class Arrival(NamedTuple):
    at_s: float
    model: str


@dataclass(frozen=True)
class Result:
    first_tokens_s: list[float]  # In rising order.
    total_s: float
    host_gib: float
    gpu_gib: float


def bursty_trace(models: list[str], seed: int) -> list[Arrival]:
    """Bursts come at random times. Each has 3 to 6 requests for one model, within a second."""
    source, weights = random.Random(seed), zipf_weights(len(models), 1)
    arrivals, at_s = [], 0.0
    for model in source.choices(models, weights, k=_BURSTS):
        arrivals += [Arrival(at_s + source.random(), model) for _ in range(source.randint(3, 6))]
        at_s += source.expovariate(1 / _MEAN_GAP_S)
    return sorted(arrivals)


async def run(reach: Reach, trace: list[Arrival], gpus: list[devices.Device]) -> Result:
    began_s = time.perf_counter()
    requests = asyncio.gather(*(_ask(reach, began_s + at_s, model) for at_s, model in trace))
    samples = []
    while not requests.done():
        samples.append(await asyncio.to_thread(_memory_gib, gpus))
        await asyncio.wait([requests], timeout=_SAMPLE_INTERVAL_S)
    peaks = map(max, zip(*samples, strict=True))
    return Result(sorted(requests.result()), time.perf_counter() - began_s, *peaks)


async def _ask(reach: Reach, due_s: float, model: str) -> float:
    fields = {"model": model, "prompt": "Once upon a time", "temperature": 0, "stream": True}
    fields |= {"max_tokens": _TOKENS, "ignore_eos": True}
    await asyncio.sleep(due_s - time.perf_counter())
    async with reach(model) as url:
        connection = await Connection.open(url)
        waited_s = time.perf_counter() - due_s
        waited_s += await connection.send(post(f"{urlsplit(url).path}/v1/completions", fields))
        connection.close()
    if b'"finish_reason":"length"' not in connection.body:
        raise RuntimeError(f"A reply was cut short: {connection.body[-500:].decode()}")
    return waited_s


def _memory_gib(gpus: list[devices.Device]) -> tuple[float, float]:
    """The host's is by proportional set size, which counts a shared page once."""
    host_bytes = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            host_bytes += process.memory_full_info().pss
    gpu_bytes = sum(gpu.memory_bytes - devices.read_memory(gpu).free_bytes for gpu in gpus)
    return host_bytes / 2**30, gpu_bytes / 2**30
