"""The hosts that engines live in, as far as the controller has reached them."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from fma_ray.capacity.policies import capacity_of
from fma_ray.config.schema import Budgets
from fma_ray.errors import FmaError
from fma_ray.protocol.launcher import (
    LauncherApi,
    NodeInfo,
)
from fma_ray.protocol.shares import Device, DeviceCapacity
from fma_ray.scheduling.events import EngineExited, Event
from fma_ray.tasks import HeartbeatTimer, until

logger = logging.getLogger(__name__)

# Ray itself takes over a minute to give up a node that has frozen, and never a launcher.
SILENCE_S = 20
_JOIN_TIMEOUT_S = 60.0
_QUESTION_TIMEOUT_S = 3.0

T = TypeVar("T")


@dataclass
class LauncherHandle:
    id: str
    launcher: LauncherApi
    node: str
    devices: list[Device]
    node_info: NodeInfo
    lost: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def node_name(self) -> str:
        """Kubernetes' name for its node, or else what the ids of its node's launchers share."""
        return self.node_info.node or self.id.rpartition("-")[0] or self.node

    def capacities(self, budgets: Budgets) -> dict[str, DeviceCapacity]:
        return {device.id: capacity_of(device, budgets) for device in self.devices}

    async def unless_lost(self, call: Awaitable[T]) -> T | None:
        """Return the result of a call to the host, or None if it fails or the host is given up."""
        answer, lost = asyncio.ensure_future(call), asyncio.create_task(self.lost.wait())
        try:
            await asyncio.wait([answer, lost], return_when=asyncio.FIRST_COMPLETED)
            return answer.result() if answer.done() else None
        except FmaError:
            return None
        finally:
            answer.cancel()
            lost.cancel()

    async def follow(self, exits_seen: int, handle: Callable[[Event], None]) -> None:
        """Pass on what the host has to tell unasked, until it is lost."""
        silence = HeartbeatTimer()
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._follow_exits(exits_seen, handle))
                group.create_task(self._follow_readings(handle, silence))
                await silence.wait_expired(SILENCE_S)
                raise TimeoutError(f"It has been silent for {SILENCE_S} s.")
        except* Exception as errors:
            logger.error("%s has stopped reporting: %r", self.id, errors.exceptions[0])
            self.lost.set()

    async def _follow_exits(self, seen: int, handle: Callable[[Event], None]) -> None:
        while True:
            for ended in await self.launcher.exits(seen):
                seen = ended.number
                # Without its detail: anybody on the node can read Ray's logs.
                logger.error("%s", ended.error.message)
                handle(EngineExited(ended.engine, ended.error, ended.by_request))

    async def _follow_readings(
        self, handle: Callable[[Event], None], silence: HeartbeatTimer
    ) -> None:
        version = 0
        while True:
            version, readings = await self.launcher.stats(version)
            silence.reset()
            for reading in readings:
                handle(reading)


class LauncherPool:
    def __init__(self) -> None:
        self.members: dict[str, LauncherHandle] = {}
        self.problems: dict[str, str] = {}
        self._expected: set[str] = set()
        self._surveyed = False
        self._joins = 0
        self._missed_at_s: dict[str, float] = {}
        self._changed = asyncio.Event()

    @property
    def joining(self) -> set[str]:
        """Hosts that should be here, and have given no reason why not."""
        return self._expected - self.members.keys() - self.problems.keys()

    @property
    def stuck(self) -> bool:
        """Whether one has been joining for longer than that takes."""
        late_s = time.monotonic() - _JOIN_TIMEOUT_S
        return any(self._missed_at_s.get(key, late_s) < late_s for key in self.joining)

    def expect(self, launcher_ids: set[str]) -> None:
        missed = launcher_ids - self.members.keys()
        self._missed_at_s = {key: self._missed_at_s.get(key, time.monotonic()) for key in missed}
        self._expected, self._surveyed = launcher_ids, True
        self.problems = {key: why for key, why in self.problems.items() if key in launcher_ids}
        self._changed.set()

    def add(self, member: LauncherHandle) -> None:
        self.members[member.id] = member
        self._joins += 1
        self.problems.pop(member.id, None)
        self._changed.set()

    def report(self, launcher_id: str, problem: str) -> None:
        self.problems[launcher_id] = problem
        self._changed.set()

    async def await_another(self) -> bool:
        """Wait for one more host, but only while one is on its way. Return whether it came."""
        joins = self._joins
        await until(self._changed, lambda: self._joins > joins or self._settled, _JOIN_TIMEOUT_S)
        return self._joins > joins

    async def await_all(self, timeout_s: float = _JOIN_TIMEOUT_S) -> None:
        await until(self._changed, lambda: self._settled, timeout_s)

    async def ask_all(
        self,
        question: Callable[[LauncherApi], Awaitable[T]],
        timeout_s: float = _QUESTION_TIMEOUT_S,
    ) -> dict[str, T]:
        """Leave out the hosts that do not answer in time."""
        answers = {}

        async def ask(launcher_id: str, launcher: LauncherApi) -> None:
            with suppress(FmaError, TimeoutError):
                answers[launcher_id] = await asyncio.wait_for(question(launcher), timeout_s)

        await asyncio.gather(*(ask(key, member.launcher) for key, member in self.members.items()))
        return answers

    @property
    def _settled(self) -> bool:
        return self._surveyed and not self.joining
