"""Saving to the state directory, which is on the node of `fma serve` and not always on the head."""

import asyncio
from pathlib import Path
from typing import Any

import ray
from pydantic import BaseModel
from ray.exceptions import RayError, RayTaskError

from fma_ray.controller.record import Saved
from fma_ray.errors import FmaError
from fma_ray.protocol.revision import WeightsId
from fma_ray.state import applied

_TIMEOUT_S = 60.0


class StateDirectory(BaseModel):
    path: Path
    node: str = ""  # Ray's id for the node that has it. By default, the controller's own.
    weights: dict[str, WeightsId] = {}  # Those to go on with, from the last run.

    async def save(self, saved: Saved) -> None:
        arguments = (self.path, saved.config.models, saved.weights)
        if self.node in ("", ray.get_runtime_context().get_node_id()):
            return await asyncio.to_thread(applied.save, *arguments)
        task: Any = ray.remote(num_cpus=0, max_calls=1)(applied.save)
        done = task.options(label_selector={"ray.io/node-id": self.node}).remote(*arguments)
        try:
            await asyncio.wait_for(done, _TIMEOUT_S)
        except (RayError, TimeoutError) as error:
            ray.cancel(done)
            if isinstance(error, RayTaskError) and isinstance(error.cause, FmaError):
                raise error.cause from None
            message = "The state cannot be saved: the node of `fma serve` does not answer."
            raise FmaError("unavailable", message, detail=str(error)) from None
        return None
