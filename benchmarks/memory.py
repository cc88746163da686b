"""Measure the memory that a benchmark's servers hold, and empty their page cache."""

import os
import re
from contextlib import suppress
from pathlib import Path

import psutil

from fma_ray import devices
from fma_ray.launcher import node
from fma_ray.protocol.shares import Device


def shared_bytes() -> int:
    """Return the size of all shared memory on the machine, whether or not a process maps it."""
    return _field_bytes(Path("/proc/meminfo").read_text(), "Shmem")


def host_bytes(shared_before_bytes: int) -> int:
    """Return the proportional set size of this process's descendants.

    Shared memory that has appeared since `shared_before_bytes` counts even while no process maps
    it, or weights kept there would look free. The page cache counts only where it is mapped.
    """
    total = mapped_shared = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(FileNotFoundError, ProcessLookupError):
            sizes = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            total += _field_bytes(sizes, "Pss")
            mapped_shared += _field_bytes(sizes, "Pss_Shmem")
    return total + max(0, shared_bytes() - shared_before_bytes - mapped_shared)


def gpu_bytes(gpus: list[Device]) -> int:
    """Return the memory in use on these GPUs."""
    return sum(gpu.memory_bytes - devices.read_memory(gpu).free_bytes for gpu in gpus)


def drop_from_page_cache(processes: list[psutil.Process]) -> None:
    """Have the next wake really read the disk images that these processes hold."""
    directory, dropped = f"{node.image_directory(os.environ).resolve()}/", 0
    for link in (link for p in processes for link in Path(f"/proc/{p.pid}/fd").glob("*")):
        with suppress(FileNotFoundError):
            if str(link.readlink()).startswith(directory):
                with link.open("rb") as image:
                    os.posix_fadvise(image.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                dropped += 1
    if not dropped:
        raise RuntimeError("The sleeper has no image on the disk.")


def _field_bytes(text: str, name: str) -> int:
    found = re.search(rf"(?m)^{name}: +(\d+) kB", text)
    return 1024 * int(found[1]) if found else 0
