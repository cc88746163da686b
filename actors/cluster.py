"""This module creates fma-ray's detached actors, and gives the controller its view of Ray."""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import ray
from ray.autoscaler.sdk import request_resources

from actors.actor_calls import ActorClient
from actors.gateway import GatewayActor, GatewaySettings
from actors.launcher import LauncherActor
from fma_ray.capacity.gateway_plan import PORT_LABEL
from fma_ray.capacity.launcher_plan import ClusterNode, LauncherPlan
from fma_ray.cluster.names import CONTROLLER_NAME, GATEWAY_PREFIX, LAUNCHER_PREFIX, NAMESPACE
from fma_ray.cluster.ray_internals import HEAD_RESOURCE
from fma_ray.config import Config
from fma_ray.protocol.launcher import LauncherApi
from fma_ray.protocol.node_gateway import NodeGatewayApi

# Asking for a sliver of the head's own resource is what places an actor on the head.
ON_HEAD = {HEAD_RESOURCE: 0.001}
# Every waiting request is an open call, and Ray would hold back those beyond 1,000.
_MAX_CONCURRENT_CALLS = 100_000


class RayCluster:
    """Lists Ray's nodes, runs launcher actors on them, and talks to Ray's autoscaler.

    `directory` is where the config's relative paths start. Ray's calls block, so each runs in a
    thread.
    """

    def __init__(self, directory: Path | None) -> None:
        self._directory = directory

    async def live_nodes(self) -> list[ClusterNode]:
        return [
            ClusterNode(
                id=node["NodeID"],
                name=node["NodeManagerHostname"],
                cpus=node["Resources"].get("CPU", 0),
                gpus=node["Resources"].get("GPU", 0),
                is_head=HEAD_RESOURCE in node["Resources"],
                group=node["Labels"].get("ray.io/node-group", ""),
                gateway_port=node["Labels"].get(PORT_LABEL),
            )
            for node in await asyncio.to_thread(ray.nodes)
            if node["Alive"]
        ]

    async def request_gpus(self, bundles: list[int]) -> None:
        await asyncio.to_thread(request_resources, bundles=[{"GPU": gpus} for gpus in bundles])

    async def start_launcher(self, plan: LauncherPlan, config: Config) -> LauncherApi:
        options = {
            "name": LAUNCHER_PREFIX + plan.id,
            "num_gpus": plan.gpus,
            "label_selector": {"ray.io/node-id": plan.node},
        }
        handle = await asyncio.to_thread(
            _get_or_create, LauncherActor, options, plan, config, self._directory
        )
        return cast(LauncherApi, ActorClient(handle, "The launcher"))

    async def kill_launcher(self, launcher_id: str) -> None:
        await asyncio.to_thread(_kill, LAUNCHER_PREFIX + launcher_id)


class RayGateways:
    """Runs gateway actors on Ray's nodes. It is the controller's GatewayRunner."""

    def __init__(self, settings: GatewaySettings) -> None:
        self.serve_node = settings.serve_node
        self._settings = settings

    async def start_gateway(self, node: str, port: int, config: Config) -> NodeGatewayApi:
        options = {"name": GATEWAY_PREFIX + node, "label_selector": {"ray.io/node-id": node}}
        controller = await asyncio.to_thread(ray.get_actor, CONTROLLER_NAME, NAMESPACE)
        arguments = (controller, self._settings, port, config.names(), config.cors_origins)
        handle = await asyncio.to_thread(_get_or_create, GatewayActor, options, *arguments)
        return cast(NodeGatewayApi, ActorClient(handle, "Its actor"))

    async def kill_gateway(self, node: str) -> None:
        await asyncio.to_thread(_kill, GATEWAY_PREFIX + node)


def _kill(name: str) -> None:
    with suppress(ValueError):  # There is no such actor.
        ray.kill(ray.get_actor(name, NAMESPACE))


def get_or_create_on_head(actor_class: type, name: str, *arguments: object) -> Any:
    """Return the handle of an actor on the head, which Ray restarts whenever it dies."""
    options = {"name": name, "resources": ON_HEAD, "max_restarts": -1, "max_task_retries": -1}
    return _get_or_create(actor_class, options, *arguments)


def _get_or_create(actor_class: type, options: dict[str, Any], *arguments: object) -> Any:
    """Return the handle of a named actor that outlives the process which created it."""
    remote_class: Any = ray.remote(actor_class)
    return remote_class.options(
        namespace=NAMESPACE,
        lifetime="detached",
        get_if_exists=True,
        num_cpus=0,
        max_concurrency=_MAX_CONCURRENT_CALLS,
        # Otherwise every poll for routes or for the status would be reported to Ray's head.
        enable_task_events=False,
        **options,
    ).remote(*arguments)
