"""The node's memory, and what some processes hold of it."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fma_ray.protocol.memory import HOST_IMAGE_NAME

# Not pages of files, which the kernel can drop.
_HELD = re.compile(r"^(?:Pss_Anon|Pss_Shmem|RssAnon|RssShmem):\s+(\d+) kB", re.M)
_IN_IMAGE = re.compile(rf" /memfd:{HOST_IMAGE_NAME} .*?^Pss:\s+(\d+) kB", re.M | re.S)


def total_bytes(root: Path = Path("/")) -> int:
    """The machine's, or the tightest limit on this process's cgroup and those above it."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            top = root / "sys/fs/cgroup" / controllers
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            group = Path(path.lstrip("/"))
            for each in (group, *group.parents):
                with suppress(OSError, ValueError):  # Not mounted here, or `max`.
                    limits.append(int((top / each / name).read_text()))
    return min(limits)


def held_bytes(pids: Iterable[int]) -> int:
    """Add up what they hold besides images, which are counted once for a node.

    Pages shared with the zygote count in proportion, where the kernel can say so.
    """
    total_kib = 0
    for pid in pids:
        for source in ("smaps_rollup", "status"):
            with suppress(OSError):
                text = Path(f"/proc/{pid}/{source}").read_text(errors="replace")
                if amounts := _HELD.findall(text):
                    total_kib += max(0, sum(map(int, amounts)) - _image_kib(pid))
                    break
    return total_kib * 1024


def _image_kib(pid: int) -> int:
    if HOST_IMAGE_NAME.encode() not in Path(f"/proc/{pid}/maps").read_bytes():
        return 0
    mappings = Path(f"/proc/{pid}/smaps").read_text(errors="replace")
    return sum(map(int, _IN_IMAGE.findall(mappings)))
