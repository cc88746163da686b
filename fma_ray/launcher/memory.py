"""GPU memory arithmetic: what an engine may take, what it kept, and whether it can wake."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fma_ray.devices import Device, Memory
from fma_ray.errors import FmaError
from fma_ray.scheduling.shares import CONTEXT_BYTES, LEAST_SHARE_BYTES, Card, Share
from fma_ray.units import format_bytes

_LEAST_RESIDUE_BYTES = CONTEXT_BYTES // 2
_NOTICEABLE_BYTES = 2**26


def card_of(device: Device, reserve: float) -> Card:
    return Card(device.memory_bytes, device.portion, reserve, device.name)


def memory_fraction(device: Device, reserve: float, share: Share, free_bytes: int) -> float:
    """The part of the whole card that a new engine may allocate."""
    share_bytes = card_of(device, reserve).need(share)
    if min(share_bytes, free_bytes) < LEAST_SHARE_BYTES:
        raise FmaError(
            "engine_start_failed",
            f"too little memory on GPU {device.index}: {format_bytes(free_bytes)} is free, the "
            f"share is {format_bytes(share_bytes)}, and an engine needs "
            f"{format_bytes(LEAST_SHARE_BYTES)} at the least",
        )
    return (min(share_bytes, free_bytes) - CONTEXT_BYTES) / device.memory_bytes


@dataclass(frozen=True)
class Footprint:
    """An engine's GPU memory. Where NVML does not know its processes, the card's change counts."""

    awake_bytes: int
    residue_bytes: int | None = None
    is_estimate: bool = False
    first_residue_bytes: int | None = None  # As NVML gave it. An estimate never condemns anyone.

    @classmethod
    def after_start(cls, before: Memory, after: Memory, pids: Sequence[int]) -> "Footprint":
        held = after.held_by(pids)
        taken = max(0, before.free_bytes - after.free_bytes)
        return cls(taken if held is None else held, is_estimate=held is None)

    @property
    def bloated(self) -> bool:
        first, now = self.first_residue_bytes, self.residue_bytes
        return bool(first and now and now > 2 * first)

    def after_sleep(self, before: Memory, after: Memory, pids: Sequence[int]) -> "Footprint":
        # Under load an engine grows beyond what it took to start, and it will again.
        if (held := after.held_by(pids)) is not None:
            awake_bytes = max(self.awake_bytes, before.held_by(pids) or 0)
            return Footprint(awake_bytes, held, False, self.first_residue_bytes or held)
        # That growth is freed too, so the difference alone may come out as nothing at all.
        left = self.awake_bytes - max(0, after.free_bytes - before.free_bytes)
        return Footprint(self.awake_bytes, max(left, _LEAST_RESIDUE_BYTES), is_estimate=True)

    def while_asleep(self, now: Memory, pids: Sequence[int]) -> "Footprint":
        """Only NVML's own figure counts: a change in the card's memory may be a stranger's."""
        held = now.held_by(pids)
        if held is None or abs(held - (self.residue_bytes or 0)) < _NOTICEABLE_BYTES:
            return self
        return replace(self, residue_bytes=held, is_estimate=False)

    def check_wake(self, device: Device, free_bytes: int) -> None:
        """A wake that runs out of memory halfway leaves the engine broken, so look first."""
        needed = self.awake_bytes - (self.residue_bytes or 0)
        if needed > free_bytes and not self.is_estimate:
            raise FmaError(
                "engine_failed",
                f"too little memory on GPU {device.index}: {format_bytes(free_bytes)} is free, "
                f"and it needs {format_bytes(needed)}",
            )
