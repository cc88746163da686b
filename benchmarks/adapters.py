"""Measure what a LoRA adapter costs on real vLLM, at its first request and once it is loaded."""

import os
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks import variants
from benchmarks.bench_setup import BenchSetup
from benchmarks.figure import Figure, Target, median_ratio
from benchmarks.variants import BASE, CheckingClient
from fma_ray.engines.driver_registry import VLLM

_OTHER = "other"  # It has an engine of its own, from which a hot switch goes to the base.
_ADAPTERS_PER_SWITCH = 10
_ROUNDS = 20
_TOKENS = 16
# Plain vLLM needs room beside the base, but the other model must not fit there.
_GPU_BASE_FLAGS = ["--gpu-memory-utilization", "0.4"]


async def measure(directory: Path) -> AsyncIterator[Figure | str]:
    bench = BenchSetup.from_environment(directory)
    weights = next(iter(bench.weights.values()))
    made = variants.adapters(weights, directory, int(os.environ.get("FMA_BENCH_ADAPTERS", "200")))
    paths = {name: str(variant.directory) for name, variant in made.items() if name != BASE}
    args = bench.args + (_GPU_BASE_FLAGS if bench.gpus else [])
    models: dict[str, dict[str, object]] = {
        BASE: {"model": weights, "args": args, "adapters": paths, "preload": True},
        _OTHER: {"model": weights, "share_engine": False, "preload": True},
    }
    client = CheckingClient(made | {_OTHER: made[BASE]})
    with bench.serve_vllm(models) as platform:
        async for found in _first_requests(client, platform.url, list(paths)):
            yield found
        name, path = next(iter(paths.items()))
        plain = replace(bench, weights={BASE: weights}, args=args)
        flags, env = plain.chosen_settings(BASE)
        flags += VLLM.lora_args(args, VLLM.lora_rank(args, variants.ADAPTER_RANK))
        flags += ["--lora-modules", f"{name}={path}"]
        async with plain.plain_vllm(BASE, 0, *flags, env=env) as plain_url:
            yield await _loaded(client, platform.url, plain_url, name)
    yield client.figure()


async def _first_requests(
    client: CheckingClient, url: str, adapters: Sequence[str]
) -> AsyncIterator[Figure | str]:
    """Ask each adapter twice, and time a hot switch to their base now and then."""
    added_s, switches_s, awake_s = [], [], []
    await client.ask(url, BASE, None)
    for index, name in enumerate(adapters):
        if not index % _ADAPTERS_PER_SWITCH:
            await client.ask(url, _OTHER, "hot")
            switches_s.append((await client.ask(url, BASE, "hot")).first_token_s)
            awake_s.append((await client.ask(url, BASE, "awake")).first_token_s)
        first, second = [await client.ask(url, name, "awake") for _ in range(2)]
        added_s.append(first.first_token_s - second.first_token_s)
    yield Figure(
        measure=f"Time added to the first request for one of {len(adapters)} adapters, "
        "against the first token after a hot switch",
        ours=f"{median(added_s) * 1000:.0f} ms",
        baseline=f"{median(switches_s) * 1000:.0f} ms",
        value=median(added_s) / median(switches_s),
        target=Target.at_most(0.5, "x"),
    )
    yield f"Without a switch, the adapters' base took {median(awake_s) * 1000:.0f} ms to a token."


async def _loaded(client: CheckingClient, url: str, plain_url: str, adapter: str) -> Figure:
    ours_s, theirs_s = [], []
    for _ in range(1 + _ROUNDS):
        ours_s.append((await client.ask(url, adapter, "awake", _TOKENS)).total_s)
        theirs_s.append((await client.ask(plain_url, adapter, None, _TOKENS)).total_s)
    del ours_s[0], theirs_s[0]  # That round loaded the adapter.
    return Figure(
        measure=f"{_TOKENS} tokens from a loaded adapter, slower than plain vLLM by",
        ours=f"{median(ours_s) * 1000:.0f} ms",
        baseline=f"{median(theirs_s) * 1000:.0f} ms",
        value=100 * (median_ratio(ours_s, theirs_s) - 1),
        target=Target.at_most(5, "%"),
    )
