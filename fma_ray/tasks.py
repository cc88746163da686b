"""Helpers for asyncio: waiting for a condition, background tasks, long polls and heartbeats."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Self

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
    """A set of background tasks. When one fails, the error is logged and the others go on."""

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


class Version:
    """A number that rises with each change to some state, so that a peer can long-poll for it."""

    def __init__(self, first: int = 0) -> None:
        self.current = first
        self._changed = asyncio.Event()

    @classmethod
    def random(cls) -> Self:
        """Start at a random number, so that no version from before a restart seems current."""
        return cls(secrets.randbits(62))

    def increment(self) -> int:
        """Record a change, wake those who wait for one, and return the new version."""
        self.current += 1
        self._changed.set()
        return self.current

    async def wait_changed(self, seen: int | None, timeout_s: float | None = None) -> None:
        """Return once the version differs from `seen`, or the time is up."""
        await until(self._changed, lambda: self.current != seen, timeout_s)


class HeartbeatTimer:
    """A timer that expires when a peer stops sending heartbeats.

    It counts the event loop's ticks rather than wall time, so a pause in this process does not
    make a healthy peer look dead.
    """

    def __init__(self) -> None:
        self._silent_s = 0.0

    def reset(self) -> None:
        """Record a heartbeat."""
        self._silent_s = 0.0

    async def wait_expired(self, timeout_s: float) -> None:
        """Return once `timeout_s` has passed without a call to `reset`."""
        step_s = min(1.0, timeout_s / 4)
        while True:
            await asyncio.sleep(step_s)
            self._silent_s += step_s
            if self._silent_s >= timeout_s:
                return
