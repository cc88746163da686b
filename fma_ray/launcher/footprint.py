"""An engine's memory on one GPU, worked out from NVML's readings. It needs only those."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from fma_ray.devices import GpuMemoryUsage
from fma_ray.protocol.shares import CONTEXT_BYTES

NOTICEABLE_BYTES = 2**26


@dataclass(frozen=True)
class Footprint:
    """Where NVML does not show which processes are the engine's, the card's change counts."""

    awake_bytes: int
    residue_bytes: int | None = None
    is_estimate: bool = False
    first_residue_bytes: int | None = None  # As NVML gave it. An estimate never condemns anyone.
    wake_bytes: int = 0  # What it takes back when it wakes.
    neighbours_grew_bytes: int = 0  # During its start. Below 0 if they shrank.
    # In a container, NVML may list the host's process ids, and one of those may equal one of ours.
    strangers: frozenset[int] = frozenset()
    host_pid: int | None = None

    @classmethod
    def after_start(
        cls, before: GpuMemoryUsage, after: GpuMemoryUsage, pids: Collection[int]
    ) -> "Footprint":
        """Its launcher starts nothing else on the card meanwhile, so a new process is its own."""
        new = after.bytes_by_pid.keys() - before.bytes_by_pid.keys()
        host_pid = min(new) if len(new) == 1 and new.isdisjoint(pids) else None
        found = cls(0, strangers=frozenset(before.bytes_by_pid), host_pid=host_pid)
        taken = before.free_bytes - after.free_bytes
        if (held := found._held(after, pids)) is None:
            return replace(found, awake_bytes=max(0, taken), is_estimate=True)
        return replace(found, awake_bytes=held, neighbours_grew_bytes=taken - held)

    @property
    def leaking(self) -> bool:
        first, now = self.first_residue_bytes, self.residue_bytes
        return bool(first and now and now > 2 * first)

    def after_sleep(
        self, before: GpuMemoryUsage, after: GpuMemoryUsage, pids: Collection[int]
    ) -> "Footprint":
        # Under load an engine grows beyond what it took to start, and it will again.
        if (held := self._held(after, pids)) is not None:
            awake_bytes = max(self.awake_bytes, self._held(before, pids) or 0)
            return replace(
                self,
                awake_bytes=awake_bytes,
                residue_bytes=held,
                is_estimate=False,
                first_residue_bytes=self.first_residue_bytes or held,
                wake_bytes=awake_bytes - held,
            )
        # That growth is freed too, and makes the difference too small. So an estimate never falls.
        freed = max(0, after.free_bytes - before.free_bytes)
        residue_bytes = max(self.awake_bytes - freed, self.residue_bytes or 0, CONTEXT_BYTES)
        wake_bytes = min(freed, self.awake_bytes)
        return replace(self, residue_bytes=residue_bytes, is_estimate=True, wake_bytes=wake_bytes)

    def while_asleep(self, now: GpuMemoryUsage, pids: Collection[int]) -> "Footprint":
        """Only NVML's own figure counts: a change in the card's memory may be a stranger's."""
        held = self._held(now, pids)
        if held is None or abs(held - (self.residue_bytes or 0)) < NOTICEABLE_BYTES:
            return self
        return replace(self, residue_bytes=held, is_estimate=False)

    def _held(self, memory: GpuMemoryUsage, pids: Collection[int]) -> int | None:
        if self.host_pid is not None:
            return memory.held_by([self.host_pid])
        return memory.held_by([pid for pid in pids if pid not in self.strangers])
