"""Time real vLLM's first token after a wake from the disk, a warm start and a cold start."""

import time
from collections.abc import AsyncIterator
from pathlib import Path
from statistics import median

from benchmarks import memory
from benchmarks.bench_setup import BenchSetup
from benchmarks.figure import Figure, Target, median_ratio
from fma_ray import Client
from testkit.load import Connection, post


async def measure(directory: Path) -> AsyncIterator[Figure]:
    bench = BenchSetup.from_environment(directory)
    model = next(iter(bench.weights))
    fields = {"model": model, "prompt": "Hello", "max_tokens": 1, "stream": True}
    request = post("/v1/completions", fields)
    flags, env = bench.chosen_settings(model)
    disk, warm, fresh = [], [], []
    # The preload also fills the caches that the fresh processes then use.
    with bench.platform([model], sleep_level=2) as platform, Client(platform.url) as client:
        for _ in range(5):
            client.stop(model)
            began_s = time.perf_counter()
            async with bench.plain_vllm(model, 0, *flags, env=env) as url:
                fresh.append(time.perf_counter() - began_s + await _first_token_s(url, request))
            warm.append(await _first_token_s(platform.url, request, b"warm"))
            client.sleep(model)
            memory.drop_from_page_cache(platform.tree())
            disk.append(await _first_token_s(platform.url, request, b"hot"))
    measure = "vLLM's first token, warm start against a fresh process"
    yield Figure(
        measure=measure,
        ours=f"{median(warm):.1f} s",
        baseline=f"{median(fresh):.1f} s",
        value=median_ratio(fresh, warm),
        target=Target.at_least(10, "x"),
    )
    measure = "vLLM's first token, wake from the disk against a warm start"
    yield Figure(
        measure=measure,
        ours=f"{median(disk):.2f} s",
        baseline=f"{median(warm):.1f} s",
        value=median_ratio(warm, disk),
        target=Target.at_least(3, "x"),
    )


async def _first_token_s(url: str, request: bytes, start: bytes | None = None) -> float:
    connection = await Connection.open(url)
    seconds = await connection.send(request)
    connection.close()
    if connection.headers.get(b"x-fma-start") != start:
        raise RuntimeError("That was another kind of start.")
    return seconds
