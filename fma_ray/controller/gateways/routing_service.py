"""This module serves the calls that gateways make for inference.

A request for an awake model costs none of them, because each gateway follows the route table.
"""

import asyncio
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

from fma_ray.controller.context import Context
from fma_ray.controller.gateways.heartbeats import HeartbeatMonitor
from fma_ray.controller.gateways.load_table import LoadTable
from fma_ray.controller.gateways.route_table import RouteTable
from fma_ray.controller.gateways.wait_clocks import WaitClocks
from fma_ray.controller.model_set import model_name
from fma_ray.controller.observability.counters import Counters
from fma_ray.controller.observability.status_builder import ShownState, model_state
from fma_ray.controller.open_calls import OpenCalls
from fma_ray.engines.driver_registry import driver_of
from fma_ray.errors import FmaError
from fma_ray.keys import KeyUpdate, KeyUsage
from fma_ray.protocol.engine import StartKind
from fma_ray.protocol.gateway import RoutingApi
from fma_ray.protocol.profile import ModelKind
from fma_ray.protocol.request_metrics import RequestMetrics
from fma_ray.protocol.routing import (
    Admission,
    ModelLoad,
    ModelTraits,
    Route,
    RouteUpdate,
    SharedLoad,
    Target,
)
from fma_ray.protocol.waits import Wait, WaitCause, WaitFailedError, WaitProgress

# A launcher can name the request only once the crashed engine's processes are gone.
_CRASH_REPORT_TIMEOUT_S = 10.0
_DOWNLOAD_REPORT_TIMEOUT_S = 0.5  # Shorter than a gateway waits for a model's progress.


class RoutingService(RoutingApi):
    """The controller's RoutingApi. `model` is always a model's name, and never an alias."""

    def __init__(
        self,
        context: Context,
        open_calls: OpenCalls,
        route_table: RouteTable,
        engine_routes: Mapping[str, Route],
        counters: Counters,
    ) -> None:
        self.wait_clocks = WaitClocks(self._find_wait)
        self._context = context
        self._open_calls = open_calls
        self._route_table = route_table
        self._engine_routes = engine_routes
        self._counters = counters
        self._loads = LoadTable()
        self._heartbeats = HeartbeatMonitor(self._on_dead_gateway, context.tasks)

    async def acquire(
        self, gateway: str, waiter: str, model: str, kinds: Collection[ModelKind] | None = None
    ) -> Admission:
        """Wait until `model` is awake. The request is then expected at its gate, with a ticket.

        `waiter` is an id that no other request has, from this gateway or from another. Any
        error is raised inside a WaitFailedError. If the model is none of `kinds`, that error is a
        WrongKindError, which comes before any engine is touched for the request.
        """
        began_s = time.monotonic()
        with self.wait_clocks.measure(model) as waited:
            try:
                admission = await self._open_calls.acquire(gateway, waiter, model, kinds)
            except FmaError as error:
                raise WaitFailedError(error, waited) from None
        if admission.start != StartKind.AWAKE:
            self._counters.queue_wait[model, admission.node].observe(time.monotonic() - began_s)
        return replace(admission, waited=waited)

    async def progress(self, model: str) -> WaitProgress | None:
        """Return what is being done for the requests that wait for `model`, if any do."""
        wait = self.wait_clocks.current(model)
        if wait is None:
            return None
        start = self._expected_start(model)
        download = await self._download_of(model) if wait.cause is WaitCause.DOWNLOAD else None
        return WaitProgress(wait=wait, start=start, download=download)

    async def cancel(self, waiter: str) -> None:
        """Take a request whose client has left out of its queue."""
        self._open_calls.cancel(waiter, "The client left.")

    async def routes(self, after: int | None) -> RouteUpdate:
        """Wait until the route table's version differs from `after`, and return the table."""
        # After a restart, half a table would wipe out routes that gateways can still use.
        await self._context.synced.wait()
        return await self._route_table.wait_for_update(after)

    async def heartbeat(
        self, gateway: str, metrics: RequestMetrics, engines: list[str]
    ) -> list[str]:
        """Record that `gateway` is alive, and return those of `engines` that are dead.

        `engines` are those that it has requests in flight to, so that it can abort them.
        """
        self._heartbeats.record_heartbeat(gateway)
        self._counters.add(metrics)
        queries = self._context.queries
        if not queries.initial_sync_done:  # An engine that is not known yet may well be alive.
            return []
        return [engine for engine in engines if not queries.has_engine(engine)]

    async def share_load(self, gateway: str, report: Mapping[str, ModelLoad]) -> SharedLoad:
        """Take a gateway's requests in flight, by model, and return those of the others."""
        return self._loads.exchange(gateway, report, time.monotonic())

    async def route_to(self, engine: str) -> Route | None:
        """Return the route to an engine, awake or not, or None if it is gone. Nothing is woken."""
        await self._context.synced.wait()
        return self._engine_routes.get(engine)

    async def crashing_request(self, engine: str) -> str | None:
        """Return the id of the request that crashed `engine`, or None if none did."""
        answers = await self._context.launchers.ask_all(
            lambda launcher: launcher.crashing_request(engine), _CRASH_REPORT_TIMEOUT_S
        )
        return next(filter(None, answers.values()), None)

    async def names(self) -> dict[str, Target]:
        """Return every name that a client may use, each with what it stands for."""
        return self._context.registry.current.names

    async def describe(self) -> dict[str, tuple[ModelTraits, str]]:
        """Return each model's traits, and its state as the status shows it.

        Clients may ask often, so the many models that are merely stopped come from the route table.
        """
        published, stopped = self._route_table.traits, ShownState.STOPPED.value
        served = self._context.registry.current.models
        described = {name: (published.get(name) or ModelTraits(), stopped) for name in served}
        report = self._context.sizer.reporter.report
        for model in self._context.queries.models_in_use():
            if model.name in described:
                described[model.name] = (report(model).traits, model_state(model).value)
        return described

    async def cors_origins(self) -> list[str]:
        return self._context.registry.current.config.cors_origins

    async def keys(self, after: int | None) -> KeyUpdate:
        """Wait until the version of the named keys differs from `after`, and return them."""
        return await self._context.keys.wait_for_update(after)

    async def share_key_usage(self, gateway: str, usage: KeyUsage) -> list[KeyUsage]:
        """Take a gateway's counts for the rate limits, and return those of the others."""
        return self._context.keys.usage.exchange(gateway, usage)

    def publish_traits(self, names: Iterable[str]) -> None:
        """Give gateways these models' traits, and refuse the waiters that they cannot serve."""
        report, served = self._context.sizer.reporter.report, self._context.registry.current.models
        models = (self._context.queries.model(name) for name in names if name in served)
        traits = {model.name: report(model).traits for model in models if model}
        for name, each in traits.items():
            self._route_table.set_traits(name, each)
        self._open_calls.refuse_wrong_kinds(traits)

    def _find_wait(self, model: str) -> Wait | None:
        wait = self._context.queries.wait_of(model)
        if wait and wait.blocker:  # A new revision's trial has a name that users do not know.
            return wait._replace(blocker=model_name(wait.blocker))
        return wait

    def _expected_start(self, name: str) -> StartKind:
        if not self._context.queries.needs_new_engine(name):
            return StartKind.HOT
        models = self._context.registry.current
        model = models.config_of(name)
        driver = driver_of(engine=model.engine, model=model.model, has_command=bool(model.command))
        settings = dict(models.config.engines).get(driver.name)
        return StartKind.COLD if settings and not settings.fork else StartKind.WARM

    async def _download_of(self, model: str) -> tuple[int, int] | None:
        view = self._context.queries.model(model)
        if view and (launcher := self._context.launchers.attached.get(view.launcher or "")):
            with suppress(FmaError, TimeoutError):
                async with asyncio.timeout(_DOWNLOAD_REPORT_TIMEOUT_S):
                    return (await launcher.api.details()).downloads.get(model)
        return None

    def _on_dead_gateway(self, gateway: str) -> None:
        """Cancel the gateway's queued requests. Clients see the message only if it was not dead."""
        why = "The gateway stalled, and the request lost its place in the queue. Send it again."
        self._open_calls.cancel_all_from(gateway, why)
