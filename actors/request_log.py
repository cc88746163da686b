"""This module chooses where the request log's files are, and which process writes them.

Normally that is a thread of the controller. Only a state directory on another node needs an actor.
"""

import os
from pathlib import Path
from typing import Any, cast

import ray

from actors.actor_calls import ActorClient, delegates
from actors.store import StateDirectory
from fma_ray.cluster import ray_internals
from fma_ray.config.schema import RequestLog
from fma_ray.records.log_api import LogStore
from fma_ray.state.directory import STATE_DIR_VARIABLE
from fma_ray.state.request_log.store import FileLogStore


@delegates(LogStore, to="_store")
class RequestLogActor:
    """Holds the log's files on the node of `fma serve`, and ends with the controller."""

    def __init__(self, directory: Path, settings: RequestLog) -> None:
        self._store = FileLogStore(directory, settings)

    def __repr__(self) -> str:
        return "fma-ray request log"


def open_log_store(settings: RequestLog, state: StateDirectory | None) -> LogStore | None:
    """Return the store for this process's controller, or None if the log is off."""
    if not settings.enabled:
        return None
    own_node = ray.get_runtime_context().get_node_id()
    if state is None:
        return FileLogStore(_directory_without_fma_serve(own_node), settings)
    if state.node in ("", own_node):
        return FileLogStore(state.path, settings)
    remote_class: Any = ray.remote(RequestLogActor)
    handle = remote_class.options(
        num_cpus=0,
        label_selector={"ray.io/node-id": state.node},
        max_restarts=-1,
        max_task_retries=-1,
        enable_task_events=False,
    ).remote(state.path, settings)
    return cast(LogStore, ActorClient(handle, "The request log"))


def _directory_without_fma_serve(node_id: str) -> Path:
    """Return the directory that the chart names, or else one that lasts as long as Ray's head."""
    if named := os.environ.get(STATE_DIR_VARIABLE):
        return Path(named)
    node = next(node for node in ray.nodes() if node["NodeID"] == node_id)
    return ray_internals.log_directory(node).with_name("fma-ray")
