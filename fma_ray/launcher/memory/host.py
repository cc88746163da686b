"""This module reads from /proc and /sys how much host memory there is, and what processes hold."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from fma_ray.protocol.memory import HOST_IMAGE_NAME

# These fields count anonymous and shared memory, but not pages of files, which the kernel can drop.
_HELD_KIB = re.compile(r"^(?:Pss_Anon|Pss_Shmem|RssAnon|RssShmem):\s+(\d+) kB", re.M)
_IMAGE_MAPPING_KIB = re.compile(rf" /memfd:{HOST_IMAGE_NAME} .*?^Pss:\s+(\d+) kB", re.M | re.S)


def total_bytes(root: Path = Path("/")) -> int:
    """Return the node's memory, or the tightest cgroup limit on this process if that is less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError):
        for path in _cgroup_limit_files(root):
            # The cgroup may not be mounted in this container, and its limit may be `max`.
            with suppress(OSError, ValueError):
                limits.append(int(path.read_text()))
    return min(limits)


def held_bytes(pids: Iterable[int]) -> int:
    """Return the host memory that these processes hold, apart from weight images.

    Images are left out because engines share them, so they are counted once for a node. Pages that
    are shared with the zygote count in proportion, if the kernel can report that.
    """
    return sum(map(_held_kib, pids)) * 1024


def _cgroup_limit_files(root: Path) -> Iterator[Path]:
    """Yield the memory limit's file for this process's cgroup, and for each cgroup above it."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # The line for cgroup v2 names no controllers.
            file_name = "memory.max"
        elif "memory" in controllers.split(","):
            file_name = "memory.limit_in_bytes"
        else:
            continue
        own_cgroup = Path(path.lstrip("/"))
        for cgroup in (own_cgroup, *own_cgroup.parents):
            yield root / "sys/fs/cgroup" / controllers / cgroup / file_name


def _held_kib(pid: int) -> int:
    # Only smaps_rollup has the proportional sizes, and not every kernel provides them.
    for file_name in ("smaps_rollup", "status"):
        with suppress(OSError):
            text = Path(f"/proc/{pid}/{file_name}").read_text(errors="replace")
            if amounts := _HELD_KIB.findall(text):
                return max(0, sum(map(int, amounts)) - _image_kib(pid))
    return 0


def _image_kib(pid: int) -> int:
    # Reading maps is much quicker than reading smaps, and most processes have no image.
    if HOST_IMAGE_NAME.encode() not in Path(f"/proc/{pid}/maps").read_bytes():
        return 0
    mappings = Path(f"/proc/{pid}/smaps").read_text(errors="replace")
    return sum(map(int, _IMAGE_MAPPING_KIB.findall(mappings)))
