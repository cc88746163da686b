"""Stand-ins for launchers, Ray and the store, so that a real controller runs with no process."""

import asyncio
from dataclasses import replace

from fma_ray.config import Config
from fma_ray.controller.record import ControllerRecord
from fma_ray.protocol.launcher import FileInspection, ModelCheckResult, NodeInfo
from fma_ray.protocol.revision import WeightsId
from testkit.doubles.launcher import FakeLauncher
from testkit.stack import eventually


def config_of(*names, **sections):
    """Return a config with one model from the hub for each name."""
    return Config.model_validate({"models": {name: f"org/{name}" for name in names}, **sections})


async def until(condition):
    """Wait for a plain function to return something true, and return that."""

    async def check():
        return condition()

    return await eventually(check)


class FakeLauncher(FakeLauncher):
    """A launcher with one device of its own, which accepts every model and can be made to hang."""

    def __init__(self, node="node"):
        super().__init__(node, 1)
        self.inspections = 0
        self.file_problem = ""
        self.hangs = False
        self.may_start = asyncio.Event()
        self.may_start.set()

    async def inventory(self):
        return replace(await super().inventory(), node_info=NodeInfo())

    async def inspect(self, models):
        self.inspections += 1
        weights = None if self.file_problem else WeightsId()
        return dict.fromkeys(models, FileInspection(weights=weights, problem=self.file_problem))

    async def check(self, checks):
        return dict.fromkeys(checks, ModelCheckResult())

    async def start(self, *arguments):
        await self.may_start.wait()
        return await super().start(*arguments)

    async def stats(self, version):
        await asyncio.sleep(3600 if self.hangs else 0.01)
        return version, []


class FakeCluster:
    """Has the given nodes, and records what the controller asks of it."""

    def __init__(self, *nodes):
        self.nodes = list(nodes)
        self.running = {}  # By the launcher's id.
        self.killed = []
        self.gpu_requests = []
        self.start_error = None

    async def live_nodes(self):
        return list(self.nodes)

    async def start_launcher(self, plan, config):
        if self.start_error:
            raise self.start_error
        return self.running.setdefault(plan.id, FakeLauncher(plan.node))

    async def kill_launcher(self, launcher_id):
        self.killed.append(launcher_id)
        self.running.pop(launcher_id, None)

    async def request_gpus(self, bundles):
        self.gpu_requests.append(bundles)


class MemoryStore:
    """Keeps the last record, after a trip through JSON as on Ray."""

    record = None

    async def save(self, record):
        self.record = ControllerRecord.model_validate_json(record.model_dump_json())
