"""The threads in which the torch engine runs its model, so that the event loop never blocks.

A pause interrupts each call to the model before its next layer. That unwinds the call's thread and
so frees its KV cache: all that a paused request keeps is its tokens. The resume makes the call
again, which prefills them. Keeping the caches in host memory would be faster, but it would take
gigabytes that the `host_memory` budget has not planned for, in a sleeper that cannot be evicted.
"""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from typing import Any, TypeVar

from fma_ray.engines.gate import LAUNCHER_CALL, RequestProgress, current_request
from fma_ray.errors import FmaError

logger = logging.getLogger(__name__)

# Each running request holds a KV cache, so their number is limited. Further requests wait.
MAX_RUNNING_REQUESTS = 8

T = TypeVar("T")


class _PausedError(Exception):
    """A call to the model was interrupted by a pause."""


class ModelThreads:
    """A thread pool with one thread for each running request, so that requests interleave.

    It is also the engine's `Pauser`.
    """

    def __init__(self) -> None:
        self._pool = futures.ThreadPoolExecutor(MAX_RUNNING_REQUESTS)
        self._calls: set[futures.Future[Any]] = set()
        # A paused request keeps its slot, so the same requests run after the resume as before.
        self._slots = asyncio.Semaphore(MAX_RUNNING_REQUESTS)
        self._queued: list[RequestProgress] = []
        self._is_pausing = threading.Event()
        self._may_run = asyncio.Event()
        self._may_run.set()

    async def run(self, function: Callable[[], T]) -> T:
        """Run a call to the model in a thread. If the call fails, log that and raise FmaError.

        After a pause, `function` is called again, and has to go on from where it was interrupted.
        """
        request = current_request()
        if request is LAUNCHER_CALL:  # It checks the output after a wake, before the resume.
            return await self._call(function)
        request.allow_pause()
        await self._take_slot(request)
        try:
            while True:
                while not self._may_run.is_set():
                    await self._may_run.wait()
                with suppress(_PausedError):
                    return await self._call(function)
        finally:
            self._slots.release()

    async def run_when_idle(self, function: Callable[[], T]) -> T:
        """Wait until no thread is using the model, and then run `function` in a thread.

        A drained gate is not enough: the thread of a cancelled request may be in its last step.
        """
        await self._wait_idle()
        return await asyncio.to_thread(function)

    async def pause(self) -> None:
        self._may_run.clear()
        self._is_pausing.set()
        await self._wait_idle()
        self._is_pausing.clear()

    async def resume(self) -> None:
        self._may_run.set()
        for request in self._queued:
            request.mark_queued()

    def interrupt_if_pausing(self) -> None:
        """Raise an error that `run` handles, if a pause has begun. Call this before each layer."""
        if self._is_pausing.is_set():
            raise _PausedError

    async def _take_slot(self, request: RequestProgress) -> None:
        if self._slots.locked():
            request.mark_queued()
        self._queued.append(request)
        try:
            await self._slots.acquire()
        finally:
            self._queued.remove(request)

    async def _call(self, function: Callable[[], T]) -> T:
        call = self._pool.submit(_unwind_on_pause, function)
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        try:
            return await asyncio.wrap_future(call)
        except _PausedError:
            raise
        except Exception as error:
            logger.exception("The model failed on a request.")
            message = f"The model failed on this request: {error}"
            raise FmaError("internal_error", message) from error

    async def _wait_idle(self) -> None:
        if self._calls:
            await asyncio.to_thread(futures.wait, list(self._calls))


def _unwind_on_pause(function: Callable[[], T]) -> T:
    """Call `function`. If a pause interrupts it, raise an error that refers to none of its frames.

    The first error's traceback holds the KV cache, which has to be free when the pause returns.
    """
    with suppress(_PausedError):
        return function()
    raise _PausedError
