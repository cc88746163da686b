"""The Controller builds the controller's parts, and connects them to the scheduler.

Every event reaches the scheduler through `Controller._handle`, and every action leaves through
`Controller._perform`. Neither ever waits: a slow operation runs as a task of its own, and reports
its outcome as another event.
"""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace

from fma_ray.capacity import policies
from fma_ray.capacity.launcher_plan import ClusterNode, LauncherPlan
from fma_ray.config import Config
from fma_ray.controller.adapter_pinner import AdapterPinner
from fma_ray.controller.admin import AdminService
from fma_ray.controller.apply.rollout import Rollouts
from fma_ray.controller.bridge_sync import BridgeSync
from fma_ray.controller.config_file import ConfigFileStatus
from fma_ray.controller.context import Context
from fma_ray.controller.executor import OperationExecutor
from fma_ray.controller.gateways.route_table import RouteTable
from fma_ray.controller.gateways.routing_service import RoutingService
from fma_ray.controller.helm import HelmFollower
from fma_ray.controller.keys import KeyService, KeyStore
from fma_ray.controller.launchers.autoscaler import Autoscaler
from fma_ray.controller.launchers.cluster_manager import Cluster, ClusterManager
from fma_ray.controller.launchers.drains import NodeDrains
from fma_ray.controller.launchers.handle import LauncherHandle
from fma_ray.controller.launchers.pool import LauncherPool
from fma_ray.controller.model_set import REMOVED_MODEL, model_name
from fma_ray.controller.node_gateways import GatewayRunner, NodeGateways
from fma_ray.controller.observability.counters import Counters
from fma_ray.controller.observability.event_log import EventLog
from fma_ray.controller.observability.gpu_time import GpuTime
from fma_ray.controller.observability.scraper import Scraper
from fma_ray.controller.open_calls import OpenCalls
from fma_ray.controller.record import ControllerRecord
from fma_ray.controller.registry import ModelRegistry
from fma_ray.controller.request_log import RequestLogService
from fma_ray.controller.sizing.collector import ProfileCollector
from fma_ray.controller.sizing.sizer import Sizer
from fma_ray.controller.store import RecordStore
from fma_ray.controller.workers import ExpectedWorkers
from fma_ray.protocol.engine import EngineStats
from fma_ray.protocol.launcher import LauncherApi
from fma_ray.protocol.routing import Admission
from fma_ray.records.log_api import LogStore
from fma_ray.scheduling import Scheduler, actions, events
from fma_ray.tasks import Tasks

logger = logging.getLogger(__name__)

# How long a server that is stopping waits for the requests of a model with no drain_timeout.
WIND_DOWN_S = 120.0


class Controller:
    """The one owner of the scheduler. Create it inside a running event loop.

    Gateways call `routing`, `admin`, `request_log` and `drains`, the bridge calls `bridge`, the
    chart calls `helm`, and `fma serve` calls `config_file`.

    `record` is what an earlier controller saved, and its models take the place of `config`'s.
    Without a `store`, nothing is saved. With a `cluster`, the controller starts its own launchers.
    Without one, the caller names them to `launchers.expect` and passes each to `attach`. With a
    `gateway_runner` too, it keeps a gateway on each node that asks for one.
    """

    def __init__(
        self,
        config: Config,
        record: ControllerRecord | None = None,
        *,
        store: RecordStore | None = None,
        key_store: KeyStore | None = None,
        log_store: LogStore | None = None,
        cluster: Cluster | None = None,
        gateway_runner: GatewayRunner | None = None,
        managed_by_helm: bool = False,
    ) -> None:
        record = record or ControllerRecord.initial(config)
        # The random prefix keeps new engines' ids apart from those of adopted engines.
        self._scheduler = Scheduler(policies.limits(config.budgets), f"{secrets.token_hex(2)}-")
        self._queries = self._scheduler.queries
        self._tasks = Tasks()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at_s = math.inf
        self._detached = False
        self._synced = asyncio.Event()

        self.launchers = LauncherPool()
        self.registry = ModelRegistry(record, store, self.launchers, self._on_models, self._tasks)
        context = self._make_context(key_store)
        self._sizer = context.sizer
        autoscaler = Autoscaler(config.autoscaling)
        self._route_table = RouteTable()
        self._event_log = EventLog()
        self._gpu_time = GpuTime(self._queries)
        self._counters = Counters()
        self._executor = OperationExecutor(context)
        self._workers = ExpectedWorkers(context)
        self.gateways = NodeGateways(context, gateway_runner)
        self._open_calls = OpenCalls(context, self._workers)
        self._rollouts = Rollouts(context, self._open_calls)

        self.routing = RoutingService(
            context, self._open_calls, self._route_table, self._executor.routes, self._counters
        )
        self.bridge = BridgeSync(context, self._executor.routes, self._event_log)
        helm = HelmFollower(context, self._rollouts, self._workers, self.gateways)
        self.helm = helm if managed_by_helm else None
        self.config_file = ConfigFileStatus(self.registry)
        self.request_log = RequestLogService(log_store, self._gpu_time.take_awake_seconds)
        self.drains = NodeDrains(
            context,
            workers=self._workers,
            open_calls=self._open_calls,
            engine_routes=self._executor.routes,
            event_log=self._event_log,
            request_log=self.request_log,
        )
        self.admin = AdminService(
            context,
            open_calls=self._open_calls,
            rollouts=self._rollouts,
            autoscaler=autoscaler,
            drains=self.drains,
            bridge=self.bridge,
            helm=self.helm,
            workers=self._workers,
            gateways=self.gateways,
            config_file=self.config_file,
            scraper=Scraper(context, self._counters, self._gpu_time, self.bridge, self.request_log),
            event_log=self._event_log,
            gpu_time=self._gpu_time,
            request_log=self.request_log,
        )

        self._on_models({})
        self.bridge.restore(record.reservations())
        self._tasks.spawn(self._sync_with_launchers())
        self._tasks.spawn(AdapterPinner(context).run())
        self._tasks.spawn(ProfileCollector(context).run())
        self._tasks.spawn(self.request_log.run())
        if cluster:
            manager = ClusterManager(context, cluster, autoscaler, self.attach, self._on_nodes)
            self._tasks.spawn(manager.run())

    async def attach(
        self, launcher_id: str, node: str, api: LauncherApi, node_name: str = ""
    ) -> None:
        """Use a launcher, and adopt the engines that it already has. Return once it is lost.

        `node` is its node's id. Metrics show `node_name` instead, unless Kubernetes names the node.
        """
        # Renewals begin at once, because the inventory waits for any start that is under way.
        renewing = asyncio.create_task(self.bridge.lease.pass_on_renewals(api))
        try:
            await self._use_launcher(launcher_id, node, api, node_name)
        finally:
            renewing.cancel()

    async def _use_launcher(
        self, launcher_id: str, node: str, api: LauncherApi, node_name: str
    ) -> None:
        await self.registry.configure(api)
        inventory = await api.inventory()
        launcher = LauncherHandle(
            id=launcher_id,
            api=api,
            node=node,
            node_name=inventory.node_info.node or node_name or node,
            devices=inventory.devices,
            node_info=inventory.node_info,
            host_memory_bytes=inventory.host_memory_bytes,
        )
        self.launchers.add(launcher)
        self.registry.adopt(launcher, inventory.weights)
        for route, _ in inventory.engines:
            self._executor.add_route(launcher, route)
        budgets = self.registry.current.config.budgets
        joined = launcher.joined_event(inventory, budgets, self.gateways.memory_bytes(node))
        watching = asyncio.create_task(launcher.watch(inventory.exits_so_far, self._handle))
        try:
            self._sizer.on_launcher_joining(launcher, inventory)
            self._handle(joined)
            self._on_traits(engine.model for _, engine in inventory.engines)
            await launcher.lost.wait()
        finally:
            launcher.lost.set()
            watching.cancel()
            self.launchers.remove(launcher_id)
            self._handle(events.LauncherLost(launcher_id))
            self._executor.forget_ended_engines()
            if not self._detached:
                self._sizer.on_launcher_lost(launcher)

    async def wind_down(self) -> float:
        """Have the gateways refuse new requests. Return how long the others may take.

        Scheduling goes on meanwhile, so that queued and paused requests finish too.
        """
        self._route_table.close()
        models = self.registry.current.models.values() or [REMOVED_MODEL]
        timeouts_s = (model.drain_timeout for model in models)
        return max(WIND_DOWN_S if timeout_s is None else timeout_s for timeout_s in timeouts_s)

    async def detach(self) -> None:
        """Stop all of this controller's work, and leave the engines running for another one."""
        await self._stop_scheduling()
        await self.request_log.close()

    async def close(self) -> None:
        """Stop, and end every engine without draining it."""
        await self._rollouts.stop()
        await self.gateways.stop()
        apis = [launcher.api for launcher in self.launchers.attached.values()]
        await self._stop_scheduling()
        await self.request_log.flush()  # The server may not wait for engines that are slow to end.
        await asyncio.gather(*(api.close() for api in apis), return_exceptions=True)
        await self.request_log.flush()  # For the requests that were cut off.
        await self.request_log.close()

    async def _stop_scheduling(self) -> None:
        self._detached = True
        await self._tasks.cancel()

    def _make_context(self, key_store: KeyStore | None) -> Context:
        sizer = Sizer(
            handle=self._handle,
            queries=self._queries,
            launchers=self.launchers,
            registry=self.registry,
            tasks=self._tasks,
            synced=self._synced,
            on_traits=self._on_traits,
        )
        return Context(
            handle=self._handle,
            queries=self._queries,
            launchers=self.launchers,
            registry=self.registry,
            sizer=sizer,
            keys=KeyService(key_store, self._tasks),
            tasks=self._tasks,
            synced=self._synced,
        )

    async def _sync_with_launchers(self) -> None:
        """Tell the scheduler when every expected launcher has reported its engines."""
        # A launcher reports once its operations have ended, and the longest of those is a start.
        models = (REMOVED_MODEL, *self.registry.current.models.values())
        await self.launchers.wait_for_all(max(model.start_timeout for model in models))
        self._synced.set()  # First, so that no long poll hangs if the scheduler raises.
        self._sizer.update()
        self._handle(events.InitialSyncDone())

    def _on_models(self, promoted: Mapping[str, str]) -> None:
        """Pass a change of the registry on to the gateways, the counters and the scheduler."""
        models = self.registry.current
        self._route_table.set_names(models.names)
        self._counters.keep_only(models.models, self.launchers.node_names)
        self._sizer.update(promoted)

    def _on_nodes(
        self, nodes: list[ClusterNode], plans: list[LauncherPlan], released: set[str]
    ) -> None:
        self._workers.on_nodes(nodes, plans)
        self.drains.on_nodes(nodes)
        self.gateways.reconcile(nodes, released)

    def _on_traits(self, models: Iterable[str]) -> None:
        self.routing.publish_traits(models)

    def _handle(self, event: events.Event) -> None:
        """Give the scheduler one event, and perform the actions that it returns."""
        if self._detached:
            return
        now_s = time.monotonic()
        self._counters.count_outcome(event, self._queries, now_s)
        decided = self._scheduler.handle(event, now_s)
        self._gpu_time.update(event, decided, self._scheduler.changed_engines)
        self.routing.wait_clocks.update(self._scheduler.changed_waits)
        for action in decided:
            self._perform(action)
        if decided or not isinstance(event, EngineStats):
            self.bridge.state_changed()
        if isinstance(event, events.EngineExited):
            self._executor.forget(event.engine)
        self._schedule_tick()

    def _perform(self, action: actions.Action) -> None:
        routes = self._executor.routes
        match action:
            case actions.PublishRoutes(model=model, engines=engines):
                self._route_table.set_routes(model, [routes[engine] for engine in engines])
            case actions.Admit(waiter=waiter, engine=engine, start=start):
                node = self.launchers.node_name(self._queries.launcher_of(engine))
                admission = Admission(route=routes[engine], start=start, node=node)
                self._open_calls.answer(waiter, admission)
            case actions.ConfirmCommand(waiter=waiter):
                self._open_calls.answer(waiter, None)
            case actions.Reject(waiter=waiter, error=error):
                self._open_calls.answer(waiter, error)
            case actions.RecordEvent():
                self._record_event(action)
            case actions.CancelFetch():
                self._executor.cancel_fetch(action)
            case _ if action.launcher == events.EXTERNAL_LAUNCHER:
                # The bridge performs this one, when it sees the engine's new state.
                asyncio.get_running_loop().call_soon(self.bridge.report_external_outcomes)
            case _:
                self._executor.begin(action)

    def _record_event(self, event: actions.RecordEvent) -> None:
        reason = event.reason
        if event.kind is actions.EventKind.START and event.model in self.registry.current.trials:
            reason = "an apply is trying its new revision"
        logger.info("%s (%s): %s: %s", event.model, event.engine, event.kind, reason)
        shown = replace(event, model=model_name(event.model), reason=reason)
        self._event_log.add(shown)
        self._counters.count_event(shown)
        if event.kind is actions.EventKind.RESUME:
            node = self.launchers.node_name(self._queries.launcher_of(event.engine))
            self._counters.count_pause(shown, node)

    def _schedule_tick(self) -> None:
        """Set the timer for the scheduler's next deadline, unless it is set for a sooner time."""
        at_s = self._scheduler.next_tick_s
        if at_s >= self._timer_at_s:
            return
        if self._timer:
            self._timer.cancel()
        delay_s = max(0.0, at_s - time.monotonic())
        self._timer = asyncio.get_running_loop().call_later(delay_s, self._tick)
        self._timer_at_s = at_s

    def _tick(self) -> None:
        self._timer = None
        self._timer_at_s = math.inf
        self._handle(events.Tick())
