"""The cluster that faults are injected into. Every process that it finds was started here."""

import asyncio
import re
import secrets
import sqlite3
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from pathlib import Path
from typing import TypeVar

import httpx
import msgspec
import openai
import psutil

from fma_ray import Client, FmaError
from fma_ray.records.log_api import MAX_LIMIT, RequestPage
from fma_ray.records.record import RequestRecord, UsageTotal
from fma_ray.state.request_log.database import FILE_NAME
from fma_ray.status import EngineStatus, Status
from testkit.chaos.accounts import LOSS_WINDOW_S
from testkit.doubles import sharing
from testkit.processes import INSTANT, LAUNCHER_TITLE, ROOT, Program, alive, title_of, wait_for
from testkit.ray_cluster import Ray

PINNED = "pinned"
PAUSING = [f"m{number}" for number in range(4)]
# These are one group. The weights of each, and of each adapter, are the text of its own name.
SHARING = [f"tuned-{number}" for number in range(3)]
ADAPTERS = {"adapter-0": "tuned-0", "adapter-1": "tuned-1"}  # Each with its base.
SWITCHING = [*PAUSING, "draining", "cutting-off", *SHARING]
HANG_TIMEOUT_S = 3
_DEVICES_PER_NODE = 2
_MODEL = {"model": "none", "engine": INSTANT, "args": "--child", "hang_timeout": HANG_TIMEOUT_S}
_MODEL |= {"max_wait": 1, "start_timeout": 10}
_PAUSING_MODEL = _MODEL | {"args": "--child --pausable"}
# The traffic keeps more models busy than there are devices, so this note is no sign of a fault.
_SHORTAGE_NOTE = re.compile(r"\d+ more GPUs? (is|are) needed")
_OURS = re.compile(rf"processes/boot\.py|^cat$|{LAUNCHER_TITLE}|^ray::(Controller|ServeReplica)")

T = TypeVar("T")


async def eventually(condition: Callable[[], Awaitable[T | None]], timeout_s: float = 150) -> T:
    """Poll `condition`, and return its first true value."""
    async with asyncio.timeout(timeout_s):
        while not (value := await condition()):
            await asyncio.sleep(0.1)
    return value


def _write_config(directory: Path) -> dict[str, object]:
    """Write the checkpoints and the adapters, and return the config that serves them."""
    models = {
        PINNED: _MODEL | {"replicas": {"min": 1}},
        **dict.fromkeys(PAUSING, _PAUSING_MODEL),
        "draining": _MODEL,
        "cutting-off": _MODEL | {"drain_timeout": 5},
        **{name: _PAUSING_MODEL | sharing.write_model(directory / name, name) for name in SHARING},
    }
    for name, base in ADAPTERS.items():
        models[base]["adapters"] = {name: sharing.write_adapter(directory / name, name)}
    return {
        "models": models,
        "launchers": {"cpu_devices": _DEVICES_PER_NODE},
        # No sleeper is evicted, so only a fault ends an engine.
        "budgets": {"spare_copies": False, "sleepers_per_gpu": len(SWITCHING)},
    }


class ChaosCluster:
    """A Ray head and one worker, with fma-ray serving instant engines on CPU slots."""

    head: Program
    worker: Program
    server: Program

    def __init__(self, ray: Ray, directory: Path) -> None:
        self._ray, self._directory = ray, directory
        self._stack, self._worker_stack = ExitStack(), ExitStack()
        self._seen: set[psutil.Process] = set()

    def start(self) -> None:
        # Ray must not give up a frozen node, however long the other takes to serve its models.
        env = self._node_env("head") | {"RAY_health_check_timeout_ms": "120000"}
        self.head = self._stack.enter_context(self._ray.head(**env))
        self._stack.push(self._worker_stack)
        self.replace_worker()
        config = _write_config(self._directory)
        state = f"--state-dir={self._directory / 'state'}"
        self.server = self._stack.enter_context(
            self._ray.serving(self._directory, config, state, **sharing.SERVE_ENV)
        )
        self.url = self.server.url
        self._client = self._stack.enter_context(Client(self.url))

    def replace_worker(self) -> None:
        self._worker_stack.close()
        self.worker = self._worker_stack.enter_context(
            self._ray.worker(gpus=0, gateway_port=None, **self._node_env("worker"))
        )

    def stop_serving(self) -> list[psutil.Process]:
        """Stop `fma serve`, and return any of our processes from the whole run that remain."""
        self.processes()
        self.server.process.terminate()
        self.server.process.wait(120)
        deadline_s = time.monotonic() + 60
        while left := [process for process in self._seen if _OURS.search(title_of(process))]:
            if time.monotonic() > deadline_s:
                break
            time.sleep(0.1)
        return left

    def close(self) -> None:
        for process in filter(alive, self._seen):  # A stopped process cannot handle SIGTERM.
            with suppress(psutil.NoSuchProcess):
                process.resume()
        self._stack.close()

    def processes(self, title: str = "", node: Program | None = None) -> list[psutil.Process]:
        """Return the live processes whose command line matches `title`, on `node` or on both."""
        trees = [program.tree() for program in ([node] if node else [self.head, self.worker])]
        self._seen.update(*trees)
        return [p for tree in trees for p in tree if alive(p) and re.search(title, title_of(p))]

    @property
    def overcommits(self) -> int:
        """How often an engine woke with no device free. Each locks a file while it is awake."""
        return len(list(self._directory.glob("*/overbooked-*")))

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

    def wait_for_delivery(self) -> float:
        """Wait until the log has a request that was sent within LOSS_WINDOW_S. Return the time.

        Records come in order, so the log then has all that ended earlier. This reads the log's
        file, because a query would have the gateway deliver at once.
        """
        with closing(sqlite3.connect(self._directory / "state" / FILE_NAME, timeout=60)) as log:

            def delivered_in_time() -> float | None:
                sent, name = time.time(), secrets.token_hex(8)
                url, headers = f"{self.url}/v1/completions", {"x-request-id": name}
                httpx.post(url, json={"model": PINNED}, headers=headers, timeout=60, verify=False)
                query = "SELECT 1 FROM requests WHERE id = ?"
                wait_for(lambda: log.execute(query, [name]).fetchall())
                return now if (now := time.time()) <= sent + LOSS_WINDOW_S else None

            delivered = wait_for(delivered_in_time, 120)
        assert delivered is not None
        return delivered

    def request_log(self) -> tuple[list[RequestRecord], list[UsageTotal]]:
        """Return every record, and the totals by model."""
        self.wait_for_delivery()  # A query waits only briefly for a gateway that is slow.
        records: list[RequestRecord] = []
        cursor = "0"
        with httpx.Client(base_url=f"{self.url}/fma/v1", timeout=60) as http:
            while True:
                answer = http.get("requests", params={"after": cursor, "limit": MAX_LIMIT})
                page = msgspec.json.decode(answer.raise_for_status().content, type=RequestPage)
                if not page.requests:
                    return records, self._client.usage(by="model")
                records += page.requests
                cursor = page.cursor

    async def ask_with_retries(self, model: str, **fields: object) -> None:
        """Send a request with OpenAI's client, which retries unless it is told not to."""
        async with openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key="none") as client:
            with suppress(openai.APIStatusError):
                await client.completions.create(model=model, prompt="", extra_body=fields)

    async def engines(self, *states: str) -> list[EngineStatus]:
        status = await eventually(self.status)
        found = (engine for launcher in status.launchers for engine in launcher.engines)
        pids = {process.pid for process in self.processes()}  # The status may not know of an exit.
        return [engine for engine in found if engine.pid in pids and engine.state in states]

    async def wait_healthy(self) -> Status:
        """Wait for both launchers, and for the pinned model."""

        async def is_healthy() -> Status | None:
            status = await self.status()
            if not status or len(status.launchers) != 2 or status.models[0].state != "awake":
                return None
            return status if all(map(_SHORTAGE_NOTE.match, status.notes)) else None

        return await eventually(is_healthy)

    def _node_env(self, node: str) -> dict[str, str]:
        """Make the files that stand for a node's devices, and return the node's variables."""
        (self._directory / node).mkdir(exist_ok=True)
        for number in range(_DEVICES_PER_NODE):
            (self._directory / node / f"device-{number}").touch()
        return {
            "INSTANT_DEVICES": str(self._directory / node),
            "PYTHONPATH": f"{ROOT}/testkit/chaos/site:{ROOT}",
        }


@asynccontextmanager
async def chaos_cluster(directory: Path) -> AsyncIterator[ChaosCluster]:
    with tempfile.TemporaryDirectory() as short:  # For the sake of Ray's socket paths.
        running = ChaosCluster(Ray(Path(short)), directory)
        try:
            await asyncio.to_thread(running.start)
            await running.wait_healthy()
            yield running
        finally:
            await asyncio.to_thread(running.close)
