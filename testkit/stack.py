"""This module runs a real launcher, controller and gateway in one event loop, without Ray.

Engines are real processes, and requests reach the gateway over loopback.
"""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx
import uvicorn

from fma_ray import devices, ports
from fma_ray.config import Config
from fma_ray.controller.controller import Controller
from fma_ray.gateway.app import Gateway
from fma_ray.gateway.auth import Access
from fma_ray.gateway.request_id import with_request_id
from fma_ray.gateway.server import cancel_when_client_leaves
from fma_ray.launcher.launcher import Launcher
from fma_ray.state.keys import DirectoryKeyStore
from fma_ray.state.request_log.store import FileLogStore
from testkit.processes import INSTANT, environment

TOKEN = "local-admin-token"
ADMIN = {"authorization": f"Bearer {TOKEN}"}


def instant(**fields):
    """Return the config of a model on the instant engine, which has no weights to load."""
    return {"model": "none", "engine": INSTANT, **fields}


async def eventually(condition, timeout_s=60):
    """Poll the async function `condition` until it returns something true, and return that."""
    async with asyncio.timeout(timeout_s):
        while not (value := await condition()):
            await asyncio.sleep(0.01)
    return value


@dataclass(kw_only=True)
class Stack:
    """The running parts, with shorthands for what tests ask of them."""

    directory: Path
    config: Config
    launcher: Launcher
    controller: Controller
    http: httpx.AsyncClient
    attached: asyncio.Task  # The controller's call of `attach`.

    async def ask(self, model, **fields):
        """Send a completion request through the gateway, and return the response."""
        return await self.http.post("/v1/completions", json={"model": model, **fields})

    async def engines(self):
        """Return an engine's status for each model that has one."""
        status = await self.controller.admin.status()
        return {e.model: e for launcher in status.launchers for e in launcher.engines}

    async def states(self):
        """Return each model's state."""
        return {model.name: model.state for model in (await self.controller.admin.status()).models}

    async def until(self, model, **expected):
        """Wait until the status of the model's engine has the `expected` fields, and return it."""

        async def matches():
            engine = (await self.engines()).get(model)
            if engine and all(getattr(engine, key) == value for key, value in expected.items()):
                return engine
            return None

        return await eventually(matches)

    async def ready(self):
        """Wait until the launcher has reported and preloading is over."""

        async def is_ready():
            return (await self.controller.admin.status()).ready

        await eventually(is_ready)

    async def restart_controller(self):
        """Replace the controller by one that knows only the config and what the launcher says."""
        await self.controller.detach()
        self.attached.cancel()
        await asyncio.wait([self.attached])
        self.controller, self.attached = _start_controller(
            self.directory, self.config, self.launcher
        )

    async def reasons(self, model, kind):
        """Return the reasons of the model's events of one kind, oldest first."""
        return [e.reason for e in await self.controller.admin.events(0, model) if e.kind == kind]

    async def apply(self, models, dry_run=False, **sections):
        """Apply a config through the gateway, and return the response."""
        body = {"config": {"models": models, **sections}, "dry_run": dry_run}
        return await self.http.post("/fma/v1/apply", json=body, headers=ADMIN)

    async def log(self, model):
        return (await self.http.get("/fma/v1/logs", params={"model": model})).json()["text"]


class _Forwarder:
    """Passes each call to the object that `find` returns, as a restartable actor's handle does."""

    def __init__(self, find):
        self._find = find

    def __getattr__(self, name):
        return getattr(self._find(), name)


def _start_controller(directory, config, launcher, store=None):
    state, log = directory / "state", config.request_log
    controller = Controller(
        config,
        store=store,
        key_store=DirectoryKeyStore(state),
        log_store=FileLogStore(state, log) if log.enabled else None,
    )
    controller.launchers.expect({"launcher"})
    return controller, asyncio.create_task(controller.attach("launcher", "node", launcher))


async def _stop_at_once(server, serving):
    """End uvicorn and its requests, without the pauses of its own shutdown."""
    for listening in server.servers:
        listening.close()
    for connection in list(server.server_state.connections):
        connection.transport.abort()
    tasks = [serving, *server.server_state.tasks]
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


@asynccontextmanager
async def stack(directory, models, *, held=None, env=None, keys=None, store=None, **sections):
    """Serve a config of `models` and further `sections` for the duration of the block.

    `held` are the launcher's devices, by default one CPU slot. `env` adds to the engines'
    variables, `keys` are the gateway's, and `store` is the controller's RecordStore.
    """
    config = Config.model_validate({"models": models, **sections})
    launcher = Launcher(
        config,
        held or devices.cpu_slots(1, "test"),
        address="127.0.0.1",
        env=environment(**env or {}),
        log_directory=directory,
        directory=directory,
    )
    controller, attached = _start_controller(directory, config, launcher, store)
    listener = ports.listen("127.0.0.1")
    url = ports.http_url(*listener.getsockname())
    limits = httpx.Limits(max_connections=None)
    running = Stack(
        directory=directory,
        config=config,
        launcher=launcher,
        controller=controller,
        http=httpx.AsyncClient(base_url=url, timeout=120, limits=limits, verify=False),
        attached=attached,
    )
    gateway = Gateway(
        _Forwarder(lambda: running.controller.routing),
        _Forwarder(lambda: running.controller.admin),
        config.names(),
        Access.from_env(keys or {}, local_token=TOKEN),
        request_log=_Forwarder(lambda: running.controller.request_log),
    )
    settings = uvicorn.Config(
        with_request_id(partial(cancel_when_client_leaves, gateway)),
        interface="asgi3",
        lifespan="off",
        log_level="warning",
        # With uvicorn's 5 s, it could close a connection just as a client sends on it again.
        timeout_keep_alive=3600,
    )
    server = uvicorn.Server(settings)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        async with running.http:
            await running.http.get("/health")
            yield running
    finally:
        await _stop_at_once(server, serving)
        await running.controller.close()
        await gateway.close()
        running.attached.cancel()
        await asyncio.wait([running.attached])
