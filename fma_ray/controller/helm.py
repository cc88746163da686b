"""This module follows the Helm chart's config, on a cluster whose models Helm owns.

Ray Serve passes the config on as a deployment's `user_config`. It repeats a config after a failure
and whenever the replica restarts, so the follower remembers what it has applied and refused.
"""

import asyncio
import logging
import time
from dataclasses import dataclass
from typing import Protocol

from pydantic import BaseModel, ConfigDict

from fma_ray.config.loader import from_text
from fma_ray.controller.apply.rollout import Rollouts
from fma_ray.controller.context import Context
from fma_ray.controller.node_gateways import NodeGateways
from fma_ray.controller.workers import ExpectedWorkers
from fma_ray.errors import FmaError

logger = logging.getLogger(__name__)

_READY_POLL_S = 0.2


class UserConfig(BaseModel):
    """The `user_config` that the chart gives the Serve deployment `models`."""

    model_config = ConfigDict(extra="forbid")

    config: str  # The text of a config file, so that its scalars are read as they were typed.
    # The least number of workers in each group. Requests wait for those that are missing.
    expected_workers: dict[str, int] = {}
    await_workers: int = 0  # A new cluster is not ready until this many workers have launchers.
    attempt: int = 0  # Changing this retries the same config. Serve passes on only changes.


class HelmApi(Protocol):
    """The calls that the deployment `models` makes to the controller."""

    async def helm_install(self, wanted: UserConfig) -> None: ...
    async def helm_upgrade(self, wanted: UserConfig) -> None: ...


@dataclass(frozen=True)
class _Refusal:
    user_config: UserConfig
    error: FmaError


class HelmFollower(HelmApi):
    """Applies each config from Helm once, and reports in the status if it was refused."""

    def __init__(
        self, context: Context, rollouts: Rollouts, workers: ExpectedWorkers, gateways: NodeGateways
    ) -> None:
        self._queries = context.queries
        self._launchers = context.launchers
        self._rollouts = rollouts
        self._workers = workers
        self._gateways = gateways
        self._is_installing = False
        self._applied: UserConfig | None = None
        self._refusal: _Refusal | None = None

    @property
    def note(self) -> str | None:
        """Why Helm's last change was refused, on one line, or None if it was not."""
        if not self._refusal:
            return None
        why = " ".join(str(self._refusal.error).splitlines())
        return f"Helm's last change was refused: {why}"

    async def helm_install(self, wanted: UserConfig) -> None:
        """Wait until `await_workers` workers have launchers and gateways, and preloading is over.

        The controller was created from `wanted`, so there is nothing to apply. When this cluster
        replaces another, KubeRay keeps the traffic on the old one until this returns.
        """
        self._applied = wanted
        self._is_installing = True
        self._workers.expect(wanted.expected_workers)
        await self._finish_install(wanted)

    async def helm_upgrade(self, wanted: UserConfig) -> None:
        """Apply `wanted`, or raise why it was refused."""
        # The groups are resized whether or not the models are accepted.
        self._workers.expect(wanted.expected_workers)
        await self._apply(wanted)
        # Serve replaces a replica that is still waiting in `helm_install`, if its config changes.
        await self._finish_install(wanted)

    async def _finish_install(self, wanted: UserConfig) -> None:
        while self._is_installing and not self._is_ready(wanted.await_workers):
            await asyncio.sleep(_READY_POLL_S)
        self._is_installing = False

    async def _apply(self, wanted: UserConfig) -> None:
        if wanted == self._applied:
            # The replica has restarted, or Helm has rolled back. Applying the config again could
            # move models to newer weights, which only a real upgrade may do.
            self._refusal = None
            await self._rollouts.stop()
            return
        if self._refusal and self._refusal.user_config == wanted:
            # Serve repeats a config that fails, and each new try would preempt a healthy engine.
            raise self._refusal.error
        try:
            config = await asyncio.to_thread(from_text, wanted.config, ask_hub=True)
            changes = await self._rollouts.apply(config)
        except FmaError as error:
            if error.code != "superseded":
                self._refusal = _Refusal(wanted, error)
                logger.error("Helm's change was refused. `fma status` has the cause.")
            raise
        self._applied = wanted
        self._refusal = None
        for change in changes:
            logger.info("%s: %s, by Helm's change.", change.model, change.kind)

    def _is_ready(self, workers: int) -> bool:
        return not workers or (
            len({launcher.node for launcher in self._launchers.owned}) >= workers
            and self._gateways.all_listen
            and self._queries.initial_sync_done
            and not self._queries.is_preloading(time.monotonic())
        )
