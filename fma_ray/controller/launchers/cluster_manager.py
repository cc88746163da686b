"""This module keeps a launcher running on every node that has devices, and sizes the cluster.

It reaches Ray only through the Cluster protocol, which `actors/cluster.py` implements.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Protocol

from fma_ray.capacity.launcher_plan import (
    ClusterNode,
    LauncherPlan,
    default_cpu_slots,
    plan_launchers,
)
from fma_ray.config import Config
from fma_ray.controller.context import Context
from fma_ray.controller.launchers.autoscaler import Autoscaler, GpuNode
from fma_ray.errors import FmaError
from fma_ray.protocol.launcher import LauncherApi

logger = logging.getLogger(__name__)

RECONCILE_INTERVAL_S = 1.0
RESTART_DELAY_S = 1.0  # After a launcher that was attached has been lost.
RETRY_DELAY_S = 10.0  # After a launcher could not be started or attached.

# This is Controller.attach, which returns once the launcher is lost.
Attach = Callable[[str, str, LauncherApi, str], Awaitable[None]]
# It is told the live nodes, their launchers, and the nodes that are released to Ray's autoscaler.
OnNodes = Callable[[list[ClusterNode], list[LauncherPlan], set[str]], None]


class Cluster(Protocol):
    """What the controller needs of Ray."""

    async def live_nodes(self) -> list[ClusterNode]: ...

    async def start_launcher(self, plan: LauncherPlan, config: Config) -> LauncherApi:
        """Return the launcher for `plan`. One that is already running is kept, with its engines."""

    async def kill_launcher(self, launcher_id: str) -> None:
        """End the launcher and its engines, if it exists."""

    async def request_gpus(self, bundles: list[int]) -> None:
        """Set the cluster's least size. Each bundle is a number of GPUs on one node."""


class ClusterManager:
    """Reconciles the launchers with the cluster's nodes, and the nodes with the demand for GPUs."""

    def __init__(
        self,
        context: Context,
        cluster: Cluster,
        autoscaler: Autoscaler,
        attach: Attach,
        on_nodes: OnNodes,
    ) -> None:
        self._context = context
        self._cluster = cluster
        self._autoscaler = autoscaler
        self._attach = attach
        self._on_nodes = on_nodes
        # An apply changes only models, so these settings hold for the controller's life.
        config = context.registry.current.config
        self._settings = config.launchers
        self._autoscaling = config.autoscaling.enabled
        self._cpu_slots = config.launchers.cpu_devices
        self._keeping: dict[str, asyncio.Task[None]] = {}  # Each launcher's `_keep_running`.
        # This starts as None so that even an empty request is sent once: an earlier controller may
        # have left its own standing.
        self._requested_bundles: list[int] | None = None

    async def run(self) -> None:
        while True:
            try:
                nodes = await self._cluster.live_nodes()
            except Exception:
                logger.exception("Ray's head did not list the nodes.")
            else:
                await self._autoscale(nodes)
                plans = self._plan_launchers(nodes)
                self._reconcile(plans)
                self._on_nodes(nodes, plans, self._autoscaler.released_nodes)
            await asyncio.sleep(RECONCILE_INTERVAL_S)

    def _plan_launchers(self, nodes: list[ClusterNode]) -> list[LauncherPlan]:
        if self._cpu_slots is None:
            # This is decided once, so that losing the last GPU node does not move models to CPUs.
            self._cpu_slots = default_cpu_slots(nodes)
        return [
            plan
            for node in nodes
            if node.id not in self._autoscaler.released_nodes
            for plan in plan_launchers(node, self._settings, self._cpu_slots)
        ]

    def _reconcile(self, plans: list[LauncherPlan]) -> None:
        tasks = self._context.tasks
        wanted = {plan.id for plan in plans}
        self._context.launchers.expect(wanted)
        for unwanted in self._keeping.keys() - wanted:
            self._keeping.pop(unwanted).cancel()
            # Its node may be alive, and only released to Ray's autoscaler.
            tasks.spawn(self._cluster.kill_launcher(unwanted))
        for plan in plans:
            if plan.id not in self._keeping:
                self._keeping[plan.id] = tasks.spawn(self._keep_running(plan))

    async def _keep_running(self, plan: LauncherPlan) -> None:
        """Start and attach one launcher, and replace it whenever it fails or is lost."""
        while True:
            launcher: LauncherApi | None = None
            try:
                config = self._context.registry.current.config
                launcher = await self._cluster.start_launcher(plan, config)
                await self._attach(plan.id, plan.node, launcher, plan.node_name)
            except Exception as error:
                logger.error("%s: %s", plan.id, error, exc_info=not isinstance(error, FmaError))
                self._context.launchers.report_problem(plan.id, str(error))
                delay_s = RETRY_DELAY_S
            else:
                logger.error("The launcher %s was lost, and will be replaced.", plan.id)
                delay_s = RESTART_DELAY_S
            # A launcher that has only hung still holds its name, its GPUs and its engines. But if
            # Ray did not even return it, it may be healthy.
            if launcher is not None:
                with suppress(Exception):
                    await self._cluster.kill_launcher(plan.id)
            await asyncio.sleep(delay_s)

    async def _autoscale(self, nodes: list[ClusterNode]) -> None:
        queries = self._context.queries
        if queries.initial_sync_done:
            now_s = time.monotonic()
            self._autoscaler.update(queries.unmet_demand(now_s), self._gpu_nodes(nodes), now_s)
        bundles = self._autoscaler.bundles
        if self._autoscaling and bundles != self._requested_bundles:
            try:
                await self._cluster.request_gpus(bundles)
            except Exception:
                logger.exception("Ray's autoscaler did not take the request for GPUs.")
            else:
                self._requested_bundles = bundles

    def _gpu_nodes(self, nodes: list[ClusterNode]) -> list[GpuNode]:
        """Tell the autoscaler which nodes with GPUs are in use, and which it may release."""
        launchers = self._context.launchers
        owned = {launcher.node for launcher in launchers.owned}
        borrowed = {
            launcher.node for launcher in launchers.attached.values() if launcher.node_info.borrowed
        }
        in_use = self._context.queries.nodes_in_use() | borrowed | launchers.draining_nodes
        if launchers.any_overdue:  # Other work on Ray holds the GPUs that a launcher waits for.
            in_use |= {node.id for node in nodes} - owned - self._autoscaler.released_nodes
        return [
            GpuNode(
                id=node.id,
                gpus=int(node.gpus),
                in_use=node.id in in_use,
                releasable=node.id in owned and not node.is_head,
            )
            for node in nodes
            if node.gpus
        ]
