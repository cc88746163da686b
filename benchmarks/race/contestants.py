"""Each contestant starts up, and then yields a way to reach a model for one request."""

import os
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from functools import partial

from benchmarks.race.swapper import Swapper
from benchmarks.workbench import Workbench
from fma_ray import ports
from fma_ray.engines.vllm import MEMORY_FLAG
from tests.support.processes import environment, running, spare_port

Reach = Callable[[str], AbstractAsyncContextManager[str]]  # From a model to its base URL.


@asynccontextmanager
async def fma_ray(bench: Workbench) -> AsyncIterator[Reach]:
    with bench.platform(list(bench.weights)) as platform:
        url = platform.url
        yield lambda _: nullcontext(url)


@asynccontextmanager
async def stop_and_start(bench: Workbench) -> AsyncIterator[Reach]:
    """Models are dealt out to the devices. Each device begins with its most popular one."""
    swappers = [Swapper(partial(bench.plain_vllm, slot=slot)) for slot in range(bench.slots)]
    homes = {model: swappers[n % bench.slots] for n, model in enumerate(bench.weights)}
    try:
        for model in list(homes)[: bench.slots]:
            async with homes[model].reach(model):
                pass
        yield lambda model: homes[model].reach(model)
    finally:
        for swapper in swappers:
            await swapper.close()


@asynccontextmanager
async def scale_to_zero(bench: Workbench) -> AsyncIterator[Reach]:
    port = spare_port()
    command = [sys.executable, "-m", "benchmarks.race.scale_to_zero", str(port), str(bench.folder)]
    env = environment(**{k: v for k, v in os.environ.items() if k.startswith("FMA_BENCH_")})
    with running(command, bench.folder / "scale-to-zero.log", env) as program:
        program.expect("(?m)^ready")
        url, models = ports.http_url("127.0.0.1", port), list(bench.weights)
        yield lambda model: nullcontext(f"{url}/{models.index(model)}")


@asynccontextmanager
async def always_awake(bench: Workbench) -> AsyncIterator[Reach]:
    """On all of the machine's GPUs. Models that still have to share one divide its memory."""
    cards, urls = len(bench.gpus) or 1, {}
    async with AsyncExitStack() as stack:
        for number, model in enumerate(bench.weights):
            sharers = len(range(number % cards, len(bench.weights), cards))
            part = [MEMORY_FLAG, f"{0.85 / sharers:.3f}"] if bench.gpus else []
            server = bench.plain_vllm(model, number % cards, *part)
            urls[model] = await stack.enter_async_context(server)
        yield lambda model: nullcontext(urls[model])
