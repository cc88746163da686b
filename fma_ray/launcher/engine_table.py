"""This module keeps the set of a launcher's engines, and watches each of them until it exits."""

import asyncio

import aiohttp

from fma_ray.errors import FmaError
from fma_ray.launcher.engine import EngineHandle, ended_error
from fma_ray.launcher.exits import ExitFeed
from fma_ray.launcher.log_store import LogStore
from fma_ray.launcher.stats import StatsFeed
from fma_ray.protocol.engine import EngineState
from fma_ray.tasks import Tasks

_RETRY_INTERVAL_S = 1.0


class EngineTable:
    """A launcher's engines by id, each from before its start until its processes are gone."""

    def __init__(self, *, logs: LogStore, stats: StatsFeed, exits: ExitFeed, tasks: Tasks) -> None:
        self._logs = logs
        self._stats = stats
        self._exits = exits
        self._tasks = tasks
        self._engines: dict[str, EngineHandle] = {}

    def all(self) -> list[EngineHandle]:
        """Return the engines in a new list, which stays valid across an `await`."""
        return list(self._engines.values())

    def in_state(self, state: EngineState) -> list[EngineHandle]:
        return [engine for engine in self._engines.values() if engine.state is state]

    def get(self, engine_id: str) -> EngineHandle | None:
        return self._engines.get(engine_id)

    def require(self, engine_id: str) -> EngineHandle:
        """Return the engine, or raise FmaError if it has ended."""
        if engine_id not in self._engines:
            raise ended_error(engine_id)
        return self._engines[engine_id]

    def add(self, engine: EngineHandle) -> None:
        """Add an engine that is about to start. It replaces any earlier attempt with its id."""
        self._engines[engine.id] = engine
        self._stats.add(engine.id)

    def watch(self, engine: EngineHandle) -> None:
        """Begin to follow the load, the health and the exit of an engine that has started."""
        self._tasks.spawn(self._watch(engine))

    def update_adapters(self) -> list[asyncio.Task[None]]:
        """Begin to send each engine its table of adapters if that has changed. Return the tasks."""
        return [self._tasks.spawn(_update_adapters(engine)) for engine in self.all()]

    async def end(self, engine: EngineHandle) -> None:
        """End an engine without a drain, and remove it once its processes are gone."""
        await engine.end()
        if self._engines.get(engine.id) is engine:
            del self._engines[engine.id]
            self._stats.forget(engine.id)
            self._logs.mark_engine_ended(engine.id)

    async def end_all(self) -> None:
        """End every engine, including those that are still starting."""
        for engine in self.all():
            engine.abort_start()
        await asyncio.gather(*map(self.end, self.all()))

    async def _watch(self, engine: EngineHandle) -> None:
        assert engine.process is not None
        following_gate = self._tasks.spawn(self._stats.follow_gate(engine))
        checking_health = self._tasks.spawn(engine.health.run(engine.process))
        how_it_ended = await asyncio.shield(engine.process.ended)
        following_gate.cancel()
        checking_health.cancel()
        self._engines.pop(engine.id, None)
        self._stats.forget(engine.id)
        self._exits.record(engine, how_it_ended)
        self._logs.mark_engine_ended(engine.id)


async def _update_adapters(engine: EngineHandle) -> None:
    """Send an engine its table, or end it. If it hangs meanwhile, its health check ends it."""
    while engine.process and not engine.process.ended.done():
        try:
            await engine.adapters.update()
        except aiohttp.ClientError:
            await asyncio.sleep(_RETRY_INTERVAL_S)
            continue
        except FmaError as error:
            reason = f"did not take its adapters: {error.message}"
            engine.health.end_unhealthy(engine.process, reason)
        return
