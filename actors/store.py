"""This module is the controller's RecordStore on Ray.

The record goes to Ray's key-value store, for a controller that restarts within the same cluster.
Its models also go to the state directory, if there is one, for the next run of `fma serve`.
"""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from pydantic import BaseModel
from ray.exceptions import RayError, RayTaskError

from fma_ray.cluster import ray_internals
from fma_ray.config import Config
from fma_ray.controller.record import ControllerRecord
from fma_ray.errors import FmaError
from fma_ray.protocol.adapters import PinsByModel
from fma_ray.protocol.revision import WeightsId
from fma_ray.state import applied

_REMOTE_SAVE_TIMEOUT_S = 60.0


class StateDirectory(BaseModel):
    """The state directory of `fma serve`, whose node need not be the controller's."""

    path: Path
    node: str = ""  # Ray's id for the node that has it. By default, the controller's own.
    weights: dict[str, WeightsId] = {}  # The weights that the last run served, by model.
    adapters: PinsByModel = {}  # Likewise for each model's adapters.

    async def save(self, record: ControllerRecord) -> None:
        """Write the record's models and weights there."""
        models = record.config.models
        await self.call(applied.save, self.path, models, record.weights, record.adapters)

    async def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Run a function on the directory's node: in a thread, or else in a Ray task."""
        if self.node in ("", ray.get_runtime_context().get_node_id()):
            return await asyncio.to_thread(function, *arguments)
        task: Any = ray.remote(num_cpus=0, max_calls=1)(function)
        saving = task.options(label_selector={"ray.io/node-id": self.node}).remote(*arguments)
        try:
            return await asyncio.wait_for(saving, _REMOTE_SAVE_TIMEOUT_S)
        except (RayError, TimeoutError) as error:
            ray.cancel(saving)
            if isinstance(error, RayTaskError) and isinstance(error.cause, FmaError):
                raise error.cause from None
            message = "The state cannot be saved: the node of `fma serve` does not answer."
            raise FmaError("unavailable", message, detail=str(error)) from None


class RayStore:
    """Keeps the controller's record under `key`. `loaded` is the record to start from."""

    def __init__(self, key: str, config: Config, state: StateDirectory | None) -> None:
        self._key = key
        self._state = state
        if text := ray_internals.kv_get(key):
            self.loaded = ControllerRecord.model_validate_json(text)
        elif state:
            self.loaded = ControllerRecord.initial(config, state.weights, state.adapters)
        else:
            self.loaded = ControllerRecord.initial(config)
        self._in_state_directory = (
            self.loaded.config.models,
            self.loaded.weights,
            self.loaded.adapters,
        )

    async def save(self, record: ControllerRecord) -> None:
        # The disk comes first: if that fails, so does the apply, and nothing has changed.
        for_state_directory = (record.config.models, record.weights, record.adapters)
        if self._state and for_state_directory != self._in_state_directory:
            await self._state.save(record)
            self._in_state_directory = for_state_directory
        await asyncio.to_thread(ray_internals.kv_put, self._key, record.model_dump_json())
