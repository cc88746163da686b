"""Requests that have no device, while one may yet come."""

import asyncio
from collections import Counter

from fma_ray.errors import FmaError


class Parking:
    def __init__(self) -> None:
        self.counts = Counter[str]()  # By model.
        self._parked: dict[str, asyncio.Future[None]] = {}

    @property
    def waiters(self) -> list[str]:
        return list(self._parked)

    async def wait(self, waiter: str, model: str, timeout_s: float) -> None:
        """Until `release_all`, or the time is up."""
        future = self._parked[waiter] = asyncio.Future()
        self.counts[model] += 1
        try:
            await asyncio.wait([future], timeout=timeout_s)
            if future.done():
                future.result()
        finally:
            self.counts -= Counter([model])
            if self._parked.get(waiter) is future:
                del self._parked[waiter]

    def cancel(self, waiter: str) -> None:
        if future := self._parked.pop(waiter, None):
            future.set_exception(FmaError("unavailable", "The client left."))

    def release_all(self) -> None:
        parked, self._parked = self._parked, {}
        for future in parked.values():
            future.set_result(None)
