"""The calls that are open while they wait: for the scheduler's answer, or for a device to come."""

import asyncio
from collections import Counter
from collections.abc import Callable
from copy import copy

from fma_ray.errors import FmaError
from fma_ray.protocol.routing import Admission
from fma_ray.scheduling import events
from fma_ray.tasks import HeartbeatTimer, Tasks

GATEWAY_SILENCE_S = 10


class Waiters:
    """A waiter's id begins with that of its gateway, if it has one."""

    def __init__(self, handle: Callable[[events.Event], None], tasks: Tasks) -> None:
        self.parked = Counter[str]()  # By model.
        self._handle, self._tasks = handle, tasks
        self._asking: dict[str, asyncio.Future[Admission | None]] = {}
        self._parking: dict[str, asyncio.Future[None]] = {}
        self._gateways: dict[str, HeartbeatTimer] = {}

    async def ask(self, event: events.ModelRequested | events.AdminCommand) -> Admission | None:
        # Ray repeats a call whose connection breaks. The first has then lost its caller.
        self.cancel(event.waiter, "The request was sent again.")
        future = self._asking[event.waiter] = asyncio.Future()
        self._handle(event)
        return await future

    def answer(self, waiter: str, outcome: Admission | FmaError | None) -> None:
        future = self._asking.pop(waiter, None)
        if future is None or future.done():
            return
        if isinstance(outcome, FmaError):
            # A copy, or one traceback would grow with every waiter that it is raised in.
            future.set_exception(copy(outcome))
        else:
            future.set_result(outcome)

    async def park(self, waiter: str, model: str, timeout_s: float) -> None:
        """Until `release_parked`, or the time is up."""
        future = self._parking[waiter] = asyncio.Future()
        self.parked[model] += 1
        try:
            await asyncio.wait([future], timeout=timeout_s)
            if future.done():
                future.result()
        finally:
            self.parked -= Counter([model])
            if self._parking.get(waiter) is future:
                del self._parking[waiter]

    def release_parked(self) -> None:
        parking, self._parking = self._parking, {}
        for future in parking.values():
            future.set_result(None)

    def cancel(self, waiter: str, why: str) -> None:
        if parked := self._parking.pop(waiter, None):
            parked.set_exception(FmaError("unavailable", why))
        if waiter in self._asking:
            self.answer(waiter, FmaError("unavailable", why))
            self._handle(events.RequestCancelled(waiter))

    def hear_from(self, gateway: str) -> None:
        if gateway not in self._gateways:
            self._gateways[gateway] = HeartbeatTimer()
            self._tasks.spawn(self._watch(gateway))
        self._gateways[gateway].reset()

    async def _watch(self, gateway: str) -> None:
        """One that has fallen silent has taken its clients along."""
        await self._gateways[gateway].wait_expired(GATEWAY_SILENCE_S)
        del self._gateways[gateway]
        for waiter in [*self._asking, *self._parking]:
            if waiter.startswith(f"{gateway}-"):
                self.cancel(waiter, "The gateway stalled, and lost the request's place.")
