"""These fixtures run the launcher's GPU code against a double of NVML, with two GPUs of 24 GiB.

tests/gpu has the tests that need a real GPU.
"""

import os

import pytest

from fma_ray import devices
from fma_ray.engines import driver_registry
from testkit.doubles import ledger
from testkit.doubles.nvml import pynvml
from testkit.stack import instant, stack

GIB = 2**30


class FakeNvml:
    """Controls what the double of NVML reports. The double reads it from files in a directory."""

    def __init__(self, directory):
        self._directory = directory

    def list_pids_as(self, mode):
        """List processes under their `own` ids, under `foreign` ones, or keep them `hidden`."""
        (self._directory / mode).touch()

    def set_held(self, pid, gib):
        (self._directory / str(pid)).write_text(str(int(gib * GIB)))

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


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "pynvml", pynvml)
    monkeypatch.setattr(devices, "_initialised", False)
    monkeypatch.setenv("GPU_LEDGER", str(tmp_path))
    return FakeNvml(tmp_path)


@pytest.fixture
def gpu_stack(nvml, tmp_path, monkeypatch):
    """Return a function that opens a stack whose engines hold memory on the double's GPUs."""
    driver = ledger.LedgerDriver(ledger.PATH, ledger.PATH)
    monkeypatch.setitem(driver_registry.BUILT_IN, ledger.PATH, driver)

    def open_stack(names="ab", *, gpus=("0",), portion=1.0, budgets=None, **model_fields):
        models = dict.fromkeys(names, instant(engine=ledger.PATH, **model_fields))
        budgets = {"sleeper_gpu_memory": "10%", **(budgets or {})}
        return stack(tmp_path, models, held=devices.find_gpus(gpus, portion), budgets=budgets)

    return open_stack
