"""Measuring one engine's memory: on its GPUs through NVML, and on the host."""

import asyncio
from collections.abc import Sequence

from fma_ray import devices
from fma_ray.engines.driver import EngineInfo
from fma_ray.launcher import host_memory
from fma_ray.launcher.footprint import NOTICEABLE_BYTES, Footprint
from fma_ray.processes.zygote import Process
from fma_ray.protocol.memory import SleeperMemory, WeightImage
from fma_ray.protocol.shares import Device

Readings = dict[Device, devices.GpuMemoryUsage]


async def read_gpus(held: Sequence[Device]) -> Readings:
    if not (gpus := [device for device in held if device.kind == "gpu"]):
        return {}
    return await asyncio.to_thread(lambda: {gpu: devices.read_memory(gpu) for gpu in gpus})


class Scale:
    def __init__(self) -> None:
        self.footprints: dict[Device, Footprint] = {}
        self.has_slept = False
        self.image: WeightImage | None = None
        self._pids: list[int] = []
        self._host_bytes = 0
        self._foreseen_bytes = 0

    @property
    def memory(self) -> SleeperMemory:
        return SleeperMemory(
            residue_bytes=max((f.residue_bytes or 0 for f in self.footprints.values()), default=0),
            # The driver's pinned pages are not always counted to the process.
            host_bytes=max(self._host_bytes, self._foreseen_bytes),
            leaking=any(footprint.leaking for footprint in self.footprints.values()),
            image=self.image,
        )

    @property
    def neighbours_changed(self) -> bool:
        """Whether others on its GPUs took or freed memory while it started."""
        changes = (abs(footprint.neighbours_grew_bytes) for footprint in self.footprints.values())
        return max(changes, default=0) > NOTICEABLE_BYTES

    def took_neighbours_memory(self, share_bytes: int) -> bool:
        """Whether it is beyond its share because it counted what others freed as its own room."""
        return any(
            min(-f.neighbours_grew_bytes, f.awake_bytes - share_bytes) > NOTICEABLE_BYTES
            for f in self.footprints.values()
        )

    def lacking_bytes(self, readings: Readings) -> int:
        """How much more has to be free on a GPU. A wake that runs out halfway cannot be undone."""
        lacking = (f.wake_bytes - readings[gpu].free_bytes for gpu, f in self.footprints.items())
        return max([0, *lacking])

    async def started(self, process: Process, before: Readings, info: EngineInfo) -> None:
        await self.weigh_on_host(process)
        self.image = WeightImage(size_bytes=info.image_bytes) if info.image_bytes else None
        if not before:  # On a CPU, the image takes the place of the weights that it now holds.
            self._host_bytes = max(0, self._host_bytes - info.image_bytes)
        self._foreseen_bytes = self._host_bytes + info.backup_bytes if info.backup_bytes else 0
        for gpu, after in (await read_gpus(list(before))).items():
            self.footprints[gpu] = Footprint.after_start(before[gpu], after, self._pids)

    async def slept(self, process: Process, before: Readings) -> None:
        for gpu, after in (await read_gpus(list(before))).items():
            self.footprints[gpu] = self.footprints[gpu].after_sleep(before[gpu], after, self._pids)
        if not self.has_slept:  # Too slow for every switch, and later sleeps add nothing.
            await self.weigh_on_host(process)
        self.has_slept = True

    def weigh_sleeper(self, readings: Readings) -> bool:
        """Return whether its residue has changed."""
        before = dict(self.footprints)
        for gpu in before.keys() & readings.keys():
            self.footprints[gpu] = before[gpu].while_asleep(readings[gpu], self._pids)
        return self.footprints != before

    async def weigh_on_host(self, process: Process) -> None:
        self._pids = await asyncio.to_thread(process.pids)
        self._host_bytes = await asyncio.to_thread(host_memory.held_bytes, self._pids)
