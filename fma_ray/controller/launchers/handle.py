"""This module is the controller's connection to one launcher, and notices when it is dead."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeVar

from fma_ray.capacity.policies import capacity_of
from fma_ray.capacity.pools import LauncherDevices
from fma_ray.config.schema import Budgets
from fma_ray.errors import FmaError
from fma_ray.protocol.launcher import LauncherApi, LauncherInventory, NodeInfo
from fma_ray.protocol.shares import Device, DeviceCapacity, DeviceKind
from fma_ray.scheduling import events
from fma_ray.tasks import HeartbeatTimer

logger = logging.getLogger(__name__)

# A launcher's responses to the poll for stats are its heartbeats. Ray itself takes over a minute
# to give up a frozen node, and never gives up a frozen actor.
LAUNCHER_TIMEOUT_S = 20

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class LauncherHandle:
    """An attached launcher. Any part of the controller may give it up, by setting `lost`."""

    id: str
    api: LauncherApi
    node: str  # Ray's id for its node.
    node_name: str  # What metrics call its node.
    devices: list[Device]
    node_info: NodeInfo
    host_memory_bytes: int  # Its node's.
    lost: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def device_kind(self) -> DeviceKind:
        return self.devices[0].kind

    def capacities(self, budgets: Budgets) -> dict[str, DeviceCapacity]:
        """Return what each of its devices can hold under `budgets`, by the device's id."""
        return {device.id: capacity_of(device, budgets) for device in self.devices}

    def devices_to_plan(self, budgets: Budgets) -> LauncherDevices:
        capacities = list(self.capacities(budgets).values())
        return LauncherDevices(capacities=capacities, host_memory_bytes=self.host_memory_bytes)

    def joined_event(
        self, inventory: LauncherInventory, budgets: Budgets, gateway_bytes: int
    ) -> events.LauncherJoined:
        """Describe this launcher and its engines to the scheduler.

        `gateway_bytes` is what the gateway on its node takes of the budget for host memory.
        """
        host_budget_bytes = budgets.host_bytes(inventory.host_memory_bytes)
        return events.LauncherJoined(
            launcher=self.id,
            node=self.node,
            capacities=self.capacities(budgets),
            engines=tuple(engine for _, engine in inventory.engines),
            host_budget_bytes=max(0, host_budget_bytes - gateway_bytes),
            borrowed=self.node_info.borrowed,
            group=self.node_info.group,
            disk_budget_bytes=budgets.disk_bytes(inventory.free_disk_bytes),
        )

    async def unless_lost(self, call: Awaitable[T]) -> T | None:
        """Return the result of a call to this launcher, or None if it fails or is lost first."""
        answer = asyncio.ensure_future(call)
        lost = asyncio.create_task(self.lost.wait())
        try:
            await asyncio.wait([answer, lost], return_when=asyncio.FIRST_COMPLETED)
            return answer.result() if answer.done() else None
        except FmaError:
            return None
        finally:
            answer.cancel()
            lost.cancel()

    async def watch(self, exits_seen: int, handle: Callable[[events.Event], None]) -> None:
        """Pass its engines' exits and stats to `handle`. Set `lost` if it fails or falls silent."""
        heartbeats = HeartbeatTimer()
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._poll_exits(exits_seen, handle))
                group.create_task(self._poll_stats(handle, heartbeats))
                await heartbeats.wait_expired(LAUNCHER_TIMEOUT_S)
                raise TimeoutError(f"It has sent no heartbeat for {LAUNCHER_TIMEOUT_S} s.")
        except* Exception as errors:
            logger.error("The launcher %s has stopped reporting: %r", self.id, errors.exceptions[0])
            self.lost.set()

    async def _poll_exits(self, seen: int, handle: Callable[[events.Event], None]) -> None:
        while True:
            for ended in await self.api.exits(seen):
                seen = ended.number
                # The error's detail is left out, because anybody on the node can read Ray's logs.
                logger.error("%s", ended.error.message)
                handle(events.EngineExited(ended.engine, ended.error, by_request=ended.by_request))

    async def _poll_stats(
        self, handle: Callable[[events.Event], None], heartbeats: HeartbeatTimer
    ) -> None:
        version = 0
        while True:
            version, changed = await self.api.stats(version)
            heartbeats.reset()
            for stats in changed:
                handle(stats)
