"""This module makes the actors' logs and each launcher's engines show in Ray's dashboard."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fma_ray.launcher.engine_reports import EngineSummary
from fma_ray.protocol.shares import Device

logger = logging.getLogger("fma_ray.actors")

# The engines are polled, so that a switch does no work for the dashboard. The dashboard's own page
# refreshes this often.
_POLL_INTERVAL_S = 4.0


def log_to_dashboard() -> None:
    """Send our logs to standard error, which the dashboard shows as the actor's log."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    for package in map(logging.getLogger, ("fma_ray", "k8s_bridge")):
        package.addHandler(handler)
        package.setLevel(logging.INFO)


def device_names(devices: Sequence[Device]) -> str:
    """Name devices of one kind for a person, as in "GPU 0, 1"."""
    indexes = ", ".join(str(device.index) for device in devices)
    return f"{devices[0].kind.upper()} {indexes}"


class DashboardTasks:
    """Shows each of a launcher's engines as a running Ray task, such as "qwen: awake on GPU 0".

    The dashboard reads an actor's `__repr__` only once, but it keeps the names of the actor's
    running tasks up to date. So the actor makes one call to itself for each engine. The call is
    named for the engine's state, and stays open for as long as that name is true.
    """

    def __init__(self) -> None:
        self._outdated: dict[str, asyncio.Event] = {}  # By the name of each running task.

    async def run(self, engines: Callable[[], Iterable[EngineSummary]], actor_method: Any) -> None:
        """Keep the tasks up to date. `actor_method` is this actor's method that calls `hold`."""
        while True:
            await asyncio.sleep(_POLL_INTERVAL_S)
            names = {_task_name(engine) for engine in engines()}
            if names == self._outdated.keys():
                continue
            logger.info("Engines: %s.", "; ".join(sorted(names)) or "none")
            for name in self._outdated.keys() - names:
                self._outdated.pop(name).set()
            for name in names - self._outdated.keys():
                self._outdated[name] = asyncio.Event()
                actor_method.options(name=name, enable_task_events=True).remote(name)
                await asyncio.sleep(0)  # A switch then waits for one submission at most.

    async def hold(self, name: str) -> None:
        """Return once the task's name no longer describes an engine."""
        if outdated := self._outdated.get(name):
            await outdated.wait()


def _task_name(engine: EngineSummary) -> str:
    # Ray makes a label for its metrics from a task's name, so the name has no engine id.
    return f"{engine.model}: {engine.state} on {device_names(engine.devices)}"
