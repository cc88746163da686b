"""Time a bare copy from pinned memory to a device, which is the baseline for a switch on a GPU.

`python -m benchmarks.bare_copy BYTES DEVICE` prints the median in seconds. It needs only torch.
"""

import sys
import time
from collections.abc import Callable
from statistics import median

import torch


class BareCopy:
    """A buffer in pinned memory, and one of the same size on a device."""

    def __init__(self, size_bytes: int, device: str) -> None:
        self._device = device
        self._source = torch.zeros(size_bytes, dtype=torch.uint8, pin_memory=device == "cuda")
        self._target = torch.empty_like(self._source, device=device)

    def seconds(self) -> float:
        return timed(lambda: self._target.copy_(self._source, non_blocking=True), self._device)


def timed(step: Callable[[], object], device: str) -> float:
    """Return the seconds until `step` has returned and the device has done its work."""
    began_s = time.perf_counter()
    step()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - began_s


if __name__ == "__main__":
    copy = BareCopy(int(sys.argv[1]), sys.argv[2])
    print(median(copy.seconds() for _ in range(9)))
