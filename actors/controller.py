"""The controller actor: a Controller, and a launcher on every node that has devices."""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import ray
from ray.autoscaler.sdk import request_resources
from ray.experimental import internal_kv

from actors import tuning
from actors.bridge import BridgeActor
from actors.launcher import LauncherActor
from actors.remote import Remote, log_to_dashboard
from actors.state import StateDirectory
from fma_ray.capacity.launcher_plan import (
    ClusterNode,
    LauncherPlan,
    default_cpu_slots,
    plan_launchers,
)
from fma_ray.cluster.names import BRIDGE_NAME, CONTROLLER_NAME, LAUNCHER_PREFIX, NAMESPACE
from fma_ray.config import Config
from fma_ray.controller.controller import Controller
from fma_ray.controller.record import Saved
from fma_ray.errors import FmaError
from fma_ray.processes.watchdog import kill_when_frozen
from fma_ray.protocol.launcher import LauncherApi

logger = logging.getLogger("fma_ray.actors")

HEAD = "node:__internal_head__"

_SURVEY_INTERVAL_S = 1.0
_RETRY_S = 10.0
_HAND_OVER_S = 10.0
# Every waiting request is an open call, and Ray would hold back those beyond 1,000.
_MAX_CALLS = 100_000


def start_controller(arguments: dict[str, Any]) -> None:
    """Start it from the application's `arguments`, so that engines load while Serve starts."""
    config, state = Config.model_validate(arguments["config"]), StateDirectory(**arguments["state"])
    get_or_create_controller(config, arguments["directory"], state, ControllerActor)


def get_or_create_controller(
    config: Config, directory: Path | None, state: StateDirectory | None, kind: type
) -> Any:
    return _detached(kind, _on_the_head(CONTROLLER_NAME), config, directory, state)


class ControllerActor(Controller):
    def __init__(
        self, config: Config, directory: Path | None, state: StateDirectory | None
    ) -> None:
        log_to_dashboard()
        tuning.collect_rarely()
        # An actor keeps its id when it is restarted, and no later one has it.
        self._key = f"fma-{ray.get_runtime_context().get_actor_id()}"
        record = internal_kv._internal_kv_get(self._key, namespace=NAMESPACE)
        first = Saved(config=config, declared={}, claims=[], weights=state.weights if state else {})
        saved = Saved.model_validate_json(record) if record else first
        super().__init__(config, saved)
        self._state, self._in_state = state, (saved.config.models, saved.weights)
        self._tasks.spawn(kill_when_frozen())
        self._directory = directory
        self._keepers: dict[str, asyncio.Task[None]] = {}
        self._asked: list[int] | None = None
        self._tasks.spawn(self._follow_nodes())
        self._bridge = None
        if config.kubernetes:
            options = _on_the_head(BRIDGE_NAME)
            self._bridge = _detached(BridgeActor, options, config, directory, self._key)

    async def close(self) -> None:
        if self._bridge:  # First, so that it hands its requesters on, rather than deleting them.
            with suppress(FmaError, TimeoutError):
                await asyncio.wait_for(Remote(self._bridge, "The bridge").close(), _HAND_OVER_S)
        await super().close()

    def __repr__(self) -> str:
        return "fma-ray controller"

    async def _remember(self, saved: Saved) -> None:
        # The disk comes first: if that fails, so does the apply, and nothing has changed.
        if self._state and self._in_state != (saved.config.models, saved.weights):
            await self._state.save(saved)
            self._in_state = (saved.config.models, saved.weights)
        text = saved.model_dump_json()
        await asyncio.to_thread(internal_kv._internal_kv_put, self._key, text, namespace=NAMESPACE)

    async def _follow_nodes(self) -> None:
        settings = self.roster.config.launchers
        cpu_slots = settings.cpu_devices
        while True:
            try:
                nodes = await asyncio.to_thread(_live_nodes)
            except Exception:
                logger.exception("Ray's head did not list the nodes.")
            else:
                # Settled once, so that losing the last GPU node does not move models to CPUs.
                cpu_slots = default_cpu_slots(nodes) if cpu_slots is None else cpu_slots
                await self._scale(nodes)
                used = [node for node in nodes if node.id not in self.scaling.dormant]
                self._converge([p for n in used for p in plan_launchers(n, settings, cpu_slots)])
            await asyncio.sleep(_SURVEY_INTERVAL_S)

    async def _scale(self, nodes: list[ClusterNode]) -> None:
        gpus = {node.id: int(node.gpus) for node in nodes if node.gpus}
        self.rescale(gpus, keep=[node.id for node in nodes if node.is_head])
        wanted = self.scaling.bundles
        # At first too, since a controller that died may have left a request standing.
        if self.roster.config.autoscaling.enabled and wanted != self._asked:
            try:
                await asyncio.to_thread(request_resources, bundles=[{"GPU": n} for n in wanted])
                self._asked = wanted
            except Exception:
                logger.exception("Ray's autoscaler did not take the request.")

    def _converge(self, plans: list[LauncherPlan]) -> None:
        wanted = {plan.id for plan in plans}
        self.launchers.expect(wanted)
        for gone in self._keepers.keys() - wanted:
            self._keepers.pop(gone).cancel()
            self._tasks.spawn(asyncio.to_thread(_kill_launcher, gone))  # Its node may only be idle.
        for plan in plans:
            if plan.id not in self._keepers:
                self._keepers[plan.id] = self._tasks.spawn(self._keep_running(plan))

    async def _keep_running(self, plan: LauncherPlan) -> None:
        options = {
            "name": LAUNCHER_PREFIX + plan.id,
            "num_gpus": plan.gpus,
            "label_selector": {"ray.io/node-id": plan.node},
        }
        while True:
            arguments = (plan, self.roster.config, self._directory)
            pause_s = _SURVEY_INTERVAL_S
            launcher: Any = None
            try:
                launcher = await asyncio.to_thread(_detached, LauncherActor, options, *arguments)
                await self.attach(
                    plan.id, plan.node, cast(LauncherApi, Remote(launcher, "The launcher"))
                )
                logger.error("The launcher %s was lost.", plan.id)
            except Exception as error:
                logger.error("%s: %s", plan.id, error, exc_info=not isinstance(error, FmaError))
                self.launchers.report(plan.id, str(error))
                pause_s = _RETRY_S
            # One that has only hung still holds its name, its GPUs and its engines.
            with suppress(Exception):
                await asyncio.to_thread(ray.kill, launcher)
            await asyncio.sleep(pause_s)


def _kill_launcher(launcher_id: str) -> None:
    with suppress(ValueError):
        ray.kill(ray.get_actor(LAUNCHER_PREFIX + launcher_id, NAMESPACE))


def _on_the_head(name: str) -> dict[str, Any]:
    restartable = {"max_restarts": -1, "max_task_retries": -1}
    return {"name": name, "resources": {HEAD: 0.001}, **restartable}


def _detached(kind: type, options: dict[str, Any], *arguments: object) -> Any:
    common = {"namespace": NAMESPACE, "lifetime": "detached", "get_if_exists": True, "num_cpus": 0}
    # Otherwise every poll for routes or for the status would be reported to Ray's head.
    tuning = {"max_concurrency": _MAX_CALLS, "enable_task_events": False}
    actor: Any = ray.remote(kind)
    return actor.options(**common, **tuning, **options).remote(*arguments)


def _live_nodes() -> list[ClusterNode]:
    return [
        ClusterNode(
            id=node["NodeID"],
            name=node["NodeManagerHostname"],
            cpus=node["Resources"].get("CPU", 0),
            gpus=node["Resources"].get("GPU", 0),
            is_head=HEAD in node["Resources"],
        )
        for node in ray.nodes()
        if node["Alive"]
    ]
