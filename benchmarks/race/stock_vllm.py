"""Stock vLLM as a contestant: a server for each model, which the client puts to sleep and wakes."""

import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from benchmarks.bench_setup import BenchSetup
from benchmarks.race import chat
from benchmarks.race.contestant import RunningContestant
from testkit.load import Connection, post

# The memory that is left over holds the sleepers' CUDA contexts.
_GPU_FLAGS = ("--enable-sleep-mode", "--gpu-memory-utilization", "0.8")
# Without it, each server compiles for minutes.
_CPU_FLAGS = ("--enforce-eager",)
# The first turns on /sleep and /wake_up. The second gives it every core, as the others have.
_ENV = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_CPU_NUM_OF_RESERVED_CPU": "0"}


class Switcher:
    """Puts the awake server to sleep and wakes another, as a user's own script would."""

    def __init__(self, urls: dict[str, str]) -> None:
        self._urls = urls
        self._awake: str | None = None

    async def switch_to(self, model: str) -> None:
        if model != self._awake:
            if self._awake is not None:
                await _call(self._urls[self._awake], "/sleep")
            await _call(self._urls[model], "/wake_up")
            self._awake = model


@asynccontextmanager
async def stock_vllm(bench: BenchSetup) -> AsyncIterator[RunningContestant]:
    flags = _GPU_FLAGS if bench.gpus else _CPU_FLAGS
    urls, first_answers_s = {}, []
    async with AsyncExitStack() as stack:
        for model in bench.weights:
            began_at = time.perf_counter()
            url = await stack.enter_async_context(bench.plain_vllm(model, 0, *flags, env=_ENV))
            first_answers_s.append(await chat.first_token_at(url, model) - began_at)
            await _call(url, "/sleep")
            urls[model] = url
        yield RunningContestant(
            urls=urls, first_answer_s=first_answers_s[0], switch_to=Switcher(urls).switch_to
        )


async def _call(url: str, path: str) -> None:
    connection = await Connection.open(url)
    try:
        await connection.send(post(path, {}))
    finally:
        connection.close()
