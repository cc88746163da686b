"""A request for a model that is not awake queues at the controller, by way of this module."""

import asyncio
from contextlib import suppress
from functools import partial
from itertools import count

from fma_ray.errors import FmaError, UnreachableError
from fma_ray.gateway import model_kinds
from fma_ray.gateway.inflight import CONTROLLER, InFlightTracker
from fma_ray.gateway.proxy.request_trace import RequestTrace
from fma_ray.protocol.engine import StartKind
from fma_ray.protocol.gateway import RoutingApi
from fma_ray.protocol.routing import Admission, Route
from fma_ray.protocol.waits import WaitCause, WaitFailedError, WaitProgress
from fma_ray.tasks import Tasks

# The record of a request whose client has left waits this long to learn where its time went.
_WITHDRAWAL_TIMEOUT_S = 2.0
_PROGRESS_TIMEOUT_S = 1.0
_PROGRESS_LIFETIME_S = 1.0  # All the streams that wait for a model share an answer for this long.

_Call = asyncio.Task[Admission | WaitFailedError]


class ControllerQueue:
    """One gateway's requests in the controller's queues."""

    def __init__(self, routing_api: RoutingApi, in_flight: InFlightTracker, gateway: str) -> None:
        self._routing_api = routing_api
        self._in_flight = in_flight
        self._gateway = gateway
        self._waiters = (f"{gateway}-w{number}" for number in count())
        self._progress: dict[str, asyncio.Task[WaitProgress | None]] = {}  # By model.
        self._tasks = Tasks()

    async def acquire(self, model: str, trace: RequestTrace) -> Route:
        """Wait until an engine of the model is awake, and return its route."""
        waiter = next(self._waiters)
        # The call outlives a client that leaves, because its answer says what the wait was for.
        call: _Call = self._tasks.spawn(self._call(waiter, model, trace.path))
        try:
            with trace.waits.timing(WaitCause.CONTROLLER):
                async with self._in_flight.track(CONTROLLER):
                    answer = await asyncio.shield(call)
        except asyncio.CancelledError:
            self._tasks.spawn(self._routing_api.cancel(waiter))
            trace.follow_up = partial(_explain_withdrawn, call, trace)
            raise
        except TimeoutError:
            self._tasks.spawn(self._routing_api.cancel(waiter))
            call.cancel()
            message = f"{model} is not awake, and the controller does not answer."
            raise UnreachableError(message) from None
        trace.waits.explain(answer.waited)
        if isinstance(answer, WaitFailedError):
            raise answer.error
        if answer.start != StartKind.AWAKE:
            trace.waits.start = answer.start
        return answer.route

    async def progress(self, model: str) -> WaitProgress | None:
        """Return what is being done for the model's requests, or None if that is not known."""
        if model not in self._progress:
            self._progress[model] = self._tasks.spawn(self._ask_for_progress(model))
        return await asyncio.shield(self._progress[model])

    async def close(self) -> None:
        await self._tasks.cancel()

    async def _call(self, waiter: str, model: str, path: str) -> Admission | WaitFailedError:
        kinds = model_kinds.serving(path)
        try:
            return await self._routing_api.acquire(self._gateway, waiter, model, kinds)
        except WaitFailedError as failure:
            return failure
        except FmaError as error:
            return WaitFailedError(error, {})

    async def _ask_for_progress(self, model: str) -> WaitProgress | None:
        try:
            return await asyncio.wait_for(self._routing_api.progress(model), _PROGRESS_TIMEOUT_S)
        except (FmaError, TimeoutError):
            return None
        finally:
            asyncio.get_running_loop().call_later(_PROGRESS_LIFETIME_S, self._progress.pop, model)


async def _explain_withdrawn(call: _Call, trace: RequestTrace) -> None:
    with suppress(TimeoutError):
        answer = await asyncio.wait_for(call, _WITHDRAWAL_TIMEOUT_S)
        trace.waits.explain(answer.waited)
