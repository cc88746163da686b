"""The bridge actor: a Bridge, beside the controller on Ray's head."""

import asyncio
import os
from pathlib import Path
from typing import Any

import ray

from actors.remote import Remote, log_to_dashboard
from fma_ray.cluster.local import USER_HOME_VARIABLE
from fma_ray.cluster.names import CONTROLLER_NAME, NAMESPACE
from fma_ray.config import Config


class BridgeActor:
    """`identity` holds the Lease. It stays the same across restarts within one Ray cluster."""

    def __init__(self, config: Config, directory: Path | None, identity: str) -> None:
        from k8s_bridge.bridge import Bridge  # Only this actor needs the `kubernetes` extra.

        log_to_dashboard()
        assert config.kubernetes is not None
        self._namespace = config.kubernetes.namespace
        os.environ["HOME"] = os.environ.get(USER_HOME_VARIABLE) or os.environ.get("HOME", "/")
        controller: Any = Remote(ray.get_actor(CONTROLLER_NAME, NAMESPACE), "The controller")
        cluster = os.environ.get("RAY_CLUSTER_NAME")
        self._bridge = Bridge(config, controller, identity, cluster, directory)
        self._running = asyncio.create_task(self._bridge.run())
        self._running.add_done_callback(_restart)

    async def close(self) -> None:
        await self._bridge.resign()

    def __repr__(self) -> str:
        return f"fma-ray bridge: {getattr(self, '_namespace', '')}"


def _restart(task: asyncio.Task[None]) -> None:
    """It runs for ever, so this is a defect. Ray starts another, which picks up from the Pods."""
    task.print_stack()
    os._exit(1)
