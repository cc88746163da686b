"""This module runs one transition of an engine under a deadline, and explains why it failed.

A transition that fails ends the engine, and raises FmaError only once the engine's processes are
gone, so its memory is free by the time that the scheduler hears of it.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from enum import StrEnum
from typing import TYPE_CHECKING

import aiohttp

from fma_ray.engines.entry_points import reported_error
from fma_ray.errors import FmaError
from fma_ray.processes.zygote import ZygoteError
from fma_ray.units import format_seconds

if TYPE_CHECKING:
    from fma_ray.launcher.engine import EngineHandle

_EXIT_WAIT_S = 5.0  # An engine that drops a connection gets this long to exit and so show why.


class Transition(StrEnum):
    """Each value completes "Model 'NAME' failed to ..."."""

    START = "start"
    OPEN_GATE = "open its gate"
    CLOSE_GATE = "close its gate"
    DRAIN = "drain"
    RESUME = "resume its requests"
    STORE = "store its weights"
    SLEEP = "sleep"
    WAKE = "wake"
    FIRST_LOAD = "load into a shared engine"
    SWAP = "swap in its weights"
    DROP_IMAGE = "free the weights of another model"


@asynccontextmanager
async def transition(
    engine: "EngineHandle", kind: Transition, timeout_s: float
) -> AsyncIterator[asyncio.Timeout]:
    """Run the block under a deadline. If it fails, end the engine and raise FmaError."""
    detail = ""
    try:
        async with asyncio.timeout(timeout_s) as deadline:
            yield deadline
        return
    except TimeoutError:
        cause = _why_timed_out(engine, kind, timeout_s)
    except aiohttp.ClientError as error:
        cause = await _why_connection_broke(engine, error)
        # Only a start's log may be quoted to clients, since it holds none of their requests.
        if kind is Transition.START:
            text = engine.log.text()
            cause = reported_error(text) or engine.plan.driver.explain_failure(text) or cause
    except FmaError as error:
        cause = error.message
        detail = error.detail
    except ZygoteError as error:
        cause = "its engine's Python does not run"
        detail = str(error)
    except (OSError, ValueError) as error:
        cause = f"its launcher ran into an error ({type(error).__name__})"
        detail = str(error)
    await engine.end()
    reads_checkpoint = kind in (Transition.START, Transition.FIRST_LOAD)
    code = "engine_start_failed" if reads_checkpoint else "engine_failed"
    sentence = f"Model '{engine.model}' failed to {kind}: {cause.rstrip('.')}."
    raise engine.record_failure(code, sentence, detail)


def _why_timed_out(engine: "EngineHandle", kind: Transition, timeout_s: float) -> str:
    if engine.is_exit_expected:
        return "it was told to stop"
    cause = f"it took over {format_seconds(timeout_s)}"
    if kind is Transition.START and (why := engine.plan.driver.explain_timeout(engine.log.text())):
        return f"{cause} (start_timeout), and {why}"
    return cause


async def _why_connection_broke(engine: "EngineHandle", error: aiohttp.ClientError) -> str:
    # The transition reports this failure, so the engine's exit must not be reported as well.
    engine.is_exit_expected = True
    if engine.process:
        await asyncio.wait([engine.process.ended], timeout=_EXIT_WAIT_S)
        if engine.process.ended.done():
            return f"its engine {engine.health.unhealthy_reason or engine.process.ended.result()}"
    return f"its engine dropped the connection ({error})"
