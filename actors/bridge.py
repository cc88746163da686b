"""The bridge actor holds the Kubernetes Bridge, beside the controller on Ray's head."""

import asyncio
import os
from pathlib import Path
from typing import Any

import ray

from actors import user_home
from actors.actor_calls import ActorClient
from actors.dashboard import log_to_dashboard
from fma_ray.cluster.names import CONTROLLER_NAME, NAMESPACE
from fma_ray.config import Config


class BridgeActor:
    """Runs the Bridge for as long as the actor lives.

    `identity` is the name under which it holds the Lease. That stays the same across restarts
    within one Ray cluster.
    """

    _namespace = ""  # Ray may ask for `__repr__` after the constructor has failed.

    def __init__(self, config: Config, directory: Path | None, identity: str) -> None:
        from k8s_bridge.bridge import Bridge  # Only this actor needs the `kubernetes` extra.

        log_to_dashboard()
        assert config.kubernetes is not None
        self._namespace = config.kubernetes.namespace
        user_home.restore()
        controller: Any = ActorClient(ray.get_actor(CONTROLLER_NAME, NAMESPACE), "The controller")
        ray_cluster_name = os.environ.get("RAY_CLUSTER_NAME")
        self._bridge = Bridge(config, controller, identity, ray_cluster_name, directory)
        self._running = asyncio.create_task(self._bridge.run())
        self._running.add_done_callback(_exit_to_be_restarted)

    async def close(self) -> None:
        """Give up the Lease, so that another cluster's bridge can take the requesters over."""
        await self._bridge.resign()

    def __repr__(self) -> str:
        return f"fma-ray bridge: {self._namespace}"


def _exit_to_be_restarted(task: asyncio.Task[None]) -> None:
    """End the process, because `Bridge.run` ends only through a defect.

    Ray then starts another bridge, which reads its state from the Pods.
    """
    task.print_stack()
    os._exit(1)
