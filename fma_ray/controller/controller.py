"""One event loop owns the scheduler. Slow operations run beside it, and report back as events."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Collection, Mapping
from dataclasses import replace

from fma_ray.capacity import policies
from fma_ray.config import Config
from fma_ray.controller import view
from fma_ray.controller.desk import Desk
from fma_ray.controller.exposition import Scrape
from fma_ray.controller.hosts import LauncherHandle, LauncherPool
from fma_ray.controller.journal import Journal
from fma_ray.controller.meters import Meters
from fma_ray.controller.operations import Operations
from fma_ray.controller.record import Saved, StoredReservation
from fma_ray.controller.rollout import Rollouts
from fma_ray.controller.roster import REMOVED, Roster, model_name
from fma_ray.controller.routes import RouteTable
from fma_ray.controller.scaling import GpuNode, Scaling
from fma_ray.controller.waiters import Waiters
from fma_ray.controller.weights import RevisionWeights
from fma_ray.errors import FmaError
from fma_ray.protocol.bridge import DesiredState, ObservedState
from fma_ray.protocol.engine import EngineState, EngineStats, StartKind
from fma_ray.protocol.launcher import LauncherApi, LogChunk
from fma_ray.protocol.request_metrics import RequestMetrics
from fma_ray.protocol.revision import Revision
from fma_ray.protocol.routing import Admission, RouteUpdate
from fma_ray.scheduling import Scheduler, actions, events, shortage
from fma_ray.scheduling.events import Event as SchedulerEvent
from fma_ray.status import Change, EventRecord, Status
from fma_ray.tasks import Tasks

logger = logging.getLogger(__name__)

_SAVE_DELAY_S = 0.2
_ASK_AGAIN_S = 5.0
_CULPRIT_S = 10.0  # For the processes of an engine that has crashed to be gone.


class Controller:
    """Create it inside a running event loop. `model` is a name from the config, not an alias."""

    def __init__(self, config: Config, saved: Saved | None = None) -> None:
        self.routing = self.admin = self.bridge = self
        self.launchers = LauncherPool()
        # The prefix keeps new ids apart from those of adopted engines.
        self._core = Scheduler(policies.limits(config.budgets), f"{secrets.token_hex(2)}-")
        self._table = RouteTable()
        self._journal = Journal()
        self._meters = Meters()
        self.scaling = Scaling(config.autoscaling)
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at_s = math.inf
        self._saving = asyncio.Lock()
        self._save_due = False
        self._ready = False
        self._closed = False
        self._tasks = Tasks()
        self._weights = RevisionWeights(self._save_later)
        self._operations = Operations(self._handle, self._weights, self._tasks)
        self._rollouts = Rollouts(
            self, self._core.books, self.launchers, self._weights, self._tasks
        )
        self._waiters = Waiters(self._handle, self._tasks)
        self._desk = Desk(self._core.books, self.launchers, self._handle)
        saved = saved or Saved(config=config, declared={}, claims=[])
        self._reconfigure(Roster(saved.config, saved.declared, generations=saved.generations))
        for name, weights in saved.weights.items():
            self._weights.settle(self.roster.revisions[name], weights)
        self._desk.restore([stored.to_request() for stored in saved.claims])
        self._adopting = self._tasks.spawn(self._survey())

    async def attach(self, launcher_id: str, node: str, launcher: LauncherApi) -> None:
        """Use `host`, and the engines that it already has, until it is lost."""
        await launcher.configure(list(self.roster.revisions.values()))
        inventory = await launcher.inventory()
        for revision in self.roster.revisions.values():
            if weights := inventory.weights.get(revision.key):
                self._weights.started(revision, weights)
        member = LauncherHandle(launcher_id, launcher, node, inventory.devices, inventory.node_info)
        self.launchers.add(member)
        routes = self._operations.routes
        routes |= {route.engine: route for route, _ in inventory.engines}
        found = tuple(engine for _, engine in inventory.engines)
        budgets = self.roster.config.budgets
        joined = events.LauncherJoined(
            launcher=launcher_id,
            node=node,
            capacities=member.capacities(budgets),
            engines=found,
            host_budget_bytes=budgets.host_bytes(inventory.host_memory_bytes),
            borrowed=member.node_info.borrowed,
            group=member.node_info.group,
            disk_budget_bytes=budgets.disk_bytes(inventory.free_disk_bytes),
        )
        watching = asyncio.create_task(member.follow(inventory.exits_so_far, self._handle))
        try:
            self._handle(joined)
            self._waiters.release_parked()
            await member.lost.wait()
        finally:
            member.lost.set()
            watching.cancel()
            del self.launchers.members[launcher_id]
            self._handle(events.LauncherLost(launcher_id))
            for engine in routes.keys() - self._core.books.engines.keys():
                del routes[engine]

    async def acquire(self, gateway: str, waiter: str, model: str) -> Admission:
        return await self._acquire(waiter, model)

    async def _acquire(self, waiter: str, model: str, manual: bool = False) -> Admission:
        """Wait until `model` is awake. The caller is then expected at its gate, with a ticket."""
        began_s = time.monotonic()
        deadline_s = began_s + self.roster.model(model).start_timeout
        while True:
            try:
                admission = await self._waiters.ask(events.ModelRequested(waiter, model, manual))
            except FmaError as error:
                if error.code != "no_device":
                    raise
                if self._autoscaler_may_help(model) and time.monotonic() < deadline_s:
                    # Asking again now and then keeps the refusal fresh, and finds freed room.
                    pause_s = min(deadline_s - time.monotonic(), _ASK_AGAIN_S)
                    await self._waiters.park(waiter, model, pause_s)
                elif not await self.launchers.await_another():
                    reasons = view.launcher_notes(self._core, self.launchers)
                    raise FmaError(error.code, error.message, detail=" ".join(reasons)) from None
            else:
                assert admission is not None
                if not manual and admission.start != StartKind.AWAKE:
                    self._meters.queue_wait[model, admission.node].observe(
                        time.monotonic() - began_s
                    )
                return admission

    async def cancel(self, waiter: str) -> None:
        self._waiters.cancel(waiter, "The client left.")

    async def heartbeat(self, gateway: str, usage: RequestMetrics, engines: list[str]) -> list[str]:
        """Its waiters' ids begin with `gateway`. Return those of `engines` that are no more."""
        self._waiters.hear_from(gateway)
        self._meters.add(usage)
        books = self._core.books
        return [engine for engine in engines if books.surveyed and engine not in books.engines]

    async def crashing_request(self, engine: str) -> str | None:
        """Return the id of the request that `engine` crashed on, if it has done so."""
        answers = await self.launchers.ask_all(
            lambda launcher: launcher.crashing_request(engine), _CULPRIT_S
        )
        return next(filter(None, answers.values()), None)

    async def metrics(self) -> bytes:
        self._prune_meters()
        shown = (self._meters, self._desk.dualities, self._waiters.parked)
        return Scrape(self._core, self.launchers, *shown, time.monotonic()).text()

    async def wind_down(self) -> float:
        """Have the gateways refuse new requests. Return how long those that they have may take."""
        self._table.close()
        return max(model.drain_timeout for model in self.roster.models.values() or [REMOVED])

    async def wake(self, model: str) -> StartKind:
        """Return how it came to be awake."""
        return (await self._acquire(secrets.token_hex(8), model, manual=True)).start

    async def sleep(self, model: str) -> str:
        """Return the model's state afterwards."""
        await self._waiters.ask(
            events.AdminCommand(secrets.token_hex(8), model, EngineState.ASLEEP)
        )
        return view.model_state(self._core, model)

    async def stop(self, model: str) -> str:
        await self._rollouts.stop(model)
        await self._waiters.ask(
            events.AdminCommand(secrets.token_hex(8), model, EngineState.STOPPING)
        )
        return view.model_state(self._core, model)

    async def apply(self, new: Config, dry_run: bool = False) -> list[Change]:
        """Make these the models. Nothing changes unless all of it can."""
        return await (self._rollouts.preview(new) if dry_run else self._rollouts.apply(new))

    def set_trials(self, trials: Mapping[str, Revision], lowered: Mapping[str, int]) -> None:
        self._reconfigure(replace(self.roster, trials=trials, lowered_min=lowered))
        self._tasks.spawn(self._configure_launchers())

    async def await_engine(self, name: str, *, patient: bool) -> None:
        waiter = secrets.token_hex(8)
        if patient:
            await self._acquire(waiter, name, manual=True)
        else:
            await self._waiters.ask(events.ModelRequested(waiter, name, manual=True))

    async def commit(self, config: Config, generations: Mapping[str, str]) -> None:
        def applied() -> Roster:
            ended = replace(self.roster, trials={}, lowered_min={})
            return replace(ended, config=config, generations=generations)

        async with self._saving:
            await self._remember(self._saved(applied()))
            promoted = {trial: revision.name for trial, revision in self.roster.trials.items()}
            self._reconfigure(applied(), promoted)
        await self._configure_launchers()

    async def set_desired_state(self, declaration: DesiredState) -> None:
        if declaration.models not in (None, self.roster.declared):
            # Before any has an engine: a successor would end those of models that it does not know.
            async with self._saving:
                saved = self._saved(self.roster)
                await self._remember(saved.model_copy(update={"declared": declaration.models}))
        if (roster := self.roster.after(declaration)) != self.roster:
            if roster.declared != self.roster.declared:
                self._tasks.spawn(self._configure_launchers())
            self._reconfigure(roster)
        self._desk.take(declaration)
        self._save_later()

    async def observe(self, version: int, last_event: int) -> ObservedState:
        """Wait until the state differs from that of `version`."""
        await asyncio.shield(self._adopting)
        await self._desk.await_change(version)
        return self._desk.snapshot(self._operations.routes, self._journal.after(last_event, None))

    async def routes(self, after: int | None) -> RouteUpdate:
        # After a restart, half a table would wipe out routes that gateways can still use.
        await asyncio.shield(self._adopting)
        return await self._table.after(after)

    async def names(self) -> dict[str, str]:
        return self.roster.names

    async def cors_origins(self) -> list[str]:
        return self.roster.config.cors_origins

    async def status(self) -> Status:
        details = await self.launchers.ask_all(lambda launcher: launcher.details())
        core, now_s = self._core, time.monotonic()
        self._ready = self._ready or (core.books.surveyed and not core.preloading(now_s))
        status = view.status(
            self.roster, self._weights, core, self.launchers, details, now_s, ready=self._ready
        )
        if progress := self._rollouts.progress:
            status.rollout = [progress]
        status.notes += filter(None, [*self._desk.notes, self.scaling.note])
        status.nodes = self._desk.nodes
        for model in status.models:
            if parked := self._waiters.parked[model.name]:
                model.waiting, model.why_waiting = parked, "Ray's autoscaler is to bring it a GPU"
        return status

    async def events(self, after: int = 0, model: str | None = None) -> list[EventRecord]:
        return self._journal.after(after, model)

    async def logs(self, model: str, offsets: Mapping[str, int]) -> list[LogChunk]:
        answers = await self.launchers.ask_all(lambda launcher: launcher.logs(model, offsets))
        return [chunk for _, chunks in sorted(answers.items()) for chunk in chunks]

    async def close(self) -> None:
        """End every engine now."""
        await self._rollouts.stop()
        self._closed = True
        launchers = [member.launcher for member in self.launchers.members.values()]
        await self._tasks.cancel()
        await asyncio.gather(*(launcher.close() for launcher in launchers), return_exceptions=True)

    def rescale(self, gpus_by_node: Mapping[str, int], keep: Collection[str]) -> None:
        """Call every second or so, and then do what `scaling` says. `keep` are never given up."""
        core, now_s = self._core, time.monotonic()
        if core.books.surveyed:
            members = self.launchers.members.values()
            owned = {member.node for member in members if not member.node_info.borrowed}
            used = core.nodes_in_use() | {
                member.node for member in members if member.node_info.borrowed
            }
            if self.launchers.stuck:  # Other Ray work has their GPUs.
                used |= gpus_by_node.keys() - owned - self.scaling.dormant
            nodes = [
                GpuNode(key, gpus, key in used, may_go=key in owned and key not in keep)
                for key, gpus in gpus_by_node.items()
            ]
            self.scaling.step(shortage.wants(core.books, now_s), nodes, now_s)

    def _prune_meters(self) -> None:
        nodes = {member.node_name for member in self.launchers.members.values()}
        self._meters.keep_only(self.roster.models, nodes)

    def _autoscaler_may_help(self, name: str) -> bool:
        if not (model := self._core.books.models.get(name)):
            return False
        room = self._waiters.parked[name] < model.policy.max_queue
        enabled = self.roster.config.autoscaling.enabled
        return enabled and room and bool(shortage.part_on_a_new_gpu(self._core.books, model))

    async def _remember(self, saved: Saved) -> None:
        """Keep it for a successor. Without Ray there is none."""

    def _saved(self, roster: Roster) -> Saved:
        bound = [
            reservation
            for reservation in self._desk.reservations.values()
            if reservation.engine and not reservation.external
        ]
        final = {name: self._weights.final(roster.revisions[name]) for name in roster.config.models}
        return Saved(
            config=roster.config,
            declared=roster.declared,
            claims=[StoredReservation.of(r) for r in bound],
            generations=dict(roster.generations),
            weights={name: weights for name, weights in final.items() if weights},
        )

    def _save_later(self) -> None:
        if not self._save_due:
            self._save_due = True
            self._tasks.spawn(self._save_soon())

    async def _save_soon(self) -> None:
        """Off the path of a requester's wake. The bridge repeats whatever a restart loses."""
        await asyncio.sleep(_SAVE_DELAY_S)
        async with self._saving:
            self._save_due = False
            await self._remember(self._saved(self.roster))

    def _reconfigure(self, roster: Roster, promoted: Mapping[str, str] = {}) -> None:
        self.roster = roster
        self._table.rename(roster.names)
        self._prune_meters()
        self._weights.keep_only({revision.key for revision in roster.revisions.values()})
        self._handle(events.ModelsConfigured(roster.policies(), promoted))

    async def _configure_launchers(self) -> None:
        await self.launchers.ask_all(
            lambda launcher: launcher.configure(list(self.roster.revisions.values()))
        )

    async def _survey(self) -> None:
        # A host reports once its operations have ended, and the longest of those is a start.
        models = (REMOVED, *self.roster.models.values())
        await self.launchers.await_all(max(model.start_timeout for model in models))
        self._handle(events.InitialSyncDone())

    def _handle(self, event: SchedulerEvent) -> None:
        if self._closed:
            return
        now_s = time.monotonic()
        self._meters.see(event, self._core.books.engines, now_s)
        todo = self._core.handle(event, now_s)
        for action in todo:
            self._act(action)
        if todo or not isinstance(event, EngineStats):
            self._desk.changed()
        if isinstance(event, events.EngineExited):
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
            case actions.PublishRoutes(model, engines):
                self._table.set(model, [routes[engine] for engine in engines])
            case actions.Admit(waiter, engine, start):
                member = self.launchers.members[self._core.books.engines[engine].launcher]
                self._waiters.answer(
                    waiter, Admission(route=routes[engine], start=start, node=member.node_name)
                )
            case actions.ConfirmCommand(waiter):
                self._waiters.answer(waiter, None)
            case actions.Reject(waiter, error):
                self._waiters.answer(waiter, error)
            case actions.RecordEvent(model, engine, _, kind, reason):
                if model in self.roster.trials and kind == "start":
                    reason = "an apply is trying its new revision"
                note = replace(action, model=model_name(model), reason=reason)
                self._journal.add(note)
                self._meters.note(note)
                logger.info("%s (%s): %s: %s.", model, engine, kind, reason)
            case actions.CancelFetch(launcher, model):
                self._operations.abandon(self.launchers.members[launcher], model)
            case _ if action.launcher == events.EXTERNAL:
                asyncio.get_running_loop().call_soon(self._desk.settle_guests)
            case _:
                member = self.launchers.members[action.launcher]
                self._operations.begin(member, action, self._revision_of(action))

    def _revision_of(self, action: actions.Operation) -> Revision:
        books = self._core.books
        if isinstance(action, actions.Fetch | actions.Start):
            revision, model = self.roster.revisions[action.model], books.models[action.model]
            if not (model.fetched or any(not engine.retired for engine in model.engines)):
                self._weights.reopen(revision)
            return revision
        name = books.engines[action.engine].model.name if action.engine in books.engines else ""
        return self.roster.revisions.get(name) or Revision(name=name, config=REMOVED)
