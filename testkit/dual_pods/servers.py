"""Runs fma-ray with its bridge against a test namespace, either in this process or on Ray."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import httpx

from fma_ray import devices
from fma_ray.config import Config
from fma_ray.controller.controller import Controller
from fma_ray.controller.record import ControllerRecord
from fma_ray.errors import FmaError, UnreachableError
from fma_ray.gateway.app import Gateway
from fma_ray.gateway.auth import Access
from fma_ray.launcher.launcher import Launcher
from fma_ray.state.keys import DirectoryKeyStore
from fma_ray.state.request_log.store import FileLogStore
from fma_ray.tasks import Tasks
from k8s_bridge.bridge import Bridge
from testkit.dual_pods.namespace import Namespace
from testkit.processes import INSTANT, Program, environment, serving


class InProcessServer:
    """The real controller, gateway, launchers and bridge in one event loop, without Ray.

    Engines are real processes. The bridge and the controller can be killed and restarted as Ray
    would do it, while the launchers and their engines keep running. With a `state` directory, it
    has named keys and a request log.
    """

    def __init__(
        self,
        directory: Path,
        config: Config,
        identity: str,
        cluster: str | None,
        state: Path | None = None,
        admin_token: str | None = None,
    ) -> None:
        self.config = config
        self.launchers: dict[str, Any] = {}  # By node: a Launcher, or a double for one.
        self.saved_record: ControllerRecord | None = None
        self._directory = directory
        self._identity = identity
        self._cluster = cluster
        self._state = state
        self._is_restarting = False
        self._bridge_tasks = Tasks()
        self._controller_tasks = Tasks()  # These die with the controller.
        self._launcher_calls: set[asyncio.Task[Any]] = set()
        self._start_controller()
        self.controller_proxy = _MethodProxy(self._call_controller)
        self._gateway = Gateway(
            self.controller_proxy,
            self.controller_proxy,
            config.names(),
            Access.from_env({}, insecure=True, local_token=admin_token),
            request_log=_MethodProxy(self._call_request_log) if state else None,
        )
        transport = httpx.ASGITransport(self._gateway)
        self.http = httpx.AsyncClient(transport=transport, base_url="http://gateway", timeout=60)

    def add_launcher(
        self,
        node: str,
        gpus: int = 2,
        *,
        borrowed: bool = True,
        group: str = "",
        launcher: Any = None,
    ) -> None:
        """Attach `launcher` for a node, or else a new one whose GPUs are CPU slots."""
        env = environment(
            FMA_NODE_NAME=node, FMA_BORROWED_GPUS=str(borrowed), RAY_NODE_TYPE_NAME=group
        )
        self.launchers[node] = launcher or Launcher(
            self.config,
            devices.cpu_slots(gpus, node),
            address="127.0.0.1",
            env=env,
            log_directory=self._directory,
            directory=self._directory,
        )
        self.controller.launchers.expect(set(self.launchers))
        self._attach(node)

    def start_bridge(self) -> None:
        self.bridge = Bridge(self.config, self.controller_proxy, self._identity, self._cluster)
        self._bridge_tasks.spawn(self.bridge.run())

    async def kill_bridge(self) -> None:
        await self._bridge_tasks.cancel()

    async def restart_controller(self) -> None:
        """Kill the controller without any clean-up, and start another from its saved record."""
        self._is_restarting = True
        await self.controller.detach()
        await self._controller_tasks.cancel()
        self._start_controller()
        self._is_restarting = False

    async def save(self, record: ControllerRecord) -> None:
        """Act as the controller's store. The record passes through JSON, as it does on Ray."""
        self.saved_record = ControllerRecord.model_validate_json(record.model_dump_json())

    async def ask(self, model: str, **fields: Any) -> httpx.Response:
        """Request a completion through the gateway, once the launchers have attached."""
        await self.controller.launchers.wait_for_all()
        return await self.http.post("/v1/completions", json={"model": model, **fields})

    async def engine_pids(self) -> dict[str, int]:
        """Return the process id of each engine that the launchers have, by the engine's id."""
        pids: dict[str, int] = {}
        for launcher in self.launchers.values():
            details = await launcher.details()
            pids |= {engine_id: engine.pid for engine_id, engine in details.engines.items()}
        return pids

    async def close(self) -> None:
        await self.kill_bridge()
        await self._gateway.close()
        await self.controller.close()
        await self._controller_tasks.cancel()
        for call in self._launcher_calls:
            call.cancel()
        await asyncio.gather(*self._launcher_calls, return_exceptions=True)

    def _start_controller(self) -> None:
        self.controller = Controller(
            self.config,
            self.saved_record,
            store=self,
            key_store=DirectoryKeyStore(self._state) if self._state else None,
            log_store=FileLogStore(self._state, self.config.request_log) if self._state else None,
        )
        self.controller.launchers.expect(set(self.launchers))
        for node in self.launchers:
            self._attach(node)

    def _attach(self, node: str) -> None:
        launcher = self.launchers[node]

        async def call_launcher(method: str, *arguments: Any) -> Any:
            # As with Ray, the call runs to its end even if its caller has died.
            call = asyncio.create_task(getattr(launcher, method)(*arguments))
            self._launcher_calls.add(call)
            return await asyncio.shield(call)

        self._controller_tasks.spawn(
            self.controller.attach(node, node, _MethodProxy(call_launcher))
        )

    async def _call_request_log(self, method: str, *arguments: Any) -> Any:
        return await getattr(self.controller.request_log, method)(*arguments)

    async def _call_controller(self, method: str, *arguments: Any) -> Any:
        """Call the current controller. As with Ray, the call fails if that one dies meanwhile."""

        async def call() -> Any:
            apis = (self.controller.routing, self.controller.admin, self.controller.bridge)
            api = next(api for api in apis if hasattr(api, method))
            try:
                return await getattr(api, method)(*arguments)
            except FmaError as error:  # If it were raised here, `Tasks` would log it as a defect.
                return error

        if self._is_restarting:  # A long poll would wait on the old controller forever.
            raise UnreachableError("The controller is down.")
        task = self._controller_tasks.spawn(call())
        await asyncio.wait([task])
        if task.cancelled():
            raise UnreachableError("The controller is down.")
        result = task.result()
        if isinstance(result, FmaError):
            raise result
        return result


class _MethodProxy:
    """Stands in for a Ray actor's handle, by turning `proxy.name(...)` into `call("name", ...)`."""

    def __init__(self, call: Callable[..., Awaitable[Any]]) -> None:
        self._call = call

    def __getattr__(self, method: str) -> Any:
        async def call(*arguments: Any) -> Any:
            return await self._call(method, *arguments)

        return call


@asynccontextmanager
async def in_process_server(
    space: Namespace,
    directory: Path,
    *,
    identity: str = "one",
    cluster: str | None = None,
    kubernetes: Mapping[str, Any] | None = None,
    state: Path | None = None,
    admin_token: str | None = None,
    **sections: Any,
) -> AsyncIterator[InProcessServer]:
    """Run a server that has no launcher yet. `kubernetes` and `sections` go into its config."""
    settings = {**space.bridge_settings, "engine": INSTANT, **(kubernetes or {})}
    config = Config.model_validate({"kubernetes": settings, **sections})
    server = InProcessServer(directory, config, identity, cluster, state, admin_token)
    try:
        server.start_bridge()
        yield server
    finally:
        await server.close()


@asynccontextmanager
async def ray_server(
    space: Namespace, directory: Path, node: str, **settings: Any
) -> AsyncIterator[Program]:
    """Run `fma serve` on a Ray of its own, with a launcher that borrows the node's two GPUs."""
    env = environment(FMA_NODE_NAME=node, FMA_BORROWED_GPUS="true")
    config = {"kubernetes": space.bridge_settings | settings}
    server = serving(directory, config, "--cpu-devices", "2", env=env)
    # Starting and stopping block, and the kubelet double needs this event loop in the meantime.
    program = await asyncio.to_thread(server.__enter__)
    try:
        yield program
    finally:
        await asyncio.to_thread(server.__exit__, None, None, None)
