"""Real vLLM, from a request to its first token: a warm start against a fresh process."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator
from pathlib import Path
from statistics import median

from benchmarks.figure import Figure, median_ratio
from benchmarks.load import Connection, post
from fma_ray import Client, ports
from fma_ray.engines import hub, vllm
from tests.support.processes import SMOL, VLLM_PYTHON, environment, running, serving

_ARGS = ["--enforce-eager", "--max-model-len", "1024", "--dtype", "float32"]
_FIELDS = {"model": "smol", "prompt": "Hello", "max_tokens": 1, "stream": True}
_REQUEST = post("/v1/completions", _FIELDS)


async def measure(folder: Path) -> AsyncIterator[Figure]:
    weights = hub.fetch(SMOL, [], lambda *_: None)
    config = {
        "models": {"smol": {"model": weights, "args": _ARGS, "preload": True}},
        "engines": {"vllm": {"python": str(VLLM_PYTHON)}},
    }
    # The preload also fills the caches that the fresh processes then use.
    with serving(folder, config, "--cpu-devices", "1") as platform, Client(platform.url) as client:
        client.stop("smol")
        warm, fresh = [], []
        for _ in range(3):
            warm.append(await _warm(client))
            fresh.append(await _fresh(folder, weights))
    measure = "vLLM's first token, warm start against a fresh process"
    shown = (f"{median(warm):.1f} s", f"{median(fresh):.1f} s")
    yield Figure(measure, *shown, median_ratio(fresh, warm), "at least", 7, "x")


async def _warm(client: Client) -> float:
    connection = await Connection.open(client.url)
    seconds = await connection.send(_REQUEST)
    connection.close()
    client.stop("smol")
    if connection.headers[b"x-fma-start"] != b"warm":
        raise RuntimeError("That was no warm start.")
    return seconds


async def _fresh(folder: Path, weights: str) -> float:
    """vLLM as its users start it, with nothing of ours in it."""
    port = ports.free_port("127.0.0.1")
    command = [str(VLLM_PYTHON), "-m", vllm.ENTRY_MODULE, "--model", weights, *_ARGS]
    command += ["--served-model-name", "smol", "--host", "127.0.0.1", "--port", str(port)]
    began = time.perf_counter()
    with running(command, folder / "fresh.log", environment(**vllm.default_env("cpu"))) as server:
        while server.process.poll() is None and time.perf_counter() < began + 600:
            try:
                connection = await Connection.open(ports.http_url("127.0.0.1", port))
            except ConnectionRefusedError:
                await asyncio.sleep(0.05)
            else:
                seconds = time.perf_counter() - began + await connection.send(_REQUEST)
                connection.close()
                return seconds
        sys.exit(f"vLLM did not start:\n{server.output[-4000:]}")
