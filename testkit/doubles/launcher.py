"""A launcher that only pretends to run engines, for trying the bridge with many nodes."""

import asyncio
from collections.abc import Mapping

from fma_ray import devices
from fma_ray.protocol.engine import EngineSlept, EngineStats, StartKind
from fma_ray.protocol.launcher import (
    EngineStarted,
    FetchResult,
    LauncherDetails,
    LauncherInventory,
    NodeInfo,
)
from fma_ray.protocol.memory import SleeperMemory
from fma_ray.protocol.profile import ModelProfile
from fma_ray.protocol.revision import WeightsId
from fma_ray.protocol.routing import Route


class FakeLauncher:
    """Answers the controller's calls at once, and starts no process."""

    def __init__(self, node: str, gpus: int) -> None:
        self._inventory = LauncherInventory(
            devices=devices.cpu_slots(gpus, node),
            engines=[],
            exits_so_far=0,
            host_memory_bytes=2**40,
            node_info=NodeInfo(node=node, borrowed=True),
        )

    async def inventory(self) -> LauncherInventory:
        return self._inventory

    async def profile(self, models: Mapping[str, object]) -> dict[str, ModelProfile]:
        return {name: ModelProfile() for name in models}

    async def fetch(self, *_: object) -> FetchResult:
        return FetchResult(weights=WeightsId())

    async def start(self, engine_id: str, *_: object) -> EngineStarted:
        route = Route(engine_id, "http://127.0.0.1:1", engine_id)
        return EngineStarted(route=route, start=StartKind.WARM, memory=SleeperMemory())

    async def sleep(self, engine_id: str, *_: object) -> EngineSlept:
        return EngineSlept(engine_id)

    async def stats(self, version: int) -> tuple[int, list[EngineStats]]:
        await asyncio.sleep(5)
        return version, []

    async def monotonic_s(self) -> float:
        return 0.0

    async def details(self) -> LauncherDetails:
        return LauncherDetails()

    async def loads(self) -> dict[str, object]:
        return {}

    async def _nothing(self, *_: object) -> None:
        pass

    async def _never(self, *_: object) -> None:
        await asyncio.Event().wait()

    configure = borrow_until = wake = stop = close = _nothing
    exits = _never
