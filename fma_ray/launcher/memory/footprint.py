"""This module works out an engine's memory on one GPU from NVML's measurements. It does no I/O.

NVML lists the memory of each process, but in a container it may list the host's ids, or none.
So there are three ways to find an engine's memory, from the best to the worst:

1. NVML lists the engine's processes under the ids that the launcher knows.
2. Exactly one unknown process appeared during the engine's start, and is taken to be the engine.
3. Neither holds, so the change in the GPU's free memory is used. That is only an estimate.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

from fma_ray.devices import GpuMemoryUsage
from fma_ray.protocol.shares import CONTEXT_BYTES

# A change in GPU memory that is smaller than this is ignored.
NOTICEABLE_BYTES = 64 * 2**20
# A sleeper is leaking once its residue is more than this many times that of its first sleep.
_LEAK_FACTOR = 2


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """What one engine holds on one GPU. Each new measurement gives a new Footprint."""

    awake_bytes: int = 0
    residue_bytes: int | None = None  # It is None until the engine's first sleep.
    is_estimate: bool = False
    # The first residue that NVML itself listed. An estimate never marks an engine as leaking.
    first_residue_bytes: int | None = None
    wake_bytes: int = 0  # What the engine takes back when it wakes.
    # What other processes took while the engine started. It is negative if they freed memory.
    neighbours_grew_bytes: int = 0
    # The ids that NVML listed before the start. If they are from outside the container, one of them
    # may by chance equal the id of one of the engine's processes.
    other_pids: frozenset[int] = frozenset()
    # The id under which NVML lists the engine, if that is not one that the launcher knows.
    nvml_pid: int | None = None

    @classmethod
    def after_start(
        cls, before: GpuMemoryUsage, after: GpuMemoryUsage, pids: Collection[int]
    ) -> Self:
        """Return the footprint of an engine whose processes are `pids`, and which has just started.

        Its launcher starts nothing else on the GPU meanwhile, so a new process is the engine's.
        """
        new_pids = after.bytes_by_pid.keys() - before.bytes_by_pid.keys()
        has_another_id = len(new_pids) == 1 and new_pids.isdisjoint(pids)
        footprint = cls(
            other_pids=frozenset(before.bytes_by_pid),
            nvml_pid=new_pids.pop() if has_another_id else None,
        )
        taken_bytes = before.free_bytes - after.free_bytes
        listed_bytes = footprint._listed_bytes(after, pids)
        if listed_bytes is None:
            # Any neighbours that NVML does list may have slept or woken meanwhile.
            others = list(before.bytes_by_pid)
            taken_bytes -= (after.held_by(others) or 0) - (before.held_by(others) or 0)
            return replace(footprint, awake_bytes=max(0, taken_bytes), is_estimate=True)
        return replace(
            footprint, awake_bytes=listed_bytes, neighbours_grew_bytes=taken_bytes - listed_bytes
        )

    @property
    def is_leaking(self) -> bool:
        """Whether the residue has grown far beyond that of the engine's first sleep."""
        if not (self.first_residue_bytes and self.residue_bytes):
            return False
        return self.residue_bytes > _LEAK_FACTOR * self.first_residue_bytes

    def after_sleep(
        self, before: GpuMemoryUsage, after: GpuMemoryUsage, pids: Collection[int]
    ) -> Self:
        """Return the footprint, given the GPU's memory just before and just after a sleep."""
        residue_bytes = self._listed_bytes(after, pids)
        if residue_bytes is None:
            return self._estimate_after_sleep(max(0, after.free_bytes - before.free_bytes))
        # Under load an engine grows beyond what it took to start, and after a wake it will again.
        awake_bytes = max(self.awake_bytes, self._listed_bytes(before, pids) or 0)
        return replace(
            self,
            awake_bytes=awake_bytes,
            residue_bytes=residue_bytes,
            is_estimate=False,
            first_residue_bytes=self.first_residue_bytes or residue_bytes,
            wake_bytes=awake_bytes - residue_bytes,
        )

    def while_asleep(self, now: GpuMemoryUsage, pids: Collection[int]) -> Self:
        """Return the footprint with a new residue, if NVML lists one that differs noticeably.

        Nothing is estimated here, because a change in free memory may be another process's.
        """
        residue_bytes = self._listed_bytes(now, pids)
        if residue_bytes is None:
            return self
        if abs(residue_bytes - (self.residue_bytes or 0)) < NOTICEABLE_BYTES:
            return self
        return replace(self, residue_bytes=residue_bytes, is_estimate=False)

    def _estimate_after_sleep(self, freed_bytes: int) -> Self:
        # A sleep also frees what the engine has grown by since its start, which makes the
        # difference too small. So an estimate never falls below an earlier one, or a CUDA context.
        residue_bytes = max(self.awake_bytes - freed_bytes, self.residue_bytes or 0, CONTEXT_BYTES)
        return replace(
            self,
            residue_bytes=residue_bytes,
            is_estimate=True,
            wake_bytes=min(freed_bytes, self.awake_bytes),
        )

    def _listed_bytes(self, memory: GpuMemoryUsage, pids: Collection[int]) -> int | None:
        """Return what NVML lists for the engine, or None if it lists none of its processes."""
        if self.nvml_pid is not None:
            return memory.held_by([self.nvml_pid])
        return memory.held_by([pid for pid in pids if pid not in self.other_pids])
