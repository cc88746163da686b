"""The latest load and memory of each engine, for the controller to follow by long polling."""

import asyncio
from dataclasses import replace
from typing import Any

from fma_ray.protocol.engine import EngineStats
from fma_ray.tasks import until

_HEARTBEAT_S = 2.0


class Readings:
    def __init__(self) -> None:
        self._latest: dict[str, tuple[int, EngineStats]] = {}
        self._version = 0
        self._changed = asyncio.Event()

    def update(self, engine: str, **figures: Any) -> None:
        self._version += 1
        self.amend(engine, **figures)
        self._latest[engine] = (self._version, self._latest[engine][1])
        self._changed.set()

    def amend(self, engine: str, **figures: Any) -> None:
        """For figures that the controller gets in another way."""
        version, reading = self._latest.get(engine, (0, EngineStats(engine)))
        self._latest[engine] = (version, replace(reading, **figures))

    def forget(self, engine: str) -> None:
        self._latest.pop(engine, None)

    async def after(self, version: int) -> tuple[int, list[EngineStats]]:
        await until(self._changed, lambda: self._version > version, _HEARTBEAT_S)
        return self._version, [reading for at, reading in self._latest.values() if at > version]
