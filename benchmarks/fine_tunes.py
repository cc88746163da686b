"""Measure what one more fine-tune costs on real vLLM, in a shared engine and in one of its own.

One server has both kinds of model, so that the two sides of a time can alternate.
"""

import os
import random
import subprocess
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil

from benchmarks import memory, variants
from benchmarks.bench_setup import BenchSetup
from benchmarks.figure import Figure, Target, median_ratio
from fma_ray import Client
from fma_ray.config.schema import Budgets
from fma_ray.status import EngineStatus
from fma_ray.units import format_bytes
from testkit.processes import Program

_ON_DISK = "on-disk"


@dataclass(frozen=True)
class _Usage:
    """The host memory of the whole server, and the processes of its engines."""

    host_bytes: float
    processes: float


class _Server:
    """The running server, and the ways in which the suite observes it."""

    def __init__(self, platform: Program, admin: Client, client: variants.CheckingClient) -> None:
        self.platform = platform
        self.admin = admin
        self._client = client
        self._url = platform.url
        self._shared_before_bytes = memory.shared_bytes()

    async def first_token_s(self, model: str, start: str | None = None) -> float:
        return (await self._client.ask(self._url, model, start)).first_token_s

    def engines(self) -> list[EngineStatus]:
        return [engine for each in self.admin.status().launchers for engine in each.engines]

    def usage(self) -> _Usage:
        engines = [psutil.Process(engine.pid) for engine in self.engines() if engine.pid]
        return _Usage(
            host_bytes=memory.host_bytes(self._shared_before_bytes),
            processes=sum(1 + len(engine.children(recursive=True)) for engine in engines),
        )


async def measure(directory: Path) -> AsyncIterator[Figure | str]:
    bench = BenchSetup.from_environment(directory)
    count = max(3, int(os.environ.get("FMA_BENCH_FINE_TUNES", "20")))
    shared = variants.fine_tunes(next(iter(bench.weights.values())), directory, count)
    fitting = list(shared)[: Budgets().sleepers_per_gpu + 1]
    own = {f"own-{name}": shared[name] for name in fitting}
    every = shared | own | {_ON_DISK: shared[fitting[0]]}
    models: dict[str, dict[str, object]] = {
        name: {"model": str(variant.directory), "share_engine": name in shared}
        for name, variant in every.items()
    }
    models[_ON_DISK]["sleep_level"] = 2
    client = variants.CheckingClient(every)
    with bench.serve_vllm(models) as platform, Client(platform.url) as admin:
        server = _Server(platform, admin, client)
        own_usages = await _fill_with_own_engines(server, list(own))
        usages, first_request = await _first_requests(server, list(shared), next(iter(own)))
        weight_bytes = max(engine.image_bytes or 0 for engine in server.engines())
        disk_bytes = admin.status().launchers[0].disk_bytes
        if bench.gpus:
            later_switch = await _against_a_copy(server, list(shared), bench, weight_bytes)
        else:
            later_switch = await _against_the_disk(server, list(shared))

    ours, theirs = _mean_step(usages), _mean_step(own_usages)
    yield Figure(
        measure=f"Host memory for a further fine-tune, against its {format_bytes(weight_bytes)}",
        ours=f"{format_bytes(ours.host_bytes)}, with {len(usages)} models",
        baseline=f"{format_bytes(theirs.host_bytes)}, with {len(own_usages)} models",
        value=ours.host_bytes / weight_bytes,
        target=Target.at_most(1.1, "x"),
    )
    yield Figure(
        measure="Processes for a further fine-tune",
        ours=f"{usages[-1].processes:g} in all",
        baseline=f"{theirs.processes:g} each",
        value=(usages[-1].processes - usages[0].processes) / (count - 1),
        target=Target.at_most(0),
    )
    yield first_request
    yield later_switch
    yield client.figure()
    if disk_bytes:
        yield (
            f"The fine-tunes did not fit in host memory, and {format_bytes(disk_bytes)} of them "
            "went to the disk, so their memory reads too low. Lower FMA_BENCH_FINE_TUNES."
        )


async def _fill_with_own_engines(server: _Server, models: Sequence[str]) -> list[_Usage]:
    """Start models until one is evicted, and then stop all. Return the usage after each."""
    usages: list[_Usage] = []
    for model in models:
        await server.first_token_s(model)
        if len(server.engines()) <= len(usages):
            break
        usages.append(server.usage())
    for model in models:
        server.admin.stop(model)
    return usages


async def _first_requests(
    server: _Server, models: Sequence[str], own: str
) -> tuple[list[_Usage], Figure]:
    """Ask each model once, and return the usage after each. Every second one is timed."""
    await server.first_token_s(models[0])
    usages, ours_s, theirs_s = [server.usage()], [], []
    for index, model in enumerate(models[1:]):
        took_s = await server.first_token_s(model)
        usages.append(server.usage())
        if index % 2:
            ours_s.append(took_s)
            theirs_s.append(await server.first_token_s(own, "warm"))
            server.admin.stop(own)
            await server.first_token_s(model, "hot")
    return usages, Figure(
        measure="A further fine-tune's first token, against a warm start",
        ours=f"{median(ours_s):.2f} s",
        baseline=f"{median(theirs_s):.1f} s",
        value=median_ratio(theirs_s, ours_s),
        target=Target.at_least(3, "x"),
    )


async def _against_the_disk(server: _Server, models: Sequence[str]) -> Figure:
    """Time later switches, each in turn with a wake from the disk."""
    await server.first_token_s(_ON_DISK, "warm")
    ours_s, theirs_s = [], []
    for previous, model in _switches(models):
        await server.first_token_s(previous)
        ours_s.append(await server.first_token_s(model, "hot"))
        memory.drop_from_page_cache(server.platform.tree())
        theirs_s.append(await server.first_token_s(_ON_DISK, "hot"))
    return Figure(
        measure="The first token after a later switch, against a wake from the disk",
        ours=f"{median(ours_s):.2f} s",
        baseline=f"{median(theirs_s):.2f} s",
        value=median_ratio(ours_s, theirs_s),
        target=Target.at_most(1, "x"),
    )


async def _against_a_copy(
    server: _Server, models: Sequence[str], bench: BenchSetup, weight_bytes: int
) -> Figure:
    """Time what later switches add to a request, and then a bare copy on the same GPU."""
    added_s = []
    for previous, model in _switches(models):
        await server.first_token_s(previous)
        switch_s = await server.first_token_s(model, "hot")
        added_s.append(switch_s - await server.first_token_s(model, "awake"))
    server.admin.sleep(model)
    command = [bench.python, "-m", "benchmarks.bare_copy", str(weight_bytes), "cuda"]
    copy_s = float(subprocess.check_output(command, env=bench.serve_env))
    return Figure(
        measure="Time that a later switch adds, against a bare pinned copy of the weights",
        ours=f"{median(added_s) * 1000:.0f} ms",
        baseline=f"{copy_s * 1000:.0f} ms",
        value=median(added_s) / copy_s,
        target=Target.at_most(1.2, "x"),
    )


def _switches(models: Sequence[str]) -> list[tuple[str, str]]:
    """Return a switch to each model from another, in a seeded random order."""
    order = random.Random(0).sample(models, len(models))
    return [(order[index - 1], model) for index, model in enumerate(order)]


def _mean_step(usages: Sequence[_Usage]) -> _Usage:
    """Return what each model adds after the second, which also pays for the first one's image."""
    steps = len(usages) - 2
    return _Usage(
        host_bytes=(usages[-1].host_bytes - usages[1].host_bytes) / steps,
        processes=(usages[-1].processes - usages[1].processes) / steps,
    )
