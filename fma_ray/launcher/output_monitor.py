"""This module checks an engine's output when its wake could not, because requests were paused.

vLLM resumes those requests as it wakes. A check would wait behind them, and could be batched with
them, which changes the rounding and so may change the output of a good engine. So the check is made
when the engine is next idle, unless a wake without paused requests comes first.
"""

import asyncio
from contextlib import suppress

import aiohttp

from fma_ray.errors import FmaError
from fma_ray.launcher.engine import EngineHandle
from fma_ray.launcher.engine_table import EngineTable
from fma_ray.launcher.locks import OperationLocks
from fma_ray.protocol.engine import EngineState

INTERVAL_S = 1.0
# A sleep has to wait for a check, and a check may end up behind requests that have just arrived.
_TIMEOUT_S = 5.0


async def check_outputs_periodically(engines: EngineTable, locks: OperationLocks) -> None:
    """Run for ever, and end any engine whose output turns out to have been changed by a sleep."""
    while True:
        await asyncio.sleep(INTERVAL_S)
        for engine in filter(_can_check, engines.all()):
            # A check that fails in these ways shows nothing, and is tried again in the next round.
            with suppress(TimeoutError, aiohttp.ClientError, FmaError):
                async with asyncio.timeout(_TIMEOUT_S), locks.hold_engine(engine.id):
                    await _check(engine)


def _can_check(engine: EngineHandle) -> bool:
    is_idle = engine.state is EngineState.AWAKE and not engine.client.counts.in_flight
    return is_idle and engine.output_check.is_due


async def _check(engine: EngineHandle) -> None:
    before = await engine.client.read_counts()
    if not (engine.process and _can_check(engine)):
        return
    try:
        await engine.output_check.run()
    except FmaError as error:
        was_alone = await engine.client.read_counts() == before
        if was_alone:
            engine.health.end_unhealthy(engine.process, f"failed a check: {error.message}")
