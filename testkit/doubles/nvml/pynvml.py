"""A double for NVML, with two GPUs of 24 GiB.

The directory $GPU_LEDGER gives the memory in use on the first GPU. It has a file for each process,
named by its id and holding its bytes. With a file `foreign` there, the ids are those of another PID
namespace. With a file `hidden`, no process is listed. The GPU whose index is $LOST_GPU has fallen
off the bus.
"""

import os
from pathlib import Path
from types import SimpleNamespace

TOTAL = 24 * 2**30
NVML_COMPUTEMODE_DEFAULT, NVML_DEVICE_MIG_ENABLE = 0, 1
UUIDS = ["GPU-aaaa-0", "GPU-bbbb-1"]


class NVMLError(Exception):
    pass


def nvmlInit():
    pass


def nvmlDeviceGetCount():
    return len(UUIDS)


def nvmlDeviceGetHandleByIndex(index):
    if os.environ.get("LOST_GPU") == str(index):
        raise NVMLError("GPU is lost")
    return index


def nvmlDeviceGetHandleByUUID(uuid):
    return UUIDS.index(uuid)


def nvmlDeviceGetUUID(handle):
    return UUIDS[handle]


def nvmlDeviceGetName(handle):
    return "Simulated 24G"


def nvmlDeviceGetComputeMode(handle):
    return NVML_COMPUTEMODE_DEFAULT


def nvmlDeviceGetMigMode(handle):
    raise NVMLError("Not Supported")


def nvmlSystemGetCudaDriverVersion():
    return 99000


def nvmlDeviceGetComputeRunningProcesses(handle):
    return [] if Path(os.environ.get("GPU_LEDGER", "/"), "hidden").exists() else _processes(handle)


def _processes(handle):
    if handle or "GPU_LEDGER" not in os.environ:
        return []
    ledger = Path(os.environ["GPU_LEDGER"])
    shift = 10**7 * (ledger / "foreign").exists()
    return [
        SimpleNamespace(pid=int(file.name) + shift, usedGpuMemory=int(file.read_text()))
        for file in ledger.glob("[0-9]*")
        if Path("/proc", file.name).exists()
    ]


def nvmlDeviceGetMemoryInfo(handle):
    used = sum(process.usedGpuMemory for process in _processes(handle))
    return SimpleNamespace(total=TOTAL, free=TOTAL - used, used=used)
