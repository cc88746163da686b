"""The hosts that engines live in, as far as the controller has reached them."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from fma_ray.config import ModelConfig
from fma_ray.config.schema import Budgets
from fma_ray.devices import Device
from fma_ray.errors import FmaError
from fma_ray.launcher.memory import card_of
from fma_ray.launcher.messages import (
    Check,
    CheckResult,
    Details,
    Exit,
    Inspection,
    Inventory,
    LogChunk,
    Route,
    Site,
)
from fma_ray.launcher.revision import Revision, RevisionKey, WeightsId
from fma_ray.scheduling.events import Deferred, Ended, Event, Memory, Reading
from fma_ray.scheduling.shares import Card, Share
from fma_ray.tasks import Silence, until
from fma_ray.tiers import Tier

logger = logging.getLogger(__name__)

# Ray itself takes over a minute to give up a node that has frozen, and never a launcher.
SILENCE_S = 20
_JOIN_TIMEOUT_S = 60.0
_QUESTION_TIMEOUT_S = 3.0

T = TypeVar("T")


class Host(Protocol):
    """See Launcher. Any call raises UnreachableError once the host is gone."""

    async def configure(self, revisions: Sequence[Revision]) -> None: ...
    async def inventory(self) -> Inventory: ...
    async def inspect(self, models: Mapping[str, ModelConfig]) -> dict[str, Inspection]: ...
    async def check(self, checks: Mapping[str, Check]) -> dict[str, CheckResult]: ...
    async def fetch(
        self, revision: Revision, wanted: WeightsId | None
    ) -> tuple[WeightsId, int]: ...
    async def abandon_fetch(self, key: RevisionKey) -> None: ...
    async def start(
        self, engine_id: str, revision: Revision, device_ids: Sequence[str], share: Share
    ) -> tuple[Route, str, Memory]: ...
    async def close_gate(self, engine_id: str, tickets: int) -> None: ...
    async def reopen(self, engine_id: str) -> None: ...
    async def sleep(
        self, engine_id: str, tickets: int, grace_s: float, timeout_s: float, tier: Tier
    ) -> Memory: ...
    async def transfer(self, engine_id: str, tier: Tier) -> Memory: ...
    async def wake(self, engine_id: str) -> Deferred | None: ...
    async def stop(
        self, engine_id: str, tickets: int, grace_s: float, timeout_s: float
    ) -> None: ...
    async def readings(self, after: int) -> tuple[int, list[Reading]]: ...
    async def exits(self, after: int) -> list[Exit]: ...
    async def culprit(self, engine_id: str) -> str | None: ...
    async def details(self) -> Details: ...
    async def logs(self, name: str, offsets: Mapping[str, int]) -> list[LogChunk]: ...
    async def close(self) -> None: ...


@dataclass
class Member:
    id: str
    host: Host
    node: str
    devices: list[Device]
    site: Site
    lost: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def node_name(self) -> str:
        """Kubernetes' name for its node, or else what the ids of its node's launchers share."""
        return self.site.node or self.id.rpartition("-")[0] or self.node

    def cards(self, budgets: Budgets) -> dict[str, Card]:
        return {device.id: card_of(device, budgets) for device in self.devices}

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
        silence = Silence()
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._follow_exits(exits_seen, handle))
                group.create_task(self._follow_readings(handle, silence))
                await silence.lasts(SILENCE_S)
                raise TimeoutError(f"It has been silent for {SILENCE_S} s.")
        except* Exception as errors:
            logger.error("%s has stopped reporting: %r", self.id, errors.exceptions[0])
            self.lost.set()

    async def _follow_exits(self, seen: int, handle: Callable[[Event], None]) -> None:
        while True:
            for ended in await self.host.exits(seen):
                seen = ended.number
                # Without its detail: anybody on the node can read Ray's logs.
                logger.error("%s", ended.error.message)
                handle(Ended(ended.engine, ended.error, ended.by_request))

    async def _follow_readings(self, handle: Callable[[Event], None], silence: Silence) -> None:
        version = 0
        while True:
            version, readings = await self.host.readings(version)
            silence.end()
            for reading in readings:
                handle(reading)


class Hosts:
    def __init__(self) -> None:
        self.members: dict[str, Member] = {}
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

    def expect(self, host_ids: set[str]) -> None:
        missed = host_ids - self.members.keys()
        self._missed_at_s = {key: self._missed_at_s.get(key, time.monotonic()) for key in missed}
        self._expected, self._surveyed = host_ids, True
        self.problems = {key: why for key, why in self.problems.items() if key in host_ids}
        self._changed.set()

    def add(self, member: Member) -> None:
        self.members[member.id] = member
        self._joins += 1
        self.problems.pop(member.id, None)
        self._changed.set()

    def report(self, host_id: str, problem: str) -> None:
        self.problems[host_id] = problem
        self._changed.set()

    async def await_another(self) -> bool:
        """Wait for one more host, but only while one is on its way. Return whether it came."""
        joins = self._joins
        await until(self._changed, lambda: self._joins > joins or self._settled, _JOIN_TIMEOUT_S)
        return self._joins > joins

    async def await_all(self, timeout_s: float = _JOIN_TIMEOUT_S) -> None:
        await until(self._changed, lambda: self._settled, timeout_s)

    async def ask_all(
        self, question: Callable[[Host], Awaitable[T]], timeout_s: float = _QUESTION_TIMEOUT_S
    ) -> dict[str, T]:
        """Leave out the hosts that do not answer in time."""
        answers = {}

        async def ask(host_id: str, host: Host) -> None:
            with suppress(FmaError, TimeoutError):
                answers[host_id] = await asyncio.wait_for(question(host), timeout_s)

        await asyncio.gather(*(ask(key, member.host) for key, member in self.members.items()))
        return answers

    @property
    def _settled(self) -> bool:
        return self._surveyed and not self.joining
