"""The gateway actor holds the gateway of a node other than the one that has Serve's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ray

from actors import memory_tuning
from actors.actor_calls import ActorClient, delegates
from actors.dashboard import log_to_dashboard
from fma_ray import ports
from fma_ray.errors import FmaError
from fma_ray.gateway.app import Gateway
from fma_ray.gateway.auth import Access
from fma_ray.gateway.server import GatewayServer
from fma_ray.processes.watchdog import kill_when_frozen
from fma_ray.protocol.node_gateway import NodeGatewayApi
from fma_ray.protocol.routing import Target
from fma_ray.tasks import Tasks


@dataclass(frozen=True, kw_only=True)
class GatewaySettings:
    """What the nodes' gateways take over from Serve's."""

    host: str
    access: Access  # It holds only digests, so no worker stores a key.
    serve_node: str | None


def new_gateway(
    controller: Any, names: Mapping[str, Target], access: Access, cors_origins: list[str]
) -> Gateway:
    """Return a gateway for this process's node. The one actor serves all the APIs that it calls."""
    node = ray.get_runtime_context().get_node_id()
    return Gateway(
        controller,
        controller,
        names,
        access,
        cors_origins,
        controller,
        node=node,
        drain_api=controller,
    )


@delegates(NodeGatewayApi, to="_server")
class GatewayActor:
    """Serves clients on `port`, and NodeGatewayApi to the controller."""

    _description = "gateway"  # Ray may ask for it after the constructor has failed.

    def __init__(
        self,
        controller: Any,
        settings: GatewaySettings,
        port: int,
        names: Mapping[str, Target],
        cors_origins: list[str],
    ) -> None:
        log_to_dashboard()
        memory_tuning.collect_garbage_rarely()
        memory_tuning.keep_freed_buffers()
        address = ports.address(settings.host, port)
        self._description = f"fma-ray gateway on {address}"
        try:
            listener = ports.listen(settings.host, port)
        except OSError as error:
            cause, _, _ = str(error.strerror).partition(" (")
            raise FmaError("unavailable", f"It cannot listen on {address}: {cause}.") from None
        client = ActorClient(controller, "The controller")
        gateway = new_gateway(client, names, settings.access, cors_origins)
        self._server = GatewayServer(gateway, listener)
        self._tasks = Tasks()
        self._tasks.spawn(kill_when_frozen())

    def __repr__(self) -> str:
        return self._description
