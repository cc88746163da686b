"""What this node has, besides its GPUs: its cores, and a disk for images."""

import math
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from fma_ray.engines.machine import NodeHardware
from fma_ray.launcher import host_memory
from fma_ray.protocol.shares import Device

_BFLOAT16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}  # The last is Arm's.
_IN_MEMORY = {"tmpfs", "ramfs"}


def describe(devices: Sequence[Device], root: Path = Path("/")) -> NodeHardware:
    return NodeHardware(
        on_gpu=devices[0].kind == "gpu",
        memory_bytes=host_memory.total_bytes(root),
        cores=_cores(root),
        cpu_slots=len(devices),
        numa_nodes=len(list(root.glob("sys/devices/system/node/node[0-9]*"))),
        has_bfloat16=not _BFLOAT16_FLAGS.isdisjoint((root / "proc/cpuinfo").read_text().split()),
    )


def image_folder(env: Mapping[str, str]) -> Path:
    """Where disk images go. Not /tmp, which is often memory itself."""
    return Path(env.get("XDG_CACHE_HOME") or Path(env.get("HOME", "/"), ".cache"), "fma-ray")


def free_disk_bytes(folder: Path) -> int:
    """Return the room for files in `folder`, which need not exist. In memory, there is none."""
    with suppress(OSError):
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        device = existing.stat().st_dev
        for mount in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            is_ours = mount.split()[2] == f"{os.major(device)}:{os.minor(device)}"
            if is_ours and mount.partition(" - ")[2].split()[0] in _IN_MEMORY:
                return 0
        return shutil.disk_usage(existing).free
    return 0


def _cores(root: Path) -> int:
    """Count hyperthreads once, and no more than a container's quota allows."""
    cores = set()
    for cpu in os.sched_getaffinity(0):
        siblings = root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        cores.add(siblings.read_text() if siblings.exists() else str(cpu))
    with suppress(OSError, ValueError):  # No cgroup, or `max`.
        quota, period = map(int, (root / "sys/fs/cgroup/cpu.max").read_text().split())
        return min(len(cores), math.ceil(quota / period))
    return len(cores)
