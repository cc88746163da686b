"""Chooses a server's state directory, and locks it so that only one server uses it at a time."""

import fcntl
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import TextIO

from fma_ray.errors import FmaError

STATE_DIR_VARIABLE = "FMA_STATE_DIR"


def user_directory() -> Path:
    """Return the directory that holds this user's default state directories and admin tokens."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "fma-ray")


def default_directory(sources: Sequence[str]) -> Path:
    """Return the state directory for a config file's absolute path, or for a list of models."""
    label = re.sub(r"[^A-Za-z0-9.-]+", "_", Path(sources[0]).name)[:40]
    digest = hashlib.sha256(os.fsencode("\0".join(sources))).hexdigest()[:12]
    return user_directory() / f"{label}-{digest}"


@contextmanager
def locked(directory: Path, *, is_default: bool) -> Iterator[Path]:
    """Create and lock a state directory, and yield its path.

    If another server has locked a default directory, use `NAME-2`, `NAME-3` and so on. If the user
    chose the directory, raise FmaError instead.
    """
    for number in count(1):
        path = directory if number == 1 else directory.with_name(f"{directory.name}-{number}")
        with _open_lock_file(path) as lock_file:
            if try_lock(lock_file.fileno(), fcntl.LOCK_EX):
                yield path
                return
        if not is_default:
            message = f"Another `fma serve` uses the state directory {path}."
            raise FmaError("unavailable", f"{message} Stop it, or pass another --state-dir.")


def private_opener(path: str, flags: int) -> int:
    """Open a file for the built-in `open`, so that a new file is readable only by its owner."""
    return os.open(path, flags, 0o600)


def try_lock(descriptor: int, kind: int) -> bool:
    """Take a `flock` of this kind without waiting, and return whether that worked.

    The kernel releases such a lock when its holder exits, even if it was killed.
    """
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _open_lock_file(directory: Path) -> TextIO:
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A directory that already holds other files keeps the permissions that it has.
        if not any(directory.iterdir()):
            directory.chmod(0o700)
        return open(directory / "lock", "a", opener=private_opener)
    except OSError as error:
        advice = f"Name another with --state-dir or {STATE_DIR_VARIABLE}."
        message = f"The state directory {directory} cannot be used: {error.strerror}. {advice}"
        raise FmaError("unavailable", message) from None
