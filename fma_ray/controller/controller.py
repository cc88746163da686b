"""One event loop owns the scheduler. Slow operations run beside it, and report back as events."""

import asyncio
import logging
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import assert_never

from fma_ray.config import Config
from fma_ray.controller import view
from fma_ray.controller.hosts import Host, Hosts, Member
from fma_ray.controller.routes import RouteTable
from fma_ray.errors import FmaError, UnreachableError
from fma_ray.launcher.memory import reserve_bytes
from fma_ray.launcher.messages import LogChunk, Route
from fma_ray.scheduling import actions, events
from fma_ray.scheduling.lifecycle import Phase
from fma_ray.scheduling.scheduler import Scheduler
from fma_ray.status import Status
from fma_ray.tasks import Tasks

logger = logging.getLogger(__name__)

# A host enforces each operation's deadline itself. This long after, the host is what has hung.
_HOST_SLACK_S = 60.0


@dataclass(frozen=True)
class Admission:
    route: Route
    start: str  # awake, hot, warm or cold


class Controller:
    """Create it inside a running event loop. `model` is always a name from the config."""

    def __init__(self, config: Config) -> None:
        self.hosts = Hosts()
        self._config = config
        # The prefix keeps new ids apart from those of adopted engines.
        self._core = Scheduler(config.budgets.sleepers_per_gpu, f"{secrets.token_hex(2)}-")
        self._table = RouteTable()
        self._routes: dict[str, Route] = {}
        self._waiters: dict[str, asyncio.Future[Admission | None]] = {}
        self._ready = False
        self._closed = False
        self._tasks = Tasks()
        self._tasks.spawn(self._preload())
        # A host reports once its operations have ended, and the longest of those is a start.
        longest_s = max(model.start_timeout for model in config.models.values())
        self._adopting = self._tasks.spawn(self.hosts.await_all(longest_s))

    async def attach(self, host_id: str, node: str, host: Host) -> None:
        """Use `host`, and the engines that it already has, until it is lost."""
        inventory = await host.inventory()
        member = Member(host, node, inventory.devices)
        self.hosts.add(host_id, member)
        self._routes |= {held.route.engine: held.route for held in inventory.engines}
        reserve = self._config.budgets.sleeper_gpu_memory
        holds = (events.Hold(d.id, d.portion, reserve_bytes(d, reserve)) for d in member.devices)
        found = (
            events.Found(held.route.engine, held.model, held.device, held.awake, held.residue_bytes)
            for held in inventory.engines
        )
        watching = asyncio.create_task(self._watch(member, inventory.exits_so_far))
        try:
            self._handle(events.HostJoined(host_id, node, tuple(holds), tuple(found)))
            await member.lost.wait()
        finally:
            member.lost.set()
            watching.cancel()
            del self.hosts.members[host_id]
            self._handle(events.HostLost(host_id))
            self._routes = {k: v for k, v in self._routes.items() if k in self._core.engines}

    async def acquire(self, waiter: str, model: str, by_hand: bool = False) -> Admission:
        """Wait until `model` is awake. The caller is then expected at its gate, with a ticket."""
        while True:
            try:
                admission = await self._ask(events.Requested(waiter, model, by_hand))
            except FmaError as error:
                if error.code != "no_device":
                    raise
                await self.hosts.await_any()
                if not any(self._core.slots()):
                    reasons = view.notes(self._core, self.hosts, {})
                    raise FmaError(error.code, " ".join([error.message, *reasons])) from None
            else:
                assert admission is not None
                return admission

    async def cancel(self, waiter: str) -> None:
        if (future := self._waiters.pop(waiter, None)) and not future.done():
            self._handle(events.Cancelled(waiter))
            future.set_exception(FmaError("unavailable", "The client left."))

    async def wake(self, model: str) -> str:
        """Return how it came to be awake."""
        return (await self.acquire(secrets.token_hex(8), model, by_hand=True)).start

    async def sleep(self, model: str) -> str:
        """Return the model's state afterwards."""
        await self._ask(events.Ordered(secrets.token_hex(8), model, Phase.ASLEEP))
        return view.model_state(self._core, model)

    async def stop(self, model: str) -> str:
        await self._ask(events.Ordered(secrets.token_hex(8), model, Phase.STOPPING))
        return view.model_state(self._core, model)

    async def routes(self, after: int | None) -> tuple[int, dict[str, Route]]:
        # After a restart, half a table would wipe out routes that gateways can still use.
        await asyncio.shield(self._adopting)
        return await self._table.after(after)

    async def status(self) -> Status:
        details = await self.hosts.ask_all(lambda host: host.details())
        return Status(
            ready=self._ready,
            models=view.models(self._config, self._core),
            launchers=view.launchers(self._core, self.hosts, details, time.monotonic()),
            notes=view.notes(self._core, self.hosts, details),
        )

    async def logs(self, model: str, offsets: Mapping[str, int]) -> list[LogChunk]:
        answers = await self.hosts.ask_all(lambda host: host.logs(model, offsets))
        return [chunk for _, chunks in sorted(answers.items()) for chunk in chunks]

    async def close(self) -> None:
        """End every engine now."""
        self._closed = True
        hosts = [member.host for member in self.hosts.members.values()]
        await self._tasks.cancel()
        await asyncio.gather(*(host.close() for host in hosts), return_exceptions=True)

    async def _ask(self, event: events.Requested | events.Ordered) -> Admission | None:
        future = self._waiters[event.waiter] = asyncio.Future[Admission | None]()
        self._handle(event)
        return await future

    def _handle(self, event: events.Event) -> None:
        if self._closed:
            return
        for action in self._core.handle(event, time.monotonic()):
            match action:
                case actions.Publish(model, engine):
                    self._table.set(model, self._routes[engine] if engine else None)
                case actions.Grant(waiter, engine, start):
                    self._answer(waiter, Admission(self._routes[engine], start))
                case actions.Confirm(waiter):
                    self._answer(waiter, None)
                case actions.Refuse(waiter, error):
                    # A copy, or one traceback would grow with every waiter that it is raised in.
                    self._answer(waiter, FmaError(error.code, error.message))
                case actions.Abandon(host, model):
                    self._tasks.spawn(self.hosts.members[host].host.abandon_fetch(model))
                case _:
                    self._tasks.spawn(self._operate(self.hosts.members[action.host], action))
        if isinstance(event, events.Ended):
            self._routes.pop(event.engine, None)

    def _answer(self, waiter: str, outcome: Admission | FmaError | None) -> None:
        future = self._waiters.pop(waiter, None)
        if future is None or future.done():
            return
        if isinstance(outcome, FmaError):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)

    async def _operate(self, member: Member, action: actions.Operation) -> None:
        began = time.monotonic()
        try:
            async with asyncio.timeout(self._patience_s(action)):
                event = await self._perform(member.host, action)
            logger.info("%s took %.3f s.", action, time.monotonic() - began)
        except (UnreachableError, TimeoutError):
            logger.error("%s got no answer, so its host is given up.", action)
            member.lost.set()
            return
        except Exception as cause:  # Whatever went wrong, the core must hear, or waiters hang.
            error = (
                cause if isinstance(cause, FmaError) else FmaError("internal_error", repr(cause))
            )
            logger.error("%s failed: %s", action, error, exc_info=error is not cause)
            if isinstance(action, actions.Fetch):
                event = events.Fetched(action.host, action.model, error)
            else:
                with suppress(FmaError):  # So that "ended" is true, however it failed.
                    await member.host.stop(action.engine, 0, 0)
                event = events.Ended(action.engine, error)
        if not member.lost.is_set():
            self._handle(event)

    async def _perform(self, host: Host, action: actions.Operation) -> events.Event:
        match action:
            case actions.Fetch(host_id, model):
                await host.fetch(model, self._config.models[model])
                return events.Fetched(host_id, model)
            case actions.Start(_, engine, model, device):
                config = self._config.models[model]
                self._routes[engine], start = await host.start(engine, model, config, device)
                return events.Awoke(engine, start)
            case actions.Wake(_, engine):
                await host.wake(engine)
                return events.Awoke(engine, "hot")
            case actions.Sleep(_, engine, tickets, grace_s):
                return events.Slept(engine, await host.sleep(engine, tickets, grace_s))
            case actions.Stop(_, engine, tickets, grace_s):
                await host.stop(engine, tickets, grace_s)
                return events.Ended(engine)
            case _:
                assert_never(action)

    def _patience_s(self, action: actions.Operation) -> float | None:
        # A download may take any time while it makes progress, and holds no device.
        if isinstance(action, actions.Fetch) or action.engine not in self._core.engines:
            return None
        model = self._config.models[self._core.engines[action.engine].model]
        return model.start_timeout + model.drain_timeout + _HOST_SLACK_S

    async def _watch(self, member: Member, seen: int) -> None:
        try:
            while True:
                for number, engine, why in await member.host.exits(seen):
                    seen = number
                    logger.error("%s", why)
                    self._handle(events.Ended(engine, FmaError("engine_failed", why)))
        except FmaError:
            member.lost.set()

    async def _preload(self) -> None:
        await self.hosts.await_all()
        self._ready = not self.hosts.members  # Nobody should wait for devices that may never come.
        await self.hosts.await_first()
        wanted = (name for name, model in self._config.models.items() if model.preload)

        async def one_after_another() -> None:
            for name in wanted:
                with suppress(FmaError):  # The status shows it.
                    if name not in self._core.by_model:
                        await self.wake(name)
                        # Unless a request has shared the start.
                        if (engine := self._core.by_model.get(name)) and not engine.tickets:
                            await self.sleep(name)

        # One at a time for each device, so that no request queues behind them all.
        await asyncio.gather(*(one_after_another() for _ in list(self._core.slots())))
        self._ready = True
