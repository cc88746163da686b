"""The launcher actor holds a Launcher for the devices that Ray has given it."""

import logging
import os
from dataclasses import replace
from pathlib import Path

import ray

from actors import memory_tuning
from actors.actor_calls import delegates
from actors.dashboard import DashboardTasks, device_names, log_to_dashboard
from fma_ray import devices
from fma_ray.capacity.launcher_plan import LauncherPlan, worker_portion
from fma_ray.cluster import ray_internals
from fma_ray.cluster.local import USER_HOME_VARIABLE
from fma_ray.config import Config
from fma_ray.errors import FmaError
from fma_ray.launcher.launcher import Launcher
from fma_ray.protocol.launcher import LauncherApi, NodeInfo
from fma_ray.protocol.shares import Device
from fma_ray.tasks import Tasks

logger = logging.getLogger("fma_ray.actors")


@delegates(LauncherApi, to="_launcher")
class LauncherActor:
    """Serves LauncherApi to the controller. `directory` is where relative paths start."""

    _description = "launcher"  # Ray may ask for it after the constructor has failed.

    def __init__(self, plan: LauncherPlan, config: Config, directory: Path | None) -> None:
        log_to_dashboard()
        memory_tuning.collect_garbage_rarely()
        node_info = NodeInfo.from_env(os.environ)
        held, problems = _assigned_gpus(plan) if plan.gpus else (_cpu_slots(plan, node_info), [])
        node = next(node for node in ray.nodes() if node["NodeID"] == plan.node)
        # Under KubeRay, Ray's host name is that of the Pod rather than of the node.
        self._description = _describe(node_info.node or node["NodeManagerHostname"], held)
        launcher = Launcher(
            config,
            held,
            address=node["NodeManagerAddress"],
            env=_users_environment(),
            log_directory=ray_internals.log_directory(node),
            directory=directory,
            notes=problems,
        )
        self._launcher: LauncherApi = launcher
        listed = ", ".join(f"{device_names([device])} ({device.id})" for device in held)
        logger.info("This launcher holds %s.", listed)
        logger.info("Each engine writes to fma-MODEL-ENGINE.log, under Logs for this node.")
        self._dashboard_tasks = DashboardTasks()
        self._tasks = Tasks()
        show_engine = ray.get_runtime_context().current_actor.show_engine
        self._tasks.spawn(self._dashboard_tasks.run(launcher.engine_summaries, show_engine))

    async def show_engine(self, task_name: str) -> None:
        """Run as the task that stands for one engine in the dashboard. See DashboardTasks."""
        await self._dashboard_tasks.hold(task_name)

    def __repr__(self) -> str:
        return self._description


def _assigned_gpus(plan: LauncherPlan) -> tuple[list[Device], list[str]]:
    """Return the usable GPUs among those that Ray has assigned, and what is wrong with the rest."""
    found = devices.discover_gpus([str(gpu) for gpu in ray.get_gpu_ids()], min(plan.gpus, 1))
    if not found.gpus:
        raise FmaError("no_device", " ".join(found.problems))
    return [_within_workers_portion(gpu) for gpu in found.gpus], found.problems


def _within_workers_portion(gpu: Device) -> Device:
    """Correct for Ray, which counts a worker Pod's portion of a GPU as a whole one."""
    portion = gpu.portion * worker_portion(os.environ, gpu.memory_bytes)
    return replace(gpu, portion=round(portion, 6))


def _cpu_slots(plan: LauncherPlan, node_info: NodeInfo) -> list[Device]:
    # Borrowed devices must have the same ids in every Ray cluster that sees them.
    node = node_info.node if node_info.borrowed else plan.node[-6:]
    return devices.cpu_slots(plan.cpu_slots, node)


def _describe(node_name: str, held: list[Device]) -> str:
    first = held[0]
    portion = f"{first.portion:.0%} of " if first.portion < 1 else ""
    return f"fma-ray launcher on {node_name}: {portion}{device_names(held)} ({first.name})"


def _users_environment() -> dict[str, str]:
    """Return this process's variables, without the changes that were made for Ray's sake."""
    env = dict(os.environ)
    if env.get("OMP_NUM_THREADS") == "1":  # Ray sets this for an actor that holds no CPU.
        del env["OMP_NUM_THREADS"]
    if home := env.get(USER_HOME_VARIABLE):
        env["HOME"] = home
    return env
