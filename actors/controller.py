"""The controller actor holds the cluster's one Controller, on Ray's head."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray

from actors import memory_tuning, user_home
from actors.actor_calls import ActorClient, delegates
from actors.bridge import BridgeActor
from actors.cluster import RayCluster, RayGateways, get_or_create_on_head
from actors.dashboard import log_to_dashboard
from actors.gateway import GatewaySettings
from actors.request_log import open_log_store
from actors.store import RayStore, StateDirectory
from fma_ray.cluster.names import BRIDGE_NAME, CONTROLLER_NAME, NAMESPACE
from fma_ray.config import Config
from fma_ray.controller.controller import Controller
from fma_ray.controller.helm import HelmApi
from fma_ray.controller.keys import KeyStore
from fma_ray.errors import FmaError
from fma_ray.processes.watchdog import kill_when_frozen
from fma_ray.protocol.bridge import BridgeApi
from fma_ray.protocol.config_file import ConfigFileApi
from fma_ray.protocol.drain import DrainApi
from fma_ray.protocol.gateway import AdminApi, RoutingApi
from fma_ray.records.log_api import RequestLogApi
from fma_ray.state.key_secret import KeySecret
from fma_ray.state.keys import DirectoryKeyStore
from fma_ray.tasks import Tasks

_BRIDGE_HANDOVER_TIMEOUT_S = 10.0


@delegates(RoutingApi, to="_controller.routing")
@delegates(AdminApi, to="_controller.admin")
@delegates(RequestLogApi, to="_controller.request_log")
@delegates(DrainApi, to="_controller.drains")
@delegates(BridgeApi, to="_controller.bridge")
@delegates(ConfigFileApi, to="_controller.config_file")
@delegates(HelmApi, to="_controller.helm")
class ControllerActor:
    """Serves the controller's APIs, and starts the bridge actor if the config asks for one."""

    def __init__(
        self,
        config: Config,
        directory: Path | None,
        state: StateDirectory | None,
        gateways: GatewaySettings | None,
        managed_by_helm: bool,
    ) -> None:
        log_to_dashboard()
        user_home.restore()
        memory_tuning.collect_garbage_rarely()
        # An actor keeps its id when Ray restarts it, and no later actor has the same id.
        identity = f"fma-{ray.get_runtime_context().get_actor_id()}"
        store = RayStore(identity, config, state)
        self._controller = Controller(
            config,
            store.loaded,
            store=store,
            key_store=_key_store(state),
            log_store=open_log_store(config.request_log, state),
            cluster=RayCluster(directory),
            gateway_runner=RayGateways(gateways) if gateways else None,
            managed_by_helm=managed_by_helm,
        )
        self._tasks = Tasks()
        self._tasks.spawn(kill_when_frozen())
        self._bridge = None
        if config.kubernetes:
            handle = get_or_create_on_head(BridgeActor, BRIDGE_NAME, config, directory, identity)
            self._bridge = ActorClient(handle, "The bridge")

    async def wind_down(self) -> float:
        return await self._controller.wind_down()

    async def node_gateway_requests(self) -> int:
        return await self._controller.gateways.active_requests()

    async def close(self) -> None:
        """End every engine."""
        if self._bridge:  # It goes first, or it would see the engines end and delete requesters.
            with suppress(FmaError, TimeoutError):
                await asyncio.wait_for(self._bridge.close(), _BRIDGE_HANDOVER_TIMEOUT_S)
        await self._controller.close()
        await self._tasks.cancel()

    def __repr__(self) -> str:
        return "fma-ray controller"


def _key_store(state: StateDirectory | None) -> KeyStore | None:
    return DirectoryKeyStore(state.path, state.call) if state else KeySecret.from_env(os.environ)


def get_or_create_controller(
    config: Config,
    directory: Path | None = None,
    state: StateDirectory | None = None,
    *,
    gateways: GatewaySettings | None = None,
    managed_by_helm: bool = False,
) -> Any:
    """Return a client of the controller actor. The arguments count only if there is none yet."""
    arguments = (config, directory, state, gateways, managed_by_helm)
    handle = get_or_create_on_head(ControllerActor, CONTROLLER_NAME, *arguments)
    return ActorClient(handle, "The controller")


async def find_controller() -> Any:
    """Return a client of the controller actor, or None if there is no such actor."""
    try:
        handle = await asyncio.to_thread(ray.get_actor, CONTROLLER_NAME, NAMESPACE)
    except ValueError:
        return None
    return ActorClient(handle, "The controller")


def start_controller(arguments: dict[str, Any]) -> None:
    """Start the controller from the application's `arguments`, without waiting for the gateway.

    `fma serve` calls this before it starts Serve, so that engines load in the meantime.
    """
    config = Config.model_validate(arguments["config"])
    get_or_create_controller(config, arguments["directory"], StateDirectory(**arguments["state"]))
