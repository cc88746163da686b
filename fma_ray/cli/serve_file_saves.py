"""Notices each save of a file, and tells a finished save from one that is still being written.

It polls the path rather than use inotify. That way a rename, a swap of symbolic links and a write
from another machine all look the same.
"""

import fcntl
import signal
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
    """Return whether a process on this machine is known to have the file open for writing.

    Linux refuses a read lease on such a file. It tells only the file's owner, and root.
    """
    try:
        with path.open("rb") as file:  # Closing it ends the lease.
            # A writer that comes meanwhile causes a signal, and the default one would kill us.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
