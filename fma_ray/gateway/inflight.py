"""This module tracks the gateway's in-flight requests by upstream: an engine, or the controller.

The counts drive load balancing. The heartbeat uses the tracker to abort the requests of an upstream
that has died.
"""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager

# This key stands for the controller. Every other upstream's key is an engine's id.
CONTROLLER = ""


class InFlightTracker:
    """The requests that are waiting for each upstream."""

    def __init__(self) -> None:
        # Each request runs under a timeout with no deadline. To abort it is to set the deadline.
        self._timeouts: dict[str, set[asyncio.Timeout]] = {}

    @property
    def engines(self) -> list[str]:
        """The engines that have a request from this gateway."""
        return [upstream for upstream in self._timeouts if upstream != CONTROLLER]

    def count(self, upstream: str) -> int:
        return len(self._timeouts.get(upstream, ()))

    @asynccontextmanager
    async def track(self, upstream: str) -> AsyncIterator[None]:
        """Count the block as one request to `upstream`. It raises TimeoutError if it is aborted."""
        async with asyncio.timeout(None) as timeout:
            timeouts = self._timeouts.setdefault(upstream, set())
            timeouts.add(timeout)
            try:
                yield
            finally:
                timeouts.remove(timeout)
                if not timeouts:
                    del self._timeouts[upstream]

    def abort(self, upstreams: Collection[str]) -> None:
        """Interrupt every request that is waiting for one of `upstreams`."""
        for upstream in upstreams:
            for timeout in self._timeouts.get(upstream, ()):
                if not timeout.expired():
                    timeout.reschedule(0)
