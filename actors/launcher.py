"""The launcher actor: a Launcher on the devices that Ray has given it."""

import logging
import os
from dataclasses import replace
from pathlib import Path

import ray

from actors import tuning
from actors.remote import log_to_dashboard
from actors.signs import Signs, device_names
from fma_ray import devices
from fma_ray.capacity.launcher_plan import LauncherPlan, worker_portion
from fma_ray.cluster.local import USER_HOME_VARIABLE
from fma_ray.config import Config
from fma_ray.errors import FmaError
from fma_ray.launcher.launcher import Launcher
from fma_ray.protocol.launcher import LauncherDetails, NodeInfo

logger = logging.getLogger("fma_ray.actors")


class LauncherActor(Launcher):
    def __init__(self, plan: LauncherPlan, config: Config, directory: Path | None) -> None:
        log_to_dashboard()
        tuning.collect_rarely()
        node_info = NodeInfo.from_env(os.environ)
        self._gpu_problems: list[str] = []
        if plan.gpus:
            survey = devices.discover_gpus(
                [str(gpu) for gpu in ray.get_gpu_ids()], min(plan.gpus, 1)
            )
            held, self._gpu_problems = survey.gpus, survey.problems
            if not held:
                raise FmaError("no_device", " ".join(survey.problems))
            # Ray counts a worker's fraction of a GPU as a whole one.
            parts = (gpu.portion * worker_portion(os.environ, gpu.memory_bytes) for gpu in held)
            held = [replace(g, portion=round(p, 6)) for g, p in zip(held, parts, strict=True)]
        else:
            # Borrowed devices have the same names in every Ray cluster that sees them.
            held = devices.cpu_slots(
                plan.cpu_slots, node_info.node if node_info.borrowed else plan.node[-6:]
            )
        node = next(node for node in ray.nodes() if node["NodeID"] == plan.node)
        # Under KubeRay, the host's name is the Pod's.
        place = node_info.node or node["NodeManagerHostname"]
        part = f"{held[0].portion:.0%} of " if held[0].portion < 1 else ""
        self._summary = f"fma-ray launcher on {place}: {part}{device_names(held)} ({held[0].name})"
        super().__init__(
            config,
            held,
            address=node["NodeManagerAddress"],
            env=_users_environment(),
            # Beside Ray's own logs, where its dashboard finds them.
            log_folder=Path(node["RayletSocketName"]).parents[1] / "logs",
            directory=directory,
        )
        logger.info("It holds %s.", ", ".join(f"{device_names([d])} ({d.id})" for d in held))
        logger.info("Each engine writes to fma-MODEL-ENGINE.log, under Logs for this node.")
        self._signs = Signs()
        myself = ray.get_runtime_context().current_actor
        self._tasks.spawn(self._signs.follow(lambda: self._engines.values(), myself.sign))

    async def details(self) -> LauncherDetails:
        details = await super().details()
        return replace(details, notes=[*self._gpu_problems, *details.notes])

    async def sign(self, text: str) -> None:
        await self._signs.hold(text)

    def __repr__(self) -> str:
        return getattr(self, "_summary", "launcher")


def _users_environment() -> dict[str, str]:
    """This process's variables, less what was changed for Ray's sake."""
    env = dict(os.environ)
    if env.get("OMP_NUM_THREADS") == "1":  # Ray's default for an actor that holds no CPU.
        del env["OMP_NUM_THREADS"]
    if home := env.get(USER_HOME_VARIABLE):
        env["HOME"] = home
    return env
