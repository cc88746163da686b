"""The launcher: it does what the controller says, and holds the truth about its engines."""

import asyncio
import secrets
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import aiohttp

from fma_ray.config import Config, ModelConfig
from fma_ray.devices import Device
from fma_ray.engines.base import KEEP_ALIVE_S
from fma_ray.errors import FmaError
from fma_ray.launcher.downloads import Downloads
from fma_ray.launcher.engine import EngineHandle
from fma_ray.launcher.logs import Logs
from fma_ray.launcher.messages import Details, HeldEngine, Inventory, LogChunk, Route
from fma_ray.launcher.recipes import Recipes
from fma_ray.launcher.zygotes import Zygotes
from fma_ray.tasks import Tasks, until


class Launcher:
    """Create it inside a running event loop.

    Engines listen on `address`, inherit `env`, and find relative paths from `directory`.
    """

    def __init__(
        self,
        config: Config,
        devices: list[Device],
        *,
        address: str,
        env: Mapping[str, str],
        log_folder: Path,
        directory: Path | None = None,
    ) -> None:
        self._devices = {device.id: device for device in devices}
        self._address = address
        self._reserve = config.budgets.sleeper_gpu_memory
        self._recipes = Recipes(config.engines, devices, env, directory)
        self._zygotes = Zygotes(log_folder / f"fma-{secrets.token_hex(3)}")
        self._downloads = Downloads(self._zygotes)
        self._logs = Logs(log_folder)
        self._locations: dict[str, str] = {}
        self._engines: dict[str, EngineHandle] = {}
        # The controller orders one operation per device, but a new one may not know of the last.
        self._locks = {device.id: asyncio.Lock() for device in devices}
        self._exits: deque[tuple[int, str, str]] = deque(maxlen=1000)
        self._exited = asyncio.Event()
        self._tasks = Tasks()
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S / 2),
            timeout=aiohttp.ClientTimeout(),
        )
        for model in config.models.values():
            self._zygotes.prepare(self._recipes.for_model(model, devices[0]))

    async def inventory(self) -> Inventory:
        """List the engines, once the operations under way have ended."""
        for lock in self._locks.values():
            async with lock:
                pass
        held = [
            HeldEngine(e.route, e.name, e.device.id, e.awake, e.residue_bytes)
            for e in self._engines.values()
        ]
        return Inventory(list(self._devices.values()), held, self._exit_count)

    async def fetch(self, name: str, model: ModelConfig) -> None:
        recipe = self._recipes.for_model(model, next(iter(self._devices.values())))
        log = self._logs.new(name, f"download-{secrets.token_hex(3)}")
        self._locations[name] = await self._downloads.fetch(name, model, recipe, log)

    async def abandon_fetch(self, name: str) -> None:
        self._downloads.abandon(name)

    async def start(
        self, engine_id: str, name: str, model: ModelConfig, device_id: str
    ) -> tuple[Route, str]:
        """Start a fetched model. Return its route, and `warm` or `cold`."""
        device = self._devices[device_id]
        log = self._logs.new(name, engine_id)
        engine = EngineHandle(engine_id, name, model, device, log, self._session, self._address)
        self._engines[engine_id] = engine
        recipe = self._recipes.for_model(model, device)
        try:
            async with self._locks[device_id]:
                how = await engine.start(
                    self._zygotes, recipe, self._locations[name], self._reserve
                )
        except BaseException:
            await self._remove(engine)
            raise
        self._tasks.spawn(self._watch(engine))
        return engine.route, how

    async def sleep(self, engine_id: str, tickets: int = 0, grace_s: float = 0) -> int:
        """Drain and sleep. Return the bytes that the engine still holds on its GPU."""
        engine = self._engine(engine_id)
        async with self._locks[engine.device.id]:
            await engine.drain(tickets, grace_s)
            await engine.sleep()
        return engine.residue_bytes

    async def wake(self, engine_id: str) -> None:
        engine = self._engine(engine_id)
        async with self._locks[engine.device.id]:
            await engine.wake()

    async def stop(self, engine_id: str, tickets: int = 0, grace_s: float = 0) -> None:
        if not (engine := self._engines.get(engine_id)):
            return
        engine.abort_start()
        async with self._locks[engine.device.id]:
            if engine.awake:
                with suppress(FmaError):
                    await engine.drain(tickets, grace_s)
            await self._remove(engine)

    async def exits(self, after: int) -> list[tuple[int, str, str]]:
        """Wait for engines to end by themselves. Return each one's number, its id, and why."""
        await until(self._exited, lambda: self._exit_count > after)
        return [entry for entry in self._exits if entry[0] > after]

    async def details(self) -> Details:
        engines = dict(self._engines)
        found = await asyncio.gather(*(engine.detail() for engine in engines.values()))
        by_id = dict(zip(engines, found, strict=True))
        return Details(by_id, dict(self._downloads.progress), self._zygotes.notes)

    async def logs(self, name: str, offsets: Mapping[str, int]) -> list[LogChunk]:
        return self._logs.read(name, offsets)

    async def close(self) -> None:
        """End every process now, without draining."""
        for engine in self._engines.values():
            engine.abort_start()
        await asyncio.gather(*map(self._remove, list(self._engines.values())))
        await self._zygotes.close()
        await self._tasks.cancel()
        await self._session.close()

    @property
    def _exit_count(self) -> int:
        return self._exits[-1][0] if self._exits else 0

    def _engine(self, engine_id: str) -> EngineHandle:
        if engine_id not in self._engines:
            raise FmaError("engine_failed", f"The engine {engine_id} has ended.")
        return self._engines[engine_id]

    async def _remove(self, engine: EngineHandle) -> None:
        await engine.end()
        self._engines.pop(engine.route.engine, None)

    async def _watch(self, engine: EngineHandle) -> None:
        assert engine.process is not None
        ending = await asyncio.shield(engine.process.ended)
        self._engines.pop(engine.route.engine, None)
        if not engine.expected_to_end:
            self._exits.append((self._exit_count + 1, engine.route.engine, engine.obituary(ending)))
            self._exited.set()
