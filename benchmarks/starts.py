"""Real vLLM, from a request to its first token: a warm start against a fresh process."""

import time
from collections.abc import AsyncIterator
from pathlib import Path
from statistics import median

from benchmarks.figure import Figure, median_ratio
from benchmarks.load import Connection, post
from benchmarks.workbench import Workbench
from fma_ray import Client


async def measure(folder: Path) -> AsyncIterator[Figure]:
    bench = Workbench.from_environment(folder)
    model = next(iter(bench.weights))
    fields = {"model": model, "prompt": "Hello", "max_tokens": 1, "stream": True}
    request = post("/v1/completions", fields)
    warm, fresh = [], []
    # The preload also fills the caches that the fresh processes then use.
    with bench.platform([model]) as platform, Client(platform.url) as client:
        for _ in range(5):
            client.stop(model)
            began_s = time.perf_counter()
            async with bench.plain_vllm(model, 0) as url:
                fresh.append(time.perf_counter() - began_s + await _first_token_s(url, request))
            warm.append(await _first_token_s(platform.url, request, b"warm"))
    measure = "vLLM's first token, warm start against a fresh process"
    shown = (f"{median(warm):.1f} s", f"{median(fresh):.1f} s")
    yield Figure(measure, *shown, median_ratio(fresh, warm), "at least", 10, "x")


async def _first_token_s(url: str, request: bytes, start: bytes | None = None) -> float:
    connection = await Connection.open(url)
    seconds = await connection.send(request)
    connection.close()
    if connection.headers.get(b"x-fma-start") != start:
        raise RuntimeError("That was another kind of start.")
    return seconds
