"""Small helpers for asyncio."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

logger = logging.getLogger(__name__)


async def until(
    changed: asyncio.Event, condition: Callable[[], bool], timeout_s: float | None = None
) -> None:
    """Return once `condition` holds, or the time is up. It is tested whenever `changed` is set."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            while not condition():
                changed.clear()
                await changed.wait()


class Tasks:
    """Tasks that are kept alive. A failure is logged, and leaves the others running."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    async def cancel(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.error("A background task failed.", exc_info=error)


class Silence:
    """How long a peer has said nothing, less any time in which this process stood still."""

    def __init__(self) -> None:
        self._seconds = 0.0

    def end(self) -> None:
        self._seconds = 0.0

    async def lasts(self, seconds: float) -> None:
        """Return once it has."""
        step_s = min(1.0, seconds / 4)
        while True:
            await asyncio.sleep(step_s)
            self._seconds += step_s
            if self._seconds >= seconds:
                return
