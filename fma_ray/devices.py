"""This module finds a node's devices and reads their memory. It is the only user of NVML.

A device is a GPU as NVML reports it or, on a node without GPUs, a CPU slot that stands in for one.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import pynvml

from fma_ray.errors import FmaError
from fma_ray.protocol.shares import Device

_UUID_PREFIX = "GPU-"

_initialised = False


@dataclass(frozen=True)
class GpuMemoryUsage:
    """How much of one GPU's memory is free at one moment, and how much each process holds."""

    free_bytes: int
    bytes_by_pid: dict[int, int]

    def held_by(self, pids: Sequence[int]) -> int | None:
        """Return what these processes hold in all, or None if NVML lists none of them.

        In a container, NVML may list processes by the ids that they have outside it.
        """
        listed = [self.bytes_by_pid[pid] for pid in pids if pid in self.bytes_by_pid]
        return sum(listed) if listed else None


@dataclass(frozen=True, kw_only=True)
class GpuModes:
    """The settings of a GPU that keep engines from sharing it."""

    is_exclusive: bool  # Its compute mode is not the default one, which admits many processes.
    has_mig: bool


@dataclass(frozen=True, kw_only=True)
class DiscoveredGpus:
    """The GPUs that can be used, and a message for each one that NVML cannot read."""

    gpus: list[Device]
    problems: list[str]


def cpu_slots(count: int, owner: str) -> list[Device]:
    """Return `count` CPU slots. Their ids include `owner`, which makes them unique in a cluster."""
    return [
        Device(id=f"cpu-{owner}-{index}", kind="cpu", index=index, name="CPU slot")
        for index in range(count)
    ]


def discover_gpus(ids: Sequence[str] | None = None, portion: float = 1.0) -> DiscoveredGpus:
    """Describe the GPUs that `ids` names by index or by the start of a UUID, or else all of them.

    A GPU that NVML cannot read, such as one that has fallen off the bus, does not hide the others.
    Raise FmaError if NVML does not work at all, or if one of `ids` names no GPU.
    """
    with _nvml():
        count = pynvml.nvmlDeviceGetCount()
    gpus = []
    problem_by_index = {}
    for index in range(count):
        try:
            gpus.append(_describe(index, portion))
        except pynvml.NVMLError as error:
            problem_by_index[str(index)] = (
                f"GPU {index} is not used, because NVML cannot read it: {error}. "
                "Check it with nvidia-smi, and restart fma-ray on this node once it is fixed."
            )
    if ids is None:
        return DiscoveredGpus(gpus=gpus, problems=list(problem_by_index.values()))
    return _select(ids, gpus, problem_by_index)


def find_gpus(ids: Sequence[str] | None = None, portion: float = 1.0) -> list[Device]:
    """Return the GPUs that `discover_gpus` finds. Raise FmaError if one of them cannot be read."""
    discovered = discover_gpus(ids, portion)
    if discovered.problems:
        raise FmaError("no_device", " ".join(discovered.problems))
    return discovered.gpus


def read_memory(gpu: Device) -> GpuMemoryUsage:
    """Ask NVML what is free on `gpu`, and what each process holds. This call blocks."""
    with _nvml():
        handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.id)
        free_bytes = pynvml.nvmlDeviceGetMemoryInfo(handle).free
        try:
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        except pynvml.NVMLError:  # Some virtual GPUs do not permit or support this call.
            processes = []
    bytes_by_pid = {
        process.pid: process.usedGpuMemory for process in processes if process.usedGpuMemory
    }
    return GpuMemoryUsage(free_bytes=free_bytes, bytes_by_pid=bytes_by_pid)


def read_modes(gpu: Device) -> GpuModes:
    """Ask NVML for the compute mode and the MIG mode of `gpu`."""
    with _nvml():
        handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.id)
        is_exclusive = pynvml.nvmlDeviceGetComputeMode(handle) != pynvml.NVML_COMPUTEMODE_DEFAULT
        try:
            has_mig = pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE
        except pynvml.NVMLError:  # This GPU does not support MIG.
            has_mig = False
    return GpuModes(is_exclusive=is_exclusive, has_mig=has_mig)


def newest_cuda() -> int:
    """Return the newest major release of CUDA that the driver supports."""
    with _nvml():
        return int(pynvml.nvmlSystemGetCudaDriverVersion() // 1000)


def _describe(index: int, portion: float) -> Device:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    return Device(
        id=pynvml.nvmlDeviceGetUUID(handle),
        kind="gpu",
        index=index,
        name=pynvml.nvmlDeviceGetName(handle),
        memory_bytes=pynvml.nvmlDeviceGetMemoryInfo(handle).total,
        portion=portion,
    )


def _select(
    ids: Sequence[str], gpus: Sequence[Device], problem_by_index: Mapping[str, str]
) -> DiscoveredGpus:
    """Return the readable GPUs that `ids` names, and the problems of the unreadable ones."""
    selected = []
    problems = []
    for name in ids:
        matching = [gpu for gpu in gpus if _is_named(gpu, name)]
        if matching:
            selected.append(matching[0])
        elif name in problem_by_index:
            problems.append(problem_by_index[name])
        elif name.startswith(_UUID_PREFIX) and problem_by_index:
            # The UUID of an unreadable GPU is unknown, so this name may stand for any of them.
            problems += problem_by_index.values()
        else:
            count = len(gpus) + len(problem_by_index)
            raise FmaError(
                "no_device",
                f"NVML lists {count} GPUs, and none of them is {name!r}. "
                "Run `nvidia-smi -L` to see their indices and UUIDs.",
            )
    return DiscoveredGpus(gpus=selected, problems=list(dict.fromkeys(problems)))


def _is_named(gpu: Device, name: str) -> bool:
    return name == str(gpu.index) or (name.startswith(_UUID_PREFIX) and gpu.id.startswith(name))


@contextmanager
def _nvml() -> Iterator[None]:
    """Initialise NVML on its first use, and turn its errors into FmaError.

    NVML is never shut down, because initialising it again can take longer than a wake.
    """
    global _initialised
    try:
        if not _initialised:
            pynvml.nvmlInit()
            _initialised = True
        yield
    except pynvml.NVMLError as error:
        raise FmaError("no_device", f"NVML cannot read the GPUs: {error}") from error
