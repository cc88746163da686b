"""This module finds what a node has besides GPUs: cores, host memory, and a disk for images."""

import math
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from fma_ray.engines.node_hardware import NodeHardware
from fma_ray.launcher.memory import host
from fma_ray.protocol.shares import Device

_BFLOAT16_CPU_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}  # The last one is Arm's.
_MEMORY_FILE_SYSTEMS = {"tmpfs", "ramfs"}


def describe(devices: Sequence[Device], root: Path = Path("/")) -> NodeHardware:
    """Describe the hardware of a launcher that holds `devices`, from /proc and /sys in `root`."""
    cpu_info_words = (root / "proc/cpuinfo").read_text().split()
    return NodeHardware(
        on_gpu=devices[0].kind == "gpu",
        memory_bytes=host.total_bytes(root),
        cores=_usable_cores(root),
        cpu_slots=len(devices),
        numa_nodes=len(list(root.glob("sys/devices/system/node/node[0-9]*"))),
        has_bfloat16=not _BFLOAT16_CPU_FLAGS.isdisjoint(cpu_info_words),
        gpu_memory_bytes=max(device.memory_bytes for device in devices),
    )


def image_directory(env: Mapping[str, str]) -> Path:
    """Return the directory for weight images on disk. It is not in /tmp, which is often memory."""
    cache = env.get("XDG_CACHE_HOME") or Path(env.get("HOME", "/"), ".cache")
    return Path(cache, "fma-ray")


def free_disk_bytes(directory: Path) -> int:
    """Return the free space for files in `directory`, which need not exist yet.

    A file system in memory counts as having none, since an image there would free no host memory.
    """
    with suppress(OSError):
        existing = next(path for path in (directory, *directory.parents) if path.exists())
        if not _is_in_memory(existing):
            return shutil.disk_usage(existing).free
    return 0


def _is_in_memory(path: Path) -> bool:
    st_dev = path.stat().st_dev
    device_number = f"{os.major(st_dev)}:{os.minor(st_dev)}"
    for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
        # The third field is the device's number, and the first after " - " is the type.
        mount, _, file_system = line.partition(" - ")
        if mount.split()[2] == device_number and file_system.split()[0] in _MEMORY_FILE_SYSTEMS:
            return True
    return False


def _usable_cores(root: Path) -> int:
    """Count the physical cores that this process may run on, up to its container's CPU quota."""
    cores = set()
    for cpu in os.sched_getaffinity(0):
        # The hyperthreads of one core have the same list of siblings.
        siblings = root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        cores.add(siblings.read_text() if siblings.exists() else str(cpu))
    with suppress(OSError, ValueError):  # There may be no cgroup, and its quota may be `max`.
        quota, period = map(int, (root / "sys/fs/cgroup/cpu.max").read_text().split())
        return min(len(cores), math.ceil(quota / period))
    return len(cores)
