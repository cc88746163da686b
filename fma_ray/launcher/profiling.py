"""This module decides when a start may let other engines on its devices sleep, wake and stop.

An engine such as vLLM *profiles*: it works out what it has taken from the change in the whole GPU's
free memory, and gives the rest of its share to its KV cache. A neighbour that slept meanwhile would
make that cache too large, and one that woke would make it too small. After that, the start only
needs the rest of its share to stay free, which `sleeper_monitor` sees to before each wake.
"""

import asyncio
from collections.abc import Iterable

from fma_ray.launcher.engine import EngineHandle

_POLL_INTERVAL_S = 0.1


async def may_release_devices(
    engine: EngineHandle, log_offset: int, others: Iterable[EngineHandle]
) -> bool:
    """Return True as soon as the start may release its devices, or False if it has to keep them.

    This attempt's part of the engine's log begins at `log_offset`. `others` are the launcher's
    engines. Cancel this when the attempt ends, since its log may never show that it has profiled.
    """
    if all(device.kind == "cpu" for device in engine.devices):
        return True
    # Where NVML does not list processes, the launcher itself measures by the change in free memory.
    if any(other.memory.is_estimated_on(engine.devices) for other in others):
        return False
    has_profiled = engine.plan.driver.has_profiled
    while not (
        engine.process and engine.spec and has_profiled(engine.spec, engine.log.text(log_offset))
    ):
        await asyncio.sleep(_POLL_INTERVAL_S)
    await engine.memory.measure_after_profiling(engine.process)
    # A start that may have to be repeated keeps its devices, because it would profile again.
    return not (engine.memory.neighbours_freed_memory or engine.is_exit_expected)
