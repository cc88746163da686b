"""Measure the host memory that one more sleeping vLLM model takes, in each tier."""

from collections.abc import AsyncIterator
from pathlib import Path

from benchmarks import memory
from benchmarks.bench_setup import BenchSetup
from benchmarks.figure import Figure, Target
from fma_ray import Client
from testkit.load import Connection, post

_MIB = 2**20


async def measure(directory: Path) -> AsyncIterator[Figure]:
    bench = BenchSetup.from_environment(directory)
    added, weights = max(await _further_sleepers(bench, 1), key=lambda pair: pair[0] - pair[1])
    title = "A further vLLM sleeper in host memory, beyond its weights"
    yield Figure(
        measure=title,
        ours=f"{added / _MIB:,.0f} MiB",
        baseline=f"{weights / _MIB:,.0f} MiB of weights",
        value=(added - weights) / _MIB,
        target=Target.at_most(400, " MiB"),
    )
    added, _ = max(await _further_sleepers(bench, 2))
    title = "A further vLLM sleeper on the disk"
    yield Figure(
        measure=title,
        ours=f"{added / _MIB:,.0f} MiB",
        value=added / _MIB,
        target=Target.at_most(400, " MiB"),
    )


async def _further_sleepers(bench: BenchSetup, sleep_level: int) -> list[tuple[int, int]]:
    """Have each model answer and sleep. Return the memory added and the weights' size for each.

    The first model is left out, since it also pays for the zygote.
    """
    shared_before, models, totals = memory.shared_bytes(), list(bench.weights), []
    with (
        bench.platform(
            models, preload=False, sleep_level=sleep_level, share_engine=False
        ) as platform,
        Client(platform.url) as client,
    ):
        for model in models:
            connection = await Connection.open(platform.url)
            fields = {"model": model, "prompt": "Once upon a time " * 50, "max_tokens": 16}
            await connection.send(post("/v1/completions", fields))
            connection.close()
            client.sleep(model)
            totals.append(memory.host_bytes(shared_before))
        sizes = {e.model: e.image_bytes or 0 for s in client.status().launchers for e in s.engines}
    steps = zip(totals, totals[1:], models[1:], strict=False)
    return [(after - before, sizes[model]) for before, after, model in steps]
