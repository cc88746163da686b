"""These fixtures run a launcher by itself, and against a double of NVML with two GPUs of 24 GiB.

tests/gpu has the tests that need a real GPU.
"""

import os

import pytest

from fma_ray import devices
from fma_ray.config import Config
from fma_ray.engines import driver_registry
from fma_ray.launcher.launcher import Launcher
from fma_ray.protocol.revision import Revision
from testkit.doubles import ledger
from testkit.doubles.nvml import pynvml
from testkit.processes import environment
from testkit.stack import eventually, instant, stack
from testkit.streams import engine_client

GIB = 2**30


class FakeNvml:
    """Controls what the double of NVML reports. The double reads it from files in a directory."""

    def __init__(self, directory):
        self._directory = directory

    def list_pids_as(self, mode):
        """List processes under their `own` ids, under `foreign` ones, or keep them `hidden`."""
        (self._directory / mode).touch()

    def set_held(self, pid, gib):
        ledger.write_entry(self._directory / str(pid), int(gib * GIB))

    def held_bytes(self, pid):
        return int((self._directory / str(pid)).read_text())

    def set_held_by_neighbour(self, gib):
        """Set the memory of a process that is no engine. The test's own process plays it."""
        self.set_held(os.getpid(), gib)

    def resize_neighbour_during_next_start(self, gib):
        (self._directory / "neighbour").write_text(f"{os.getpid()} {gib * GIB}")

    def disturb_next_start(self):
        """Make the next engine fail as vLLM does when a neighbour disturbs its measurement."""
        (self._directory / "disturb").touch()

    def hold_starts(self, step):
        """Keep starts from going on, `before-profiling` or `after-profiling`."""
        (self._directory / step).touch()

    def release_starts(self, step):
        (self._directory / step).unlink()


class LoneLauncher:
    """A launcher with no controller. Each engine has its model's name as its id."""

    def __init__(self, directory, models, held, env):
        budgets = {"sleeper_gpu_memory": "10%"}
        self._config = Config.model_validate({"models": models, "budgets": budgets})
        self._held = held
        self.api = Launcher(
            self._config, held, address="127.0.0.1", env=environment(**env), log_directory=directory
        )
        self.clients = []

    def revision(self, model):
        return Revision(name=model, config=self._config.models[model])

    async def fetch(self, model):
        await self.api.fetch(self.revision(model), None)
        return self.revision(model)

    async def start(self, model):
        """Start the model's engine, and return an HTTP client that calls it as a gateway would."""
        started = await self.start_in(model, self.revision(model).config.share)
        return self.client(started.route)

    async def start_in(self, model, share, planned=None):
        """Start the model's engine in this share of the first devices, and return the outcome."""
        device_ids = [device.id for device in self._held[: share.devices]]
        return await self.api.start(model, await self.fetch(model), device_ids, share, planned)

    async def profiles(self):
        return await self.api.profile(self._config.models)

    def client(self, route):
        self.clients.append(engine_client(route))
        return self.clients[-1]

    async def until_stats(self, model, **expected):
        """Wait until the stats of the model's engine have the `expected` fields. Return them."""

        async def matching():
            _, every = await self.api.stats(0)
            stats = next((each for each in every if each.engine == model), None)
            return stats if stats and expected.items() <= vars(stats).items() else None

        return await eventually(matching)

    async def until_logged(self, model, text):
        async def is_logged():
            return any(text in chunk.text for chunk in await self.api.logs(model, {}))

        await eventually(is_logged)

    def states(self):
        return {each.model: each.state for each in self.api.engine_summaries()}


@pytest.fixture
async def lone_launcher(tmp_path):
    """Return a function that makes a LoneLauncher, by default with a CPU slot."""
    made = []

    def make(models, device=None, *more_devices, **env):
        held = [device, *more_devices] if device else devices.cpu_slots(1, "test")
        made.append(LoneLauncher(tmp_path, models, held, env))
        return made[-1]

    yield make
    for launcher in made:
        await launcher.api.close()
        for client in launcher.clients:
            await client.aclose()


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "pynvml", pynvml)
    monkeypatch.setattr(devices, "_initialised", False)
    monkeypatch.setenv("GPU_LEDGER", str(tmp_path))
    driver = ledger.LedgerDriver(ledger.PATH, ledger.PATH)
    monkeypatch.setitem(driver_registry.BUILT_IN, ledger.PATH, driver)
    return FakeNvml(tmp_path)


@pytest.fixture
def gpu_stack(nvml, tmp_path):
    """Return a function that opens a stack whose engines hold memory on the double's GPUs."""

    def open_stack(names="ab", *, gpus=("0",), portion=1.0, budgets=None, **model_fields):
        models = dict.fromkeys(names, instant(engine=ledger.PATH, **model_fields))
        budgets = {"sleeper_gpu_memory": "10%", **(budgets or {})}
        return stack(tmp_path, models, held=devices.find_gpus(gpus, portion), budgets=budgets)

    return open_stack
