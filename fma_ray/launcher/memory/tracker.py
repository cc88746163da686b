"""This module measures one engine's memory: on its GPUs through NVML, and in host memory.

The scheduler's budgets for sleepers rest on these measurements. They reach it as `SleeperMemory`.
"""

import asyncio
from collections.abc import Iterable
from dataclasses import replace

from fma_ray.devices import GpuMemoryUsage, read_memory
from fma_ray.engines.driver import EngineInfo
from fma_ray.launcher.memory import host
from fma_ray.launcher.memory.footprint import NOTICEABLE_BYTES, Footprint
from fma_ray.processes.process_tree import ProcessTree
from fma_ray.protocol.memory import SleeperMemory, WeightImage
from fma_ray.protocol.shares import Device

MemoryByGpu = dict[Device, GpuMemoryUsage]

_REREAD_INTERVAL_S = 0.05


async def measure_gpus(devices: Iterable[Device]) -> MemoryByGpu:
    """Read the memory of those of `devices` that are GPUs. For CPU slots the result is empty."""
    gpus = [device for device in devices if device.kind == "gpu"]
    if not gpus:
        return {}
    return await asyncio.to_thread(lambda: {gpu: read_memory(gpu) for gpu in gpus})


class MemoryTracker:
    """The latest measurements of one engine's memory, and what follows from them."""

    def __init__(self) -> None:
        self.footprints: dict[Device, Footprint] = {}  # It stays empty on CPU slots.
        self.has_slept = False
        self.image: WeightImage | None = None  # That of its present model.
        self.is_host_stale = True  # If so, its next sleep measures its host memory.
        self._measured_adapters: set[str] = set()
        self._pids: list[int] = []
        self._before_start: MemoryByGpu = {}
        self._share_bytes = 0
        # What other processes took on each GPU while the engine profiled. It is negative if they
        # freed memory. For an engine that is not seen to profile, it covers the whole start.
        self._neighbours_grew_bytes: list[int] | None = None
        self._host_bytes_at_start = 0  # With the weights.
        self._measured_host_bytes = 0
        self._estimated_host_bytes = 0

    @property
    def sleeper_memory(self) -> SleeperMemory:
        """What the engine holds while it sleeps. Until its first sleep, this is an estimate."""
        footprints = self.footprints.values()
        return SleeperMemory(
            residue_bytes=max((each.residue_bytes or 0 for each in footprints), default=0),
            # The measurement may be too low, because the kernel does not always charge the process
            # for the pages that the CUDA driver has pinned.
            host_bytes=max(self._measured_host_bytes, self._estimated_host_bytes),
            leaking=any(each.is_leaking for each in footprints),
            image=self.image,
        )

    @property
    def free_at_start(self) -> int:
        """The bytes that were free on the fullest of the engine's GPUs when its start began."""
        return min((gpu.free_bytes for gpu in self._before_start.values()), default=0)

    @property
    def awake_bytes(self) -> int:
        """What the awake engine holds on its fullest GPU, or on a CPU what its start took.

        It is 0 if NVML does not list the engine.
        """
        if not self._before_start:
            return self._host_bytes_at_start
        listed = (each.awake_bytes for each in self.footprints.values() if not each.is_estimate)
        return max(listed, default=0)

    @property
    def neighbours_changed(self) -> bool:
        """Whether other processes on the engine's GPUs took or freed memory while it profiled."""
        return any(abs(grew) > NOTICEABLE_BYTES for grew in self._neighbours_grew_bytes or ())

    @property
    def neighbours_freed_memory(self) -> bool:
        return any(grew < -NOTICEABLE_BYTES for grew in self._neighbours_grew_bytes or ())

    @property
    def took_neighbours_memory(self) -> bool:
        """Whether the engine exceeds its share, and others freed memory while it profiled.

        An engine that sizes its KV cache from the GPU's free memory takes what they freed.
        """
        return self.neighbours_freed_memory and any(
            footprint.awake_bytes - self._share_bytes > NOTICEABLE_BYTES
            for footprint in self.footprints.values()
        )

    def is_estimated_on(self, devices: Iterable[Device]) -> bool:
        """Return whether the engine is on one of `devices`, and NVML does not list it there."""
        return any(self.footprints[gpu].is_estimate for gpu in devices if gpu in self.footprints)

    def bytes_lacking_for_wake(self, now: MemoryByGpu) -> int:
        """Return how much more memory must be free on the engine's fullest GPU, or else 0."""
        shortfalls = (
            footprint.wake_bytes - now[gpu].free_bytes for gpu, footprint in self.footprints.items()
        )
        return max([0, *shortfalls])

    async def less_rest_of_share(self, process: ProcessTree, now: MemoryByGpu) -> MemoryByGpu:
        """Return `now` as it will be when this engine, which is starting, has taken its share."""
        result = dict(now)
        for gpu, so_far in (await self._footprints_so_far(process, now)).items():
            allowed_bytes = min(self._share_bytes, self._before_start[gpu].free_bytes)
            rest_bytes = max(0, allowed_bytes - so_far.awake_bytes)
            result[gpu] = replace(now[gpu], free_bytes=now[gpu].free_bytes - rest_bytes)
        return result

    async def measure_before_start(self, devices: list[Device], share_bytes: int) -> MemoryByGpu:
        """Measure the GPUs on which the engine is about to take up to `share_bytes` each."""
        self._share_bytes = share_bytes
        self._before_start = await measure_gpus(devices)
        return self._before_start

    async def measure_after_profiling(self, process: ProcessTree) -> None:
        """Measure what other processes have taken or freed. Later changes do the start no harm."""
        # NVML gives the free memory and the processes in two calls, and the engine may allocate its
        # KV cache between them. So only a reading that the next one confirms is used.
        while (now := await measure_gpus(self._before_start)) != await measure_gpus(now):
            await asyncio.sleep(_REREAD_INTERVAL_S)
        self._record_neighbours(await self._footprints_so_far(process, now))

    async def measure_after_start(self, process: ProcessTree, info: EngineInfo) -> None:
        """Measure an engine that has just started, and estimate what it will hold asleep."""
        before = self._before_start
        await self.measure_host(process)
        self._host_bytes_at_start = self._measured_host_bytes
        self.image = WeightImage(size_bytes=info.image_bytes) if info.image_bytes else None
        is_on_cpu = not before
        if is_on_cpu:
            # The process holds the weights at present, and the image will take their place.
            self._measured_host_bytes = max(0, self._measured_host_bytes - info.image_bytes)
        if info.backup_bytes:
            self._estimated_host_bytes = self._measured_host_bytes + info.backup_bytes
        for gpu, after in (await measure_gpus(before)).items():
            self.footprints[gpu] = Footprint.after_start(before[gpu], after, self._pids)
        self._record_neighbours(self.footprints)

    async def measure_after_sleep(self, process: ProcessTree, before: MemoryByGpu) -> None:
        """Measure the residue of an engine that has just gone to sleep."""
        for gpu, after in (await measure_gpus(before)).items():
            self.footprints[gpu] = self.footprints[gpu].after_sleep(before[gpu], after, self._pids)
        # Measuring host memory is too slow for every switch, and only a load adds to it.
        if self.is_host_stale:
            await self.measure_host(process)
        self.is_host_stale = False
        self.has_slept = True

    def record_adapters(self, loaded: Iterable[str]) -> None:
        """Have the next sleep measure host memory, if other adapters are loaded than last time."""
        adapters = set(loaded)
        self.is_host_stale = self.is_host_stale or adapters != self._measured_adapters
        self._measured_adapters = adapters

    def update_residue(self, now: MemoryByGpu) -> bool:
        """Update a sleeper's residue on the GPUs in `now`, and return whether it has changed."""
        previous = dict(self.footprints)
        for gpu in previous.keys() & now.keys():
            self.footprints[gpu] = previous[gpu].while_asleep(now[gpu], self._pids)
        return self.footprints != previous

    async def measure_host(self, process: ProcessTree) -> None:
        """List the engine's processes again, and measure the host memory that they hold."""
        self._pids = await asyncio.to_thread(process.pids)
        self._measured_host_bytes = await asyncio.to_thread(host.held_bytes, self._pids)

    async def _footprints_so_far(
        self, process: ProcessTree, now: MemoryByGpu
    ) -> dict[Device, Footprint]:
        """Return what the engine, which is still starting, holds on those of its GPUs in `now`."""
        gpus = self._before_start.keys() & now.keys()
        pids = await asyncio.to_thread(process.pids) if gpus else []
        return {gpu: Footprint.after_start(self._before_start[gpu], now[gpu], pids) for gpu in gpus}

    def _record_neighbours(self, footprints: dict[Device, Footprint]) -> None:
        if self._neighbours_grew_bytes is None:
            self._neighbours_grew_bytes = [f.neighbours_grew_bytes for f in footprints.values()]
