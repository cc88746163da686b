"""A cluster of several Pods in one event loop: real launchers, gateways, hooks and a controller.

It stands in for Ray alone, by listing the nodes and by repeating the calls that a controller's
restart breaks off.
"""

import asyncio
import json
import os
import sys
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import httpx

from fma_ray import devices, ports
from fma_ray.capacity.launcher_plan import ClusterNode
from fma_ray.config import Config
from fma_ray.controller.controller import Controller
from fma_ray.controller.record import ControllerRecord
from fma_ray.gateway.app import Gateway
from fma_ray.gateway.auth import Access
from fma_ray.gateway.server import GatewayServer
from fma_ray.launcher.launcher import Launcher
from fma_ray.protocol.drain import DRAINED, SOCKET_VARIABLE
from fma_ray.state.request_log.store import FileLogStore
from testkit.processes import environment
from testkit.stack import TOKEN, eventually

GROUP = "workers"


class Hook:
    """A running `fma prestop`."""

    def __init__(self, process):
        self.process = process

    async def until(self, text):
        """Read its output up to a line that has `text`."""
        async with asyncio.timeout(60):
            while text not in (line := (await self.process.stdout.readline()).decode()):
                assert line, f"The hook has ended without saying {text!r}."

    async def succeeds(self):
        await self.until(DRAINED)
        assert await self.process.wait() == 0


@dataclass(kw_only=True)
class Pod:
    node: ClusterNode
    socket: Path
    server: GatewayServer
    http: httpx.AsyncClient

    async def ask(self, model, **fields):
        return await self.http.post("/v1/completions", json={"model": model, **fields})


class _RestartableActor:
    """Calls one of the controller's services, and calls again if the controller ends meanwhile."""

    def __init__(self, pods, service):
        self._pods = pods
        self._service = service

    def __getattr__(self, name):
        async def call(*args):
            while True:
                await self._pods.controller_is_up.wait()
                method = getattr(getattr(self._pods.controller, self._service), name)
                answer, ended = asyncio.ensure_future(method(*args)), self._pods.controller_ended
                try:
                    await asyncio.wait([answer, ended], return_when=asyncio.FIRST_COMPLETED)
                    if not ended.done():
                        return answer.result()
                finally:
                    answer.cancel()

        return call


class Pods:
    """The Pods by name, of which the first is "head". It is the controller's Cluster and store."""

    def __init__(self, directory, sockets, config):
        self.controller_is_up = asyncio.Event()
        self.record = ControllerRecord.initial(config)
        self._directory = directory
        self._sockets = sockets
        self._config = config
        self._pods = {}
        self._launchers = {}
        self._hooks = []
        self._started = 0

    def __getitem__(self, name):
        return self._pods[name]

    def start_controller(self):
        store = FileLogStore(self._directory / "state", self._config.request_log)
        self.controller_ended = asyncio.Future()
        self.controller = Controller(
            self._config, self.record, store=self, log_store=store, cluster=self
        )
        self.controller_is_up.set()

    async def kill_controller(self):
        self.controller_is_up.clear()
        self.controller_ended.set_result(None)
        await self.controller.detach()

    def add(self, name):
        """Start a Pod, or its container again. Either way, it is a new node to Ray."""
        self._started += 1
        is_head = name == "head"
        node = ClusterNode(
            id=f"{self._started:06}",
            name=name,
            cpus=0 if is_head else 1,
            gpus=0,
            is_head=is_head,
            group="" if is_head else GROUP,
        )
        socket, listener = self._sockets / name, ports.listen("127.0.0.1")
        routing, admin, log, drains = (
            _RestartableActor(self, service)
            for service in ("routing", "admin", "request_log", "drains")
        )
        access = Access.from_env({}, local_token=TOKEN)
        with patch.dict(os.environ, {SOCKET_VARIABLE: str(socket)}):
            gateway = Gateway(
                routing, admin, self._config.names(), access, (), log, node.id, drains
            )
        url = ports.http_url(*listener.getsockname())
        limits = httpx.Limits(max_keepalive_connections=0)
        http = httpx.AsyncClient(base_url=url, timeout=120, limits=limits, verify=False)
        server = GatewayServer(gateway, listener)
        self._pods[name] = Pod(node=node, socket=socket, server=server, http=http)

    async def remove(self, name):
        pod = self._pods.pop(name)
        await pod.http.aclose()
        await pod.server.stop()
        for plan in [plan for plan in self._launchers if plan.node == pod.node.id]:
            await self.kill_launcher(plan.id)

    async def hook(self, name, *flags):
        command = [sys.executable, "-m", "fma_ray", "prestop", *flags]
        env = environment(**{SOCKET_VARIABLE: str(self[name].socket)})
        process = await asyncio.create_subprocess_exec(
            *command, env=env, stdout=asyncio.subprocess.PIPE
        )
        self._hooks.append(process)
        return Hook(process)

    async def status(self):
        return await self.controller.admin.status()

    async def until(self, model, **expected):
        """Wait for an engine of the model that has these fields, and return its Pod's name."""

        async def find():
            names = {pod.node.id: name for name, pod in self._pods.items()}
            for launcher in (await self.status()).launchers:
                for engine in launcher.engines:
                    if engine.model == model and expected.items() <= engine.model_dump().items():
                        return names.get(launcher.node)
            return None

        return await eventually(find)

    async def until_waiting(self, model):
        async def is_waiting():
            return any(each.name == model and each.waiting for each in (await self.status()).models)

        await eventually(is_waiting)

    async def events(self, kind):
        events = await self.controller.admin.events(0, None)
        return [event.model or event.reason for event in events if event.kind == kind]

    async def close(self):
        for process in self._hooks:
            with suppress(ProcessLookupError):
                process.kill()
            await process.communicate()
        if not self.controller_is_up.is_set():
            self.start_controller()
        await asyncio.gather(*map(self.remove, list(self._pods)))
        await self.controller.close()

    # What the controller calls

    async def save(self, record):
        self.record = ControllerRecord.model_validate(json.loads(record.model_dump_json()))

    async def live_nodes(self):
        return [pod.node for pod in self._pods.values()]

    async def start_launcher(self, plan, config):
        if plan not in self._launchers:
            self._launchers[plan] = Launcher(
                config,
                devices.cpu_slots(plan.cpu_slots, plan.node),
                address="127.0.0.1",
                env=environment(),
                log_directory=self._directory,
                directory=self._directory,
            )
        return self._launchers[plan]

    async def kill_launcher(self, launcher_id):
        for plan in [plan for plan in self._launchers if plan.id == launcher_id]:
            await self._launchers.pop(plan).close()


@asynccontextmanager
async def cluster(directory, models, workers):
    """Serve `models` on a head and these workers, each with one CPU slot, as the chart would."""
    config = Config.model_validate({"models": models, "budgets": {"spare_copies": False}})
    with TemporaryDirectory() as sockets:  # A socket's path has to be short.
        pods = Pods(directory, Path(sockets), config)
        pods.record.expected_workers = {GROUP: len(workers)}
        names = ("head", *workers)
        for name in names:
            pods.add(name)
        pods.start_controller()

        async def is_ready():
            return (await pods.status()).ready and all(pods[name].socket.exists() for name in names)

        try:
            await eventually(is_ready)
            yield pods
        finally:
            await pods.close()
