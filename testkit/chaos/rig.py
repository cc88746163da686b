"""The cluster, and its processes by role. Every one of them was started here."""

import asyncio
import re
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import openai
import psutil

from fma_ray import Client, FmaError
from fma_ray.status import EngineStatus, Status
from testkit.processes import INSTANT, LAUNCHER_TITLE, Program, alive, title_of
from testkit.ray_cluster import Ray

PINNED = "pinned"
TAKING_TURNS = [f"m{number}" for number in range(6)]
HANG_TIMEOUT_S = 3
_DEVICES_PER_NODE = 2
_MODEL = {"model": "none", "engine": INSTANT, "args": "--child", "hang_timeout": HANG_TIMEOUT_S}
_MODEL |= {"max_wait": 1, "drain_timeout": 5, "start_timeout": 10}
_CONFIG = {
    "models": {PINNED: _MODEL | {"replicas": {"min": 1}}} | dict.fromkeys(TAKING_TURNS, _MODEL),
    "launchers": {"cpu_devices": _DEVICES_PER_NODE},
    "budgets": {"spare_copies": False},
}
_OURS = re.compile(rf"processes/boot\.py|^cat$|{LAUNCHER_TITLE}|^ray::(Controller|ServeReplica)")

T = TypeVar("T")


async def eventually(condition: Callable[[], Awaitable[T | None]], timeout_s: float = 150) -> T:
    async with asyncio.timeout(timeout_s):
        while not (value := await condition()):
            await asyncio.sleep(0.1)
    return value


class Rig:
    head: Program
    worker: Program
    server: Program

    def __init__(self, ray: Any, folder: Path) -> None:
        self._ray, self._folder = ray, folder
        self._stack, self._worker_stack = ExitStack(), ExitStack()
        self._seen: set[psutil.Process] = set()

    def start(self) -> None:
        self.head = self._stack.enter_context(self._ray.head(**self._devices("head")))
        self._stack.push(self._worker_stack)
        self.replace_worker()
        self.server = self._stack.enter_context(self._ray.serving(self._folder, _CONFIG))
        self.url = self.server.url
        self._client = self._stack.enter_context(Client(self.url))

    def replace_worker(self) -> None:
        self._worker_stack.close()
        self.worker = self._worker_stack.enter_context(self._ray.worker(**self._devices("worker")))

    def stop_serving(self) -> list[psutil.Process]:
        """Return those of fma-ray's processes, from the whole run, that are left."""
        self.processes()
        self.server.process.terminate()
        self.server.process.wait(120)
        deadline_s = time.monotonic() + 15
        while left := [process for process in self._seen if _OURS.search(title_of(process))]:
            if time.monotonic() > deadline_s:
                break
            time.sleep(0.1)
        return left

    def close(self) -> None:
        for process in filter(alive, self._seen):  # A frozen one would not hear that it is to end.
            with suppress(psutil.NoSuchProcess):
                process.resume()
        self._stack.close()

    def processes(self, title: str = "", node: Program | None = None) -> list[psutil.Process]:
        trees = [program.tree() for program in ([node] if node else [self.head, self.worker])]
        self._seen.update(*trees)
        return [p for tree in trees for p in tree if alive(p) and re.search(title, title_of(p))]

    @property
    def overbookings(self) -> int:
        """By the engines' own account: each locks one of its node's devices while it is awake."""
        return len(list(self._folder.glob("*/overbooked-*")))

    async def status(self) -> Status | None:
        with suppress(FmaError):
            return await asyncio.to_thread(self._client.status)
        return None

    async def stop(self, model: str) -> None:
        await asyncio.to_thread(self._client.stop, model)

    async def failures(self, model: str, since: float) -> int:
        """Count the model's engines that have died since that Unix time."""
        events = await asyncio.to_thread(self._client.events, model)
        return sum(event.kind == "fail" and event.time >= since for event in events)

    async def ask_with_retries(self, model: str, **fields: object) -> None:
        async with openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key="none") as client:
            with suppress(openai.APIStatusError):
                await client.completions.create(model=model, prompt="", extra_body=fields)

    async def engines(self, *states: str) -> list[EngineStatus]:
        status = await eventually(self.status)
        found = (engine for launcher in status.launchers for engine in launcher.engines)
        return [engine for engine in found if engine.pid and engine.state in states]

    async def whole(self) -> Status:
        """Wait for both launchers, and for the pinned model."""

        async def is_whole() -> Status | None:
            status = await self.status()
            up = status and len(status.launchers) == 2 and not status.notes
            return status if status and up and status.models[0].state == "awake" else None

        return await eventually(is_whole)

    def _devices(self, node: str) -> dict[str, str]:
        (self._folder / node).mkdir(exist_ok=True)
        for number in range(_DEVICES_PER_NODE):
            (self._folder / node / f"device-{number}").touch()
        return {"INSTANT_DEVICES": str(self._folder / node)}


@asynccontextmanager
async def rig(folder: Path) -> AsyncIterator[Rig]:
    with tempfile.TemporaryDirectory() as short:  # For the sake of Ray's socket paths.
        running = Rig(Ray(Path(short)), folder)
        try:
            await asyncio.to_thread(running.start)
            await running.whole()
            yield running
        finally:
            await asyncio.to_thread(running.close)
