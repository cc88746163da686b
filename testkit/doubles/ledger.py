"""An instant engine that takes all the GPU memory that it may, as the NVML double shows it."""

import os
import time
from pathlib import Path

from fma_ray.engines.driver import EngineDriver
from fma_ray.engines.vllm.driver import CACHE_SIZE_TEXT, DISTURBED_TEXT, VllmDriver
from fma_ray.engines.vllm.flags import CACHE_SIZE_FLAG
from testkit.doubles.instant import InstantEngine
from testkit.doubles.nvml.pynvml import TOTAL

PATH = "testkit.doubles.ledger:LedgerEngine"
CONTEXT = 2**30


def wait_while_exists(name):
    print(f"It is at the step {name}.")
    while Path(os.environ["GPU_LEDGER"], name).exists():
        time.sleep(0.005)


def write_entry(entry, size_bytes):
    """Replace a process's entry in one step, because the launcher may read it at any moment."""
    draft = entry.with_name(f"draft-{entry.name}")
    draft.write_text(str(size_bytes))
    draft.replace(entry)


def record(allocated_bytes):
    """Have the double of NVML list this process with so much memory, and a CUDA context."""
    write_entry(Path(os.environ["GPU_LEDGER"], str(os.getpid())), CONTEXT + allocated_bytes)


class LedgerDriver(EngineDriver):
    """Reads a start's log as vLLM's driver does."""

    was_disturbed, measured_args = VllmDriver.was_disturbed, VllmDriver.measured_args
    has_profiled = VllmDriver.has_profiled


class LedgerEngine(InstantEngine):
    """Records its GPU memory in $GPU_LEDGER as it starts, sleeps and wakes.

    Its start waits for as long as that directory has a file `before-profiling`, and then for as
    long as it has a file `after-profiling`.
    """

    def __init__(self, spec):
        super().__init__(spec)
        if (disturbance := Path(os.environ["GPU_LEDGER"], "disturb")).exists():
            disturbance.unlink()
            raise AssertionError(DISTURBED_TEXT)
        self.hold(0)
        wait_while_exists("before-profiling")
        freed_bytes = self.let_neighbour_change()
        if CACHE_SIZE_FLAG not in spec.args:
            print(f"{CACHE_SIZE_TEXT}4.01 GiB")
        wait_while_exists("after-profiling")
        self.hold(spec.memory_fraction + freed_bytes / TOTAL)

    def let_neighbour_change(self):
        """Resize another process's memory as the file `neighbour` says. Return the bytes freed."""
        if not (order := Path(os.environ["GPU_LEDGER"], "neighbour")).exists():
            return 0
        pid, size = order.read_text().split()
        order.unlink()
        freed = int((entry := order.with_name(pid)).read_text()) - int(size)
        write_entry(entry, size)
        return freed  # vLLM would count it as room of its own.

    async def sleep(self):
        await super().sleep()
        self.hold(0)

    async def wake(self):
        await super().wake()
        self.hold(self.spec.memory_fraction)

    def hold(self, fraction):
        record(int(fraction * TOTAL))
