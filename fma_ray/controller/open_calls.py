"""This module keeps each waiter's call open until the scheduler has answered it.

The scheduler has the queues, and knows a waiter only by its id. Here, each id has the future that
its caller awaits: a gateway for a request, or an administrator or an apply for a command.
"""

import asyncio
import secrets
import time
from collections.abc import Collection, Mapping
from copy import copy
from dataclasses import dataclass

from fma_ray.controller.context import Context
from fma_ray.controller.observability.status_builder import launcher_notes
from fma_ray.controller.workers import ExpectedWorkers
from fma_ray.errors import FmaError
from fma_ray.protocol.engine import EngineState
from fma_ray.protocol.profile import ModelKind
from fma_ray.protocol.routing import Admission, ModelTraits, WrongKindError
from fma_ray.scheduling import events


@dataclass(frozen=True, kw_only=True)
class _Client:
    """Where a request comes from, and what it needs."""

    gateway: str  # The gateway that holds the client's connection.
    kinds: Collection[ModelKind] | None  # The kinds of model that serve its route. None means any.

    def refusal(self, model: str, traits: ModelTraits) -> WrongKindError | None:
        if traits.kind and self.kinds is not None and not traits.is_one_of(self.kinds):
            return WrongKindError(model, traits.kind)
        return None


@dataclass(frozen=True, kw_only=True)
class _OpenCall:
    answer: asyncio.Future[Admission | None]
    model: str
    client: _Client | None  # None for a command.


class OpenCalls:
    """Turns a question to the scheduler, and the action that answers it, into one call."""

    def __init__(self, context: Context, workers: ExpectedWorkers) -> None:
        self._context = context
        self._workers = workers
        self._by_waiter: dict[str, _OpenCall] = {}

    async def acquire(
        self, gateway: str, waiter: str, model: str, kinds: Collection[ModelKind] | None
    ) -> Admission:
        """Wait until `model` is awake for a request. Its gate then expects one more ticket."""
        client = _Client(gateway=gateway, kinds=kinds)
        return await self._wait_for_device_and_engine(waiter, model, client)

    async def wake(self, model: str, *, wait_for_device: bool = True) -> Admission:
        """Wait until `model` is awake, with no request to follow.

        Without `wait_for_device`, this raises `no_device` at once if no present device has room.
        """
        waiter = secrets.token_hex(8)
        if wait_for_device:
            return await self._wait_for_device_and_engine(waiter, model, client=None)
        return await self._request(waiter, model, client=None, device_wait_s=0.0)

    async def command(self, model: str, goal: EngineState) -> None:
        """Wait until all of the model's engines are ASLEEP, or have stopped for STOPPING."""
        await self._ask(events.AdminCommand(secrets.token_hex(8), model, goal), client=None)

    def answer(self, waiter: str, outcome: Admission | FmaError | None) -> None:
        """End the waiter's call with `outcome`, if that call is still open."""
        call = self._by_waiter.pop(waiter, None)
        if call is None or call.answer.done():
            return
        if isinstance(outcome, FmaError):
            # Each gets a copy, or one traceback would grow with every call that raises it.
            call.answer.set_exception(copy(outcome))
        else:
            call.answer.set_result(outcome)

    def cancel(self, waiter: str, why: str) -> None:
        """Fail the waiter's call with the message `why`, and take it out of its queue."""
        self.withdraw(waiter, FmaError("unavailable", why))

    def cancel_all_from(self, gateway: str, why: str) -> None:
        for waiter in self.queued_by(gateway):
            self.cancel(waiter, why)

    def queued_by(self, gateway: str) -> dict[str, str]:
        """Return the model that each of the gateway's requests waits for, by waiter."""
        return {
            waiter: call.model
            for waiter, call in self._by_waiter.items()
            if call.client and call.client.gateway == gateway
        }

    def refuse_wrong_kinds(self, traits: Mapping[str, ModelTraits]) -> None:
        """Fail the requests for these models that their kinds cannot serve."""
        for waiter, call in list(self._by_waiter.items()):
            found = traits.get(call.model)
            if found and call.client and (error := call.client.refusal(call.model, found)):
                self.withdraw(waiter, error)

    def withdraw(self, waiter: str, error: FmaError) -> None:
        """Fail the waiter's call with `error`, and take it out of its queue."""
        if waiter in self._by_waiter:
            self.answer(waiter, error)
            self._context.handle(events.RequestCancelled(waiter))

    async def _wait_for_device_and_engine(
        self, waiter: str, model: str, client: _Client | None
    ) -> Admission:
        """Ask for `model`, and wait for a device to come if there is none for it.

        A device may come from the autoscaler or with a missing worker, for which the scheduler
        holds the waiter up to the model's `start_timeout`. For a worker, that counts from when one
        last came or went, so that requests are refused at once when it is overdue. Or a device may
        come with a launcher that is joining.
        """
        context = self._context
        models = context.registry.current
        autoscaling = models.config.autoscaling.enabled
        timeout_s = models.config_of(model).start_timeout
        deadline_s = time.monotonic() + timeout_s
        while True:
            changed_s = self._workers.changed_s
            until_s = deadline_s if autoscaling else min(deadline_s, self._workers.due_s(timeout_s))
            device_wait_s = max(0.0, until_s - time.monotonic())
            try:
                return await self._request(waiter, model, client, device_wait_s)
            except FmaError as error:
                if error.code != "no_device":
                    raise
                missing = self._workers.missing()
                if self._workers.changed_s != changed_s:
                    continue  # A worker has come or gone since the request was queued.
                if not await context.launchers.wait_for_another():
                    raise self._explained(error, timeout_s if missing else None) from None

    def _explained(self, no_device: FmaError, worker_timeout_s: float | None) -> FmaError:
        message = no_device.message
        if worker_timeout_s is not None:
            message += (
                " A worker is missing from the cluster, and has not joined within the model's "
                f"start_timeout of {worker_timeout_s:g} s."
            )
        detail = " ".join([*self._workers.notes, *launcher_notes(self._context)])
        return FmaError(no_device.code, message, detail=detail)

    async def _request(
        self, waiter: str, model: str, client: _Client | None, device_wait_s: float
    ) -> Admission:
        traits = self._context.sizer.reporter.kind_traits(model)
        if client and (error := client.refusal(model, traits)):
            raise error
        event = events.ModelRequested(
            waiter, model, manual=client is None, device_wait_s=device_wait_s
        )
        admission = await self._ask(event, client)
        assert admission is not None  # Only a command is answered with None.
        return admission

    async def _ask(
        self, event: events.ModelRequested | events.AdminCommand, client: _Client | None
    ) -> Admission | None:
        # Ray repeats a call whose connection breaks. The first call then has no caller.
        self.cancel(event.waiter, "The request was sent again.")
        call = _OpenCall(answer=asyncio.Future(), model=event.model, client=client)
        self._by_waiter[event.waiter] = call
        self._context.handle(event)
        return await call.answer
