"""An instant engine that takes all the GPU memory that it may, in the books of the NVML double."""

import os
from pathlib import Path

from tests.doubles.instant import InstantEngine
from tests.doubles.nvml.pynvml import TOTAL

PATH = "tests.doubles.ledger:LedgerEngine"
CONTEXT = 2**30


class LedgerEngine(InstantEngine):
    def __init__(self, spec):
        super().__init__(spec)
        if (disturbance := Path(os.environ["GPU_LEDGER"], "disturb")).exists():
            disturbance.unlink()
            raise AssertionError("Error in memory profiling. Initial free memory 1 GiB")
        print("Available KV cache memory: 4.01 GiB")  # These two are vLLM's words.
        self.hold(spec.memory_fraction)

    async def sleep(self):
        await super().sleep()
        self.hold(0)

    async def wake(self):
        await super().wake()
        self.hold(self.spec.memory_fraction)

    def hold(self, fraction):
        entry = Path(os.environ["GPU_LEDGER"], str(os.getpid()))
        entry.write_text(str(CONTEXT + int(fraction * TOTAL)))
