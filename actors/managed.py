"""Under the Helm chart, the Serve config owns the models, and a deployment of its own brings them.

They are not the application's arguments, since a change to those restarts the gateway. Nor does the
gateway apply them: Serve reports a refused change only by stopping the replica that refused it.
"""

import asyncio
import logging
import time
from typing import Any

import ray
from pydantic import BaseModel, ConfigDict

from actors.controller import ControllerActor, get_or_create_controller
from actors.remote import Remote
from fma_ray.cluster.names import CONTROLLER_NAME, NAMESPACE
from fma_ray.config import Config
from fma_ray.config.loader import from_text
from fma_ray.errors import FmaError
from fma_ray.status import Change, Status

logger = logging.getLogger("fma_ray.actors")

_POLL_S = 0.2


class Order(BaseModel):
    model_config = ConfigDict(extra="forbid")

    config: str  # As in a file, so that its scalars are read as typed.
    await_workers: int = 0  # A new cluster is not ready until this many have launchers.
    attempt: int = 0  # Serve passes on only what has changed.


class ModelsDeployment:
    async def reconfigure(self, user_config: dict[str, Any]) -> None:
        order = Order.model_validate(user_config)
        controller: Any
        if handle := await _find_controller():
            controller = Remote(handle, "The controller")
            await controller.follow(order)
        else:
            handle = get_or_create_controller(
                from_text(order.config), None, None, ManagedController
            )
            controller = Remote(handle, "The controller")
            await controller.begin(order)


class ManagedController(ControllerActor):
    _refused: tuple[Order, FmaError] | None = None
    _followed: Order | None = None

    async def apply(self, new: Config, dry_run: bool = False) -> list[Change]:
        message = "Helm owns this server's models. Change its values, and run `helm upgrade`."
        raise FmaError("forbidden", message)

    async def follow(self, order: Order) -> None:
        # Its replica has restarted, or Helm has rolled back. Only an upgrade moves weights on.
        if order == self._followed:
            self._refused = None
            await self._rollouts.stop()
            return
        # Serve repeats an order that fails, and each new try would displace a healthy engine.
        if self._refused and self._refused[0] == order:
            raise self._refused[1]
        try:
            changes = await super().apply(await asyncio.to_thread(from_text, order.config))
        except FmaError as error:
            if error.code != "superseded":
                self._refused = (order, error)
                logger.error("Helm's change was refused. `fma status` has the cause.")
            raise
        self._followed, self._refused = order, None
        for change in changes:
            logger.info("%s: %s, by Helm's change.", change.model, change.kind)

    async def begin(self, order: Order) -> None:
        """Wait for the workers and their preloads, while any earlier cluster keeps the traffic."""
        self._followed, count = order, order.await_workers
        while count and (
            len({m.node for m in self.launchers.members.values() if not m.node_info.borrowed})
            < count
            or not self._core.books.surveyed
            or self._core.preloading(time.monotonic())
        ):
            await asyncio.sleep(_POLL_S)

    async def status(self) -> Status:
        status = await super().status()
        if self._refused:
            why = " ".join(str(self._refused[1]).splitlines())
            status.notes.append(f"Helm's last change was refused: {why}")
        return status


async def await_controller() -> Any:
    while not (handle := await _find_controller()):
        await asyncio.sleep(_POLL_S)
    return handle


async def _find_controller() -> Any:
    try:
        return await asyncio.to_thread(ray.get_actor, CONTROLLER_NAME, NAMESPACE)
    except ValueError:
        return None
