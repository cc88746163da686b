"""fma-ray as a contestant: `fma serve` at its defaults, with the models preloaded."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import yaml

from benchmarks.bench_setup import BenchSetup
from benchmarks.race import chat
from benchmarks.race.contestant import RunningContestant
from fma_ray import ports
from testkit.processes import FMA, running, unused_port


@asynccontextmanager
async def fma_ray(bench: BenchSetup, engine: str) -> AsyncIterator[RunningContestant]:
    first_answer_s = await _first_answer_s(bench, engine)
    with bench.platform(list(bench.weights), engine=engine) as platform:
        yield RunningContestant(
            urls=dict.fromkeys(bench.weights, platform.url),
            first_answer_s=first_answer_s,
            switch_headers={b"x-fma-start": b"hot"},
        )


async def _first_answer_s(bench: BenchSetup, engine: str) -> float:
    """Time a separate start, since `BenchSetup.platform` returns only when preloading has ended."""
    path, port = bench.directory / "first-answer.yaml", unused_port()
    path.write_text(yaml.safe_dump(bench.config(list(bench.weights), engine), sort_keys=False))
    command = [str(FMA), "serve", str(path), "--port", str(port), *bench.serve_options]
    url, began_at = ports.http_url("127.0.0.1", port), time.perf_counter()
    with running(
        command, bench.directory / "first-answer.log", bench.serve_env, bench.directory
    ) as server:
        return await chat.poll_first_token_at(url, next(iter(bench.weights)), server) - began_at
