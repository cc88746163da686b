"""GPU memory arithmetic: what an engine may take, what it kept, and whether it can wake."""

from collections.abc import Sequence
from dataclasses import dataclass

from fma_ray.devices import Device, Memory
from fma_ray.errors import FmaError
from fma_ray.units import format_bytes

# Allowance for a CUDA context, which neither vLLM's memory flag nor torch's limit counts.
CONTEXT_BYTES = 2**30
_LEAST_RESIDUE_BYTES = CONTEXT_BYTES // 2
_USEFUL_BYTES = 2**28


def reserve_bytes(device: Device, reserve: float) -> int:
    """The part of a launcher's portion that is set aside for the sleepers' residue."""
    return int(device.memory_bytes * device.portion * reserve)


def memory_fraction(device: Device, reserve: float, free_bytes: int) -> float:
    """The part of the whole card that a new engine may allocate."""
    share = int(device.memory_bytes * device.portion) - reserve_bytes(device, reserve)
    usable = min(share, free_bytes) - CONTEXT_BYTES
    if usable < _USEFUL_BYTES:
        raise FmaError(
            "engine_start_failed",
            f"too little memory on GPU {device.index}: {format_bytes(free_bytes)} is free, the "
            f"share is {format_bytes(share)}, and an engine needs "
            f"{format_bytes(CONTEXT_BYTES + _USEFUL_BYTES)} at the least",
        )
    return usable / device.memory_bytes


@dataclass(frozen=True)
class Footprint:
    """An engine's GPU memory. Where NVML does not know its processes, the card's change counts."""

    awake_bytes: int
    residue_bytes: int | None = None
    is_estimate: bool = False

    @classmethod
    def after_start(cls, before: Memory, after: Memory, pids: Sequence[int]) -> "Footprint":
        held = after.held_by(pids)
        taken = max(0, before.free_bytes - after.free_bytes)
        return cls(taken if held is None else held, is_estimate=held is None)

    def after_sleep(self, before: Memory, after: Memory, pids: Sequence[int]) -> "Footprint":
        # Under load an engine grows beyond what it took to start, and it will again.
        if (held := after.held_by(pids)) is not None:
            return Footprint(max(self.awake_bytes, before.held_by(pids) or 0), held)
        # That growth is freed too, so the difference alone may come out as nothing at all.
        left = self.awake_bytes - max(0, after.free_bytes - before.free_bytes)
        return Footprint(self.awake_bytes, max(left, _LEAST_RESIDUE_BYTES), is_estimate=True)

    def check_wake(self, device: Device, free_bytes: int) -> None:
        """A wake that runs out of memory halfway leaves the engine broken, so look first."""
        needed = self.awake_bytes - (self.residue_bytes or 0)
        if needed > free_bytes and not self.is_estimate:
            raise FmaError(
                "engine_failed",
                f"too little memory on GPU {device.index}: {format_bytes(free_bytes)} is free, "
                f"and it needs {format_bytes(needed)}",
            )
