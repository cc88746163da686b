"""GGUF models through fma-ray, against the same llama-server behind llama.cpp's own router.

Both servers run at once, with one model loaded each, and are asked in turn.
"""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median

from benchmarks.bench_setup import BenchSetup
from benchmarks.figure import Figure, Target, median_ratio
from benchmarks.race import chat, peers
from benchmarks.race.models import as_chat_models
from testkit.load import Connection, post
from testkit.processes import serving

_ROUNDS = 21
_TOKENS = 16
_CLIENTS = 4  # As many as llama-server runs at once by default.
# The router's llama-server spins for 200 ms after a request, on the cores that the next one needs.
_SETTLE_S = 0.3

Probe = Callable[[str], Awaitable[float]]  # It measures the server at a URL.


async def measure(directory: Path) -> AsyncIterator[Figure | str]:
    rounds = int(os.environ.get("FMA_BENCH_GGUF_ROUNDS", _ROUNDS))
    bench = BenchSetup.from_environment(directory)
    if bench.gpus:
        yield "gguf has not run, because `make bench` installs only the CPU build of llama.cpp."
        return
    bench = replace(bench, weights=as_chat_models(bench.weights, directory / "models"))
    models = {name: {"model": str(file), "gpu": 1} for name, file in peers.prepare(bench).items()}
    async with peers.llama_cpp(bench) as router:
        with serving(directory, {"models": models}, *bench.serve_options) as platform:
            urls = (platform.url, router.urls[next(iter(models))])
            for url in urls:  # Each model has then started once, and the last one is loaded.
                await _check_answers(url, list(models))
            async for figure in compare(urls, list(models), rounds):
                yield figure


async def compare(urls: tuple[str, str], models: list[str], rounds: int) -> AsyncIterator[Figure]:
    """Measure fma-ray and the router, at `urls`. Neither may have the first model loaded."""
    switches = [partial(_switch_s, model=model) for model in islice(cycle(models), rounds)]
    yield _switch_figure(*await _in_turn(switches, *urls))
    for url in urls:
        await _complete(url, models[0], tokens=1)
    for clients in (1, _CLIENTS):
        probes = [partial(_tokens_per_s, model=models[0], clients=clients)] * rounds
        yield _speed_figure(clients, *await _in_turn(probes, *urls))


async def _in_turn(probes: Sequence[Probe], *urls: str) -> list[list[float]]:
    """Return each server's results. They take turns at going first."""
    results: dict[str, list[float]] = {url: [] for url in urls}
    for number, probe in enumerate(probes):
        for url in urls[::-1] if number % 2 else urls:
            await asyncio.sleep(_SETTLE_S)
            results[url].append(await probe(url))
    return list(results.values())


async def _check_answers(url: str, models: list[str]) -> None:
    for model in models:
        answer = await chat.ask(url, model, "What is the capital of France?", max_tokens=16)
        if "Paris" not in answer.text:
            raise RuntimeError(f"Model '{model}' does not know France's capital: {answer.text!r}.")


async def _switch_s(url: str, *, model: str) -> float:
    """Return the time to one token. The prompt is one word, so that it does not hide the switch."""
    began_at = time.perf_counter()
    connection = await _complete(url, model, tokens=1)
    if connection.headers.get(b"x-fma-start") == b"awake":
        raise RuntimeError(f"Model '{model}' was awake, so no switch was measured.")
    return time.perf_counter() - began_at


async def _tokens_per_s(url: str, *, model: str, clients: int) -> float:
    began_at = time.perf_counter()
    done = await asyncio.gather(*(_complete(url, model, _TOKENS) for _ in range(clients)))
    took_s = time.perf_counter() - began_at
    if not all(b'"completion_tokens":%d,' % _TOKENS in connection.body for connection in done):
        raise RuntimeError(f"Model '{model}' did not write {_TOKENS} tokens for each client.")
    return clients * _TOKENS / took_s


async def _complete(url: str, model: str, tokens: int) -> Connection:
    """Stream exactly this many tokens, on a new connection."""
    fields = {"prompt": "Hello", "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    connection = await Connection.open(url)
    try:
        await connection.send(post("/v1/completions", {"model": model, "stream": True, **fields}))
    finally:
        connection.close()
    return connection


def _switch_figure(ours_s: list[float], router_s: list[float]) -> Figure:
    return Figure(
        measure="A switch between GGUF models, against llama.cpp's router",
        ours=f"{median(ours_s) * 1000:.0f} ms",
        baseline=f"{median(router_s) * 1000:.0f} ms",
        value=median_ratio(ours_s, router_s),
        target=Target.at_most(1.2, "x"),
    )


def _speed_figure(clients: int, ours: list[float], router: list[float]) -> Figure:
    who = "1 client" if clients == 1 else f"{clients} clients"
    return Figure(
        measure=f"Tokens a second of a GGUF model for {who}, against llama.cpp's router",
        ours=f"{median(ours):.1f}",
        baseline=f"{median(router):.1f}",
        value=median_ratio(ours, router),
        target=Target.at_least(0.95, "x"),
    )
