"""This module reads an engine's own figures from its /metrics, for a scrape of the cluster.

The call has the control secret, so the gate does not count it as a request. It therefore neither
holds up a sleep nor counts as use of the model. An engine that is not awake is not called at all.
"""

import asyncio
import math
import re
from contextlib import suppress

import aiohttp

from fma_ray.launcher.engine import EngineHandle
from fma_ray.protocol.engine import EngineState
from fma_ray.protocol.engine_load import (
    CACHE_USAGE_METRIC,
    LOAD_TIMEOUT_S,
    METRICS_PATH,
    RUNNING_METRIC,
    WAITING_METRIC,
    EngineLoad,
)

# The names of vLLM and the torch engine, of llama-server, and of SGLang.
_RUNNING = (RUNNING_METRIC, "llamacpp:requests_processing", "sglang:num_running_reqs")
_WAITING = (WAITING_METRIC, "llamacpp:requests_deferred", "sglang:num_queue_reqs")
_CACHE_USAGE = (CACHE_USAGE_METRIC, "sglang:token_usage")
# A command may answer with anything, so this skips all other lines rather than parse them.
_SAMPLE = re.compile(
    rf"^({'|'.join((*_RUNNING, *_WAITING, *_CACHE_USAGE))})(?:\{{.*\}})? +(\S+)", re.MULTILINE
)


async def load_of(engine: EngineHandle) -> EngineLoad | None:
    """Return the engine's figures, or None if it has none, is not awake, or does not answer."""
    is_awake = engine.state in (EngineState.AWAKE, EngineState.DRAINING)
    if not (is_awake and engine.spec and engine.plan.driver.has_metrics(engine.spec.args)):
        return None
    with suppress(aiohttp.ClientError, TimeoutError):
        return parse(await asyncio.wait_for(engine.client.read(METRICS_PATH), LOAD_TIMEOUT_S))
    return None


def parse(text: str) -> EngineLoad:
    """Find the figures in Prometheus' text format. Each data-parallel rank has its own samples."""
    samples = []
    for name, value in _SAMPLE.findall(text):
        with suppress(ValueError):
            samples.append((name, float(value)))

    def values(names: tuple[str, ...]) -> list[float]:
        return [value for name, value in samples if name in names and 0 <= value < math.inf]

    running, waiting = values(_RUNNING), values(_WAITING)
    return EngineLoad(
        running=sum(running) if running else None,
        waiting=sum(waiting) if waiting else None,
        cache_usage=max(values(_CACHE_USAGE), default=None),
    )
