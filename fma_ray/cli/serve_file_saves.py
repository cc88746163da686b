"""Notices each save of a file, and tells a finished save from one that is still being written.

It polls the path rather than use inotify. That way a rename, a swap of symbolic links and a write
from another machine all look the same.
"""

import os
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fma_ray.config.loader import MAX_FILE_BYTES


@dataclass(frozen=True, kw_only=True)
class FileVersion:
    """A regular file at one moment. Saving the same bytes again makes another version."""

    content: bytes
    inode: int
    changed_ns: int


def read_version(path: Path) -> FileVersion | None:
    """Return the file's present version, or None if the path has no regular file to read."""
    with suppress(OSError):
        found = path.stat()
        if stat.S_ISREG(found.st_mode):
            with path.open("rb") as file:
                content = file.read(MAX_FILE_BYTES)
            return FileVersion(content=content, inode=found.st_ino, changed_ns=found.st_ctime_ns)
    return None


def is_open_for_writing(path: Path) -> bool:
    """Return whether a process that this user may inspect has the file open for writing."""
    target = os.path.realpath(path)
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # It has ended, or is another user's.
            if any(_writes_to(link, target) for link in (process / "fd").iterdir()):
                return True
    return False


def _writes_to(descriptor: Path, target: str) -> bool:
    """Check one link in /proc/PID/fd, whose permissions are those that the file was opened with."""
    with suppress(OSError):
        if str(descriptor.readlink()) == target:
            return bool(descriptor.lstat().st_mode & stat.S_IWUSR)
    return False
