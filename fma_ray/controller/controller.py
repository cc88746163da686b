"""One event loop owns the scheduler. Slow operations run beside it, and report back as events."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from fma_ray.config import Config, ConfigError, ModelConfig, changes, fit, policies
from fma_ray.controller import view
from fma_ray.controller.hosts import Host, Hosts, Member
from fma_ray.controller.journal import Journal
from fma_ray.controller.operations import Operations
from fma_ray.controller.routes import RouteTable, Table
from fma_ray.errors import FmaError
from fma_ray.launcher.messages import LogChunk, Route
from fma_ray.scheduling import actions, events
from fma_ray.scheduling.lifecycle import Phase
from fma_ray.scheduling.scheduler import Scheduler
from fma_ray.status import Change, Event, Status
from fma_ray.tasks import Tasks

logger = logging.getLogger(__name__)

# Gives the deadlines for an engine whose model is no longer in the config.
_REMOVED = ModelConfig(model="removed")


@dataclass(frozen=True)
class Admission:
    route: Route
    start: str  # awake, hot, warm or cold


class Controller:
    """Create it inside a running event loop. `model` is a name from the config, not an alias."""

    def __init__(self, config: Config) -> None:
        self.hosts = Hosts()
        self._config = config
        # The prefix keeps new ids apart from those of adopted engines.
        self._core = Scheduler(policies.limits(config.budgets), f"{secrets.token_hex(2)}-")
        self._table = RouteTable(config.names())
        self._operations = Operations()
        self._journal = Journal()
        self._waiters: dict[str, asyncio.Future[Admission | None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at_s = math.inf
        self._applying = asyncio.Lock()
        self._ready = False
        self._closed = False
        self._tasks = Tasks()
        self._handle(events.Configured(policies.policies(config)))
        self._adopting = self._tasks.spawn(self._survey())

    async def attach(self, host_id: str, node: str, host: Host) -> None:
        """Use `host`, and the engines that it already has, until it is lost."""
        await host.configure(self._config.models)
        inventory = await host.inventory()
        member = Member(host_id, host, node, inventory.devices)
        self.hosts.add(member)
        routes = self._operations.routes
        routes |= {route.engine: route for route, _ in inventory.engines}
        found = tuple(engine for _, engine in inventory.engines)
        cards = member.cards(self._config.budgets)
        budget_bytes = self._config.budgets.host_bytes(inventory.host_memory_bytes)
        watching = asyncio.create_task(member.follow(inventory.exits_so_far, self._handle))
        try:
            self._handle(events.HostJoined(host_id, node, cards, found, budget_bytes))
            await member.lost.wait()
        finally:
            member.lost.set()
            watching.cancel()
            del self.hosts.members[host_id]
            self._handle(events.HostLost(host_id))
            for engine in routes.keys() - self._core.books.engines.keys():
                del routes[engine]

    async def acquire(self, waiter: str, model: str, by_hand: bool = False) -> Admission:
        """Wait until `model` is awake. The caller is then expected at its gate, with a ticket."""
        while True:
            try:
                admission = await self._ask(events.Requested(waiter, model, by_hand))
            except FmaError as error:
                if error.code != "no_device":
                    raise
                if not await self.hosts.await_another():
                    reasons = view.host_notes(self._core, self.hosts)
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

    async def apply(self, new: Config, dry_run: bool = False) -> list[Change]:
        """Make these the models. Nothing changes unless all of it can."""
        async with self._applying:
            found = changes.between(self._config, new)
            config = self._config.model_copy(update={"models": new.models})
            if found and (problems := await self._problems(config, found)):
                raise ConfigError("\n".join([*problems, "Nothing was changed."]))
            if found and not dry_run:
                await self._download_replacements(config)
                await self._remember(config)
                self._config = config
                self._table.rename(config.names())
                self._handle(events.Configured(policies.policies(config)))
                await self.hosts.ask_all(lambda host: host.configure(config.models))
            return found

    async def routes(self, after: int | None) -> Table:
        # After a restart, half a table would wipe out routes that gateways can still use.
        await asyncio.shield(self._adopting)
        return await self._table.after(after)

    async def names(self) -> dict[str, str]:
        return self._config.names()

    async def status(self) -> Status:
        details = await self.hosts.ask_all(lambda host: host.details())
        core, now_s = self._core, time.monotonic()
        self._ready = self._ready or (core.books.surveyed and not core.preloading(now_s))
        return view.status(self._config, core, self.hosts, details, now_s, ready=self._ready)

    async def history(self, after: int = 0, model: str | None = None) -> list[Event]:
        return self._journal.after(after, model)

    async def logs(self, model: str, offsets: Mapping[str, int]) -> list[LogChunk]:
        answers = await self.hosts.ask_all(lambda host: host.logs(model, offsets))
        return [chunk for _, chunks in sorted(answers.items()) for chunk in chunks]

    async def close(self) -> None:
        """End every engine now."""
        self._closed = True
        hosts = [member.host for member in self.hosts.members.values()]
        await self._tasks.cancel()
        await asyncio.gather(*(host.close() for host in hosts), return_exceptions=True)

    async def _remember(self, config: Config) -> None:
        """Keep an applied config for a successor. Without Ray there is none."""

    async def _survey(self) -> None:
        # A host reports once its operations have ended, and the longest of those is a start.
        await self.hosts.await_all(max(m.start_timeout for m in self._config.models.values()))
        self._handle(events.Surveyed())

    async def _problems(self, config: Config, found: list[Change]) -> list[str]:
        await self.hosts.await_all()
        new = {c.model: config.models[c.model] for c in found if c.kind in ("add", "replace")}
        answers = (await self.hosts.ask_all(lambda host: host.weights(new))).values()
        weights = {name: model.weight_bytes for name, model in self._core.books.models.items()}
        weights |= {name: max((a[name] or 0 for a in answers), default=0) for name in new}
        absent = [
            f"{name}: no launcher's node has the folder {model.model}."
            for name, model in new.items()
            if answers and all(answer[name] is None for answer in answers)
        ]
        hosts = [
            events.HostJoined(member.id, member.node, member.cards(config.budgets))
            for member in self.hosts.members.values()
        ]
        if not hosts:
            return fit.on_any_machine(config, weights)
        problems = await asyncio.to_thread(fit.on_hosts, config, weights, hosts)
        # A node that is down may leave an unchanged model without room. That is not this change's.
        before = problems and await asyncio.to_thread(fit.on_hosts, self._config, weights, hosts)
        return absent + [problem for problem in problems if problem not in before]

    async def _download_replacements(self, config: Config) -> None:
        """A model that serves is not given up for a mistyped name, and serves meanwhile."""
        for name, new in config.models.items():
            old, known = self._config.models.get(name), self._core.books.models.get(name)
            if (
                old
                and known
                and known.engines
                and (old.model, old.engine) != (new.model, new.engine)
            ):
                try:
                    await self.hosts.members[known.engines[0].host].host.fetch(name, new)
                except FmaError as error:
                    raise ConfigError(f"{error}\nNothing was changed.") from None

    async def _ask(self, event: events.Requested | events.Ordered) -> Admission | None:
        # A call is repeated when its line breaks. The first has then lost its caller.
        if isinstance(event, events.Requested):
            await self.cancel(event.waiter)
        future = self._waiters[event.waiter] = asyncio.Future[Admission | None]()
        self._handle(event)
        return await future

    def _handle(self, event: events.Event) -> None:
        if self._closed:
            return
        for action in self._core.handle(event, time.monotonic()):
            self._act(action)
        if isinstance(event, events.Ended):
            self._operations.routes.pop(event.engine, None)
        if (at_s := self._core.next_tick_s) < self._timer_at_s:
            if self._timer:
                self._timer.cancel()
            loop, self._timer_at_s = asyncio.get_running_loop(), at_s
            self._timer = loop.call_later(max(0.0, at_s - time.monotonic()), self._tick)

    def _tick(self) -> None:
        self._timer, self._timer_at_s = None, math.inf
        self._handle(events.Tick())

    def _act(self, action: actions.Action) -> None:
        routes = self._operations.routes
        match action:
            case actions.Publish(model, engines):
                self._table.set(model, [routes[engine] for engine in engines])
            case actions.Grant(waiter, engine, start):
                self._answer(waiter, Admission(routes[engine], start))
            case actions.Confirm(waiter):
                self._answer(waiter, None)
            case actions.Refuse(waiter, error):
                # A copy, or one traceback would grow with every waiter that it is raised in.
                self._answer(waiter, FmaError(error.code, error.message, error.retry_after_s))
            case actions.Note(model, engine, _, kind, reason):
                self._journal.add(action)
                logger.info("%s (%s): %s: %s.", model, engine, kind, reason)
            case actions.Abandon(host, model):
                self._tasks.spawn(self._abandon(self.hosts.members[host].host, model))
            case _:
                member = self.hosts.members[action.host]
                self._tasks.spawn(self._operate(member, action, self._model_of(action)))

    def _model_of(self, action: actions.Operation) -> ModelConfig:
        if isinstance(action, actions.Fetch | actions.Start):
            return self._config.models[action.model]
        engine = self._core.books.engines.get(action.engine)
        return self._config.models.get(engine.model.name, _REMOVED) if engine else _REMOVED

    def _answer(self, waiter: str, outcome: Admission | FmaError | None) -> None:
        future = self._waiters.pop(waiter, None)
        if future is None or future.done():
            return
        if isinstance(outcome, FmaError):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)

    async def _abandon(self, host: Host, model: str) -> None:
        with suppress(FmaError):
            await host.abandon_fetch(model)

    async def _operate(self, member: Member, action: actions.Operation, model: ModelConfig) -> None:
        event = await self._operations.run(member, action, model)
        if event and not member.lost.is_set():
            self._handle(event)
