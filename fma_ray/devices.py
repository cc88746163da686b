"""Devices: GPUs as NVML reports them, and CPU slots where there is none."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import pynvml

from fma_ray.errors import FmaError
from fma_ray.protocol.shares import Device


@dataclass(frozen=True)
class GpuMemoryUsage:
    """One GPU's memory at one moment."""

    free_bytes: int
    bytes_by_pid: dict[int, int]

    def held_by(self, pids: Sequence[int]) -> int | None:
        """Return None when NVML knows none of them: in a container it may list the host's ids."""
        known = [self.bytes_by_pid[pid] for pid in pids if pid in self.bytes_by_pid]
        return sum(known) if known else None


@dataclass(frozen=True, kw_only=True)
class GpuModes:
    """The settings of a GPU that keep engines from sharing it."""

    is_exclusive: bool
    has_mig: bool


@dataclass(frozen=True)
class DiscoveredGpus:
    gpus: list[Device]
    problems: list[str]  # One for each GPU that NVML cannot read.


def cpu_slots(count: int, owner: str) -> list[Device]:
    return [Device(f"cpu-{owner}-{index}", "cpu", index, "CPU slot") for index in range(count)]


def discover_gpus(ids: Sequence[str] | None = None, portion: float = 1.0) -> DiscoveredGpus:
    """Describe the GPUs that `ids` names, by index or by the start of a UUID; by default, all.

    One that NVML cannot read, such as one that has fallen off the bus, does not hide the others.
    """
    gpus, unreadable = [], {}
    with _nvml():
        count = pynvml.nvmlDeviceGetCount()
    for index in range(count):
        try:
            gpus.append(_describe(index, portion))
        except pynvml.NVMLError as error:
            unreadable[str(index)] = (
                f"GPU {index} is not used, because NVML cannot read it: {error}. "
                "Check it with nvidia-smi, and restart fma-ray on this node once it is mended."
            )
    if ids is None:
        return DiscoveredGpus(gpus, list(unreadable.values()))
    named, problems = [], []
    for name in ids:
        if gpu := next((gpu for gpu in gpus if _is_named(gpu, name)), None):
            named.append(gpu)
        elif name in unreadable:
            problems.append(unreadable[name])
        elif name.startswith("GPU-") and unreadable:  # Their UUIDs cannot be read either.
            problems += unreadable.values()
        else:
            raise FmaError("no_device", f"NVML lists {count} GPUs, and none of them is {name!r}.")
    return DiscoveredGpus(named, list(dict.fromkeys(problems)))


def find_gpus(ids: Sequence[str] | None = None, portion: float = 1.0) -> list[Device]:
    """Like `survey_gpus`, for a caller that needs every one. Raise FmaError if one is missing."""
    survey = discover_gpus(ids, portion)
    if survey.problems:
        raise FmaError("no_device", " ".join(survey.problems))
    return survey.gpus


def read_memory(gpu: Device) -> GpuMemoryUsage:
    with _nvml():
        handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.id)
        free_bytes = pynvml.nvmlDeviceGetMemoryInfo(handle).free
        try:
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        except pynvml.NVMLError:  # Not permitted, or not supported, on some virtual GPUs.
            processes = []
    return GpuMemoryUsage(
        free_bytes, {p.pid: p.usedGpuMemory for p in processes if p.usedGpuMemory}
    )


def read_modes(gpu: Device) -> GpuModes:
    with _nvml():
        handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.id)
        is_exclusive = pynvml.nvmlDeviceGetComputeMode(handle) != pynvml.NVML_COMPUTEMODE_DEFAULT
        try:
            has_mig = pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE
        except pynvml.NVMLError:  # The card has no such mode.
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


def _is_named(gpu: Device, name: str) -> bool:
    return name == str(gpu.index) or (name.startswith("GPU-") and gpu.id.startswith(name))


_initialised = False


@contextmanager
def _nvml() -> Iterator[None]:
    # NVML stays open: initialising it can take longer than a wake.
    global _initialised
    try:
        if not _initialised:
            pynvml.nvmlInit()
            _initialised = True
        yield
    except pynvml.NVMLError as error:
        raise FmaError("no_device", f"NVML cannot read the GPUs: {error}") from error
