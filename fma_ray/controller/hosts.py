"""The hosts that engines live in, as far as the controller has reached them."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from fma_ray.config import ModelConfig
from fma_ray.devices import Device
from fma_ray.errors import FmaError
from fma_ray.launcher.messages import Details, Inventory, LogChunk, Route
from fma_ray.tasks import until

_JOIN_TIMEOUT_S = 60.0
_QUESTION_TIMEOUT_S = 3.0

T = TypeVar("T")


class Host(Protocol):
    """See Launcher. Any call raises UnreachableError once the host is gone."""

    async def inventory(self) -> Inventory: ...
    async def fetch(self, name: str, model: ModelConfig) -> None: ...
    async def abandon_fetch(self, name: str) -> None: ...
    async def start(
        self, engine_id: str, name: str, model: ModelConfig, device_id: str
    ) -> tuple[Route, str]: ...
    async def sleep(self, engine_id: str, tickets: int, grace_s: float) -> int: ...
    async def wake(self, engine_id: str) -> None: ...
    async def stop(self, engine_id: str, tickets: int, grace_s: float) -> None: ...
    async def exits(self, after: int) -> list[tuple[int, str, str]]: ...
    async def details(self) -> Details: ...
    async def logs(self, name: str, offsets: Mapping[str, int]) -> list[LogChunk]: ...
    async def close(self) -> None: ...


@dataclass
class Member:
    host: Host
    node: str
    devices: list[Device]
    lost: asyncio.Event = field(default_factory=asyncio.Event)


class Hosts:
    def __init__(self) -> None:
        self.members: dict[str, Member] = {}
        self.problems: dict[str, str] = {}
        self._expected: set[str] = set()
        self._surveyed = False
        self._changed = asyncio.Event()

    @property
    def joining(self) -> set[str]:
        """Hosts that should be here, and have given no reason why not."""
        return self._expected - self.members.keys() - self.problems.keys()

    def expect(self, host_ids: set[str]) -> None:
        self._expected, self._surveyed = host_ids, True
        self.problems = {key: why for key, why in self.problems.items() if key in host_ids}
        self._changed.set()

    def add(self, host_id: str, member: Member) -> None:
        self.members[host_id] = member
        self.problems.pop(host_id, None)
        self._changed.set()

    def report(self, host_id: str, problem: str) -> None:
        self.problems[host_id] = problem
        self._changed.set()

    async def await_any(self) -> None:
        """Wait for a device, but only while one is on its way."""
        await until(self._changed, lambda: bool(self.members) or self._settled, _JOIN_TIMEOUT_S)

    async def await_all(self, timeout_s: float = _JOIN_TIMEOUT_S) -> None:
        await until(self._changed, lambda: self._settled, timeout_s)

    async def await_first(self) -> None:
        await until(self._changed, lambda: bool(self.members), None)

    async def ask_all(self, question: Callable[[Host], Awaitable[T]]) -> dict[str, T]:
        """Leave out the hosts that do not answer promptly."""
        answers = {}

        async def ask(host_id: str, host: Host) -> None:
            with suppress(FmaError, TimeoutError):
                answers[host_id] = await asyncio.wait_for(question(host), _QUESTION_TIMEOUT_S)

        await asyncio.gather(*(ask(key, member.host) for key, member in self.members.items()))
        return answers

    @property
    def _settled(self) -> bool:
        return self._surveyed and not self.joining
