"""The threads in which the torch engine runs its model, so that the event loop never blocks."""

import asyncio
import logging
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

from fma_ray.errors import FmaError

logger = logging.getLogger(__name__)

# Each running request holds a KV cache, so their number is limited. Further requests wait.
_MAX_RUNNING_REQUESTS = 8

T = TypeVar("T")


class ModelThreads:
    """A thread pool with one thread for each running request, so that requests interleave."""

    def __init__(self) -> None:
        self._pool = futures.ThreadPoolExecutor(_MAX_RUNNING_REQUESTS)
        self._running: set[futures.Future[Any]] = set()

    async def run(self, function: Callable[[], T]) -> T:
        """Run a call to the model in a thread. If the call fails, log that and raise FmaError."""
        future = self._pool.submit(function)
        self._running.add(future)
        future.add_done_callback(self._running.discard)
        try:
            return await asyncio.wrap_future(future)
        except Exception as error:
            logger.exception("The model failed on a request.")
            message = f"The model failed on this request: {error}"
            raise FmaError("internal_error", message) from error

    async def run_when_idle(self, function: Callable[[], T]) -> T:
        """Wait until no thread is using the model, and then run `function` in a thread.

        A drained gate is not enough: the thread of a cancelled request may be in its last step.
        """
        if self._running:
            await asyncio.to_thread(futures.wait, list(self._running))
        return await asyncio.to_thread(function)
