"""Measure what the platform itself costs, around an engine that answers at once.

The targets for a switch, a large body and streams guard against regression: each is about one and
a half times its figure in docs/benchmarks.md.
"""

import json
import secrets
import sys
from collections.abc import AsyncIterator
from itertools import repeat
from pathlib import Path
from statistics import median

from benchmarks.figure import Figure, Target, median_ratio
from fma_ray import ports
from fma_ray.protocol.engine_http import SECRET_HEADER
from testkit.load import Connection, post, requests_per_second, seconds_for_streams
from testkit.processes import (
    INSTANT,
    Program,
    alive,
    environment,
    running,
    serving,
    unused_port,
)

_SECRET = secrets.token_hex()
_DIRECT = {SECRET_HEADER: _SECRET}
_ROUTE = "/v1/completions"
_REQUEST = {"model": "a", "prompt": "Hello"}


async def measure(directory: Path) -> AsyncIterator[Figure]:
    port = unused_port()
    direct = ports.http_url("127.0.0.1", port)
    alone = [sys.executable, "-m", "testkit.doubles.instant", str(port), _SECRET]
    models = {name: {"model": name, "engine": INSTANT, "preload": True} for name in "ab"}
    with running(alone, directory / "direct.log", environment()) as engine:
        engine.expect("instant engine")
        with serving(directory, {"models": models}, "--cpu-devices", "1") as platform:
            yield _idle_memory(platform)
            yield await _hot_switch(platform.url, direct)
            yield await _added_latency(platform.url, direct)
            yield await _added_to_a_large_body(platform.url, direct)
            yield await _streams(platform.url, direct)
            port = unused_port()
            plain = [sys.executable, "-m", "benchmarks.plain_serve", str(port), direct, _SECRET]
            with running(plain, directory / "plain.log", environment()) as baseline:
                baseline.expect("ready")
                yield await _throughput(platform.url, ports.http_url("127.0.0.1", port))


def _idle_memory(platform: Program) -> Figure:
    """Measure the platform's proportional set size, which counts a shared page once."""
    tree = list(filter(alive, platform.tree()))
    zygotes = [p for p in tree if any(word.endswith("processes/boot.py") for word in p.cmdline())]
    gib = sum(p.memory_full_info().pss for p in tree if p not in zygotes) / 2**30
    measure = "Memory of the idle platform, without zygotes and engines"
    return Figure(
        measure=measure, ours=f"{gib:.2f} GiB", value=gib, target=Target.at_most(1.5, " GiB")
    )


async def _hot_switch(url: str, direct: str) -> Figure:
    """Time switches through the gateway, against a direct sleep, wake and request."""
    gateway, engine = await Connection.open(url), await Connection.open(direct)
    own_steps = [post(path, _REQUEST, _DIRECT) for path in ("/sleep", "/wake_up", _ROUTE)]
    ours, theirs = [], []
    for model in "ba" * 250:
        ours.append(await gateway.send(post(_ROUTE, _REQUEST | {"model": model})))
        if gateway.headers[b"x-fma-start"] != b"hot":
            raise RuntimeError("That was no hot switch.")
        theirs.append(sum([await engine.send(step) for step in own_steps]))
    return _added("Time added to a hot switch, p50", ours, theirs, 15)


async def _added_latency(url: str, direct: str) -> Figure:
    times_s = await _both_ways(url, direct, _REQUEST, 300)
    return _added("Latency added for an awake model, p50", *times_s, 1)


async def _added_to_a_large_body(url: str, direct: str) -> Figure:
    line = 'A line of text, with "quotes" in it.\n'
    prompt = line * (2**20 // len(json.dumps(line)[1:-1]))
    times_s = await _both_ways(url, direct, _REQUEST | {"prompt": prompt}, 30)
    return _added("The same, with a body of 1 MiB", *times_s, 4.5)


async def _both_ways(
    url: str, direct: str, fields: object, each_round: int
) -> tuple[list[float], list[float]]:
    """Return the times of one request through the gateway, and straight to an engine."""
    gateway, engine = await Connection.open(url), await Connection.open(direct)
    through, straight = post(_ROUTE, fields), post(_ROUTE, fields, _DIRECT)
    ours, theirs = [], []
    for _ in range(10):
        ours += [await gateway.send(through) for _ in range(each_round)]
        theirs += [await engine.send(straight) for _ in range(each_round)]
    return ours, theirs


def _added(measure: str, ours_s: list[float], theirs_s: list[float], target_ms: float) -> Figure:
    ours, theirs = median(ours_s) * 1000, median(theirs_s) * 1000
    return Figure(
        measure=measure,
        ours=f"{ours:.2f} ms",
        baseline=f"{theirs:.2f} ms",
        value=ours - theirs,
        target=Target.at_most(target_ms, " ms"),
    )


async def _streams(url: str, direct: str) -> Figure:
    fields = _REQUEST | {"stream": True, "chunks": 100, "interval_s": 0.01}
    ours_s, theirs_s = [], []
    for _ in range(15):
        ours_s.append(await seconds_for_streams(url, post(_ROUTE, fields), 200, 101))
        theirs_s.append(await seconds_for_streams(direct, post(_ROUTE, fields, _DIRECT), 200, 101))
    ours, theirs = median(ours_s), median(theirs_s)
    measure = "200 concurrent streams, slower than the engine alone by"
    slower = 100 * (median_ratio(ours_s, theirs_s) - 1)
    return Figure(
        measure=measure,
        ours=f"{ours:.2f} s",
        baseline=f"{theirs:.2f} s",
        value=slower,
        target=Target.at_most(25, "%"),
    )


async def _throughput(url: str, plain: str) -> Figure:
    requests = repeat(post(_ROUTE, _REQUEST))
    ours, theirs = [], []
    for _ in range(8):
        ours.append(await requests_per_second(url, requests, 64, 2))
        theirs.append(await requests_per_second(plain, requests, 64, 2))
    del ours[0], theirs[0]  # That round opened the connections to the engines.
    measure = "Requests per second, against Serve's default proxy"
    return Figure(
        measure=measure,
        ours=f"{median(ours):.0f}",
        baseline=f"{median(theirs):.0f}",
        value=median_ratio(ours, theirs),
        target=Target.at_least(8, "x"),
    )
