"""Where the state is kept, and seeing that one server at a time uses it."""

import fcntl
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from fma_ray.errors import FmaError

STATE_DIR_VARIABLE = "FMA_STATE_DIR"


def user_directory() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "fma-ray")


def default_directory(sources: Sequence[str]) -> Path:
    """Return the directory for a config file's absolute path, or for a list of models."""
    label = re.sub(r"[^A-Za-z0-9.-]+", "_", Path(sources[0]).name)[:40]
    digest = hashlib.sha256(os.fsencode("\0".join(sources))).hexdigest()[:12]
    return user_directory() / f"{label}-{digest}"


@contextmanager
def claimed(directory: Path, *, is_default: bool) -> Iterator[Path]:
    """Make it, and keep other servers out. A second server of one config gets the next free one."""
    for number in count(1):
        path = directory.with_name(f"{directory.name}-{number}") if number > 1 else directory
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not any(path.iterdir()):  # One that holds other things is not ours to close.
                path.chmod(0o700)
            lock = open(path / "lock", "a", opener=private)  # noqa: SIM115 (closed below)
        except OSError as error:
            advice = f"Name another with --state-dir or {STATE_DIR_VARIABLE}."
            message = f"The state directory {path} cannot be used: {error.strerror}. {advice}"
            raise FmaError("unavailable", message) from None
        with lock:
            if try_lock(lock.fileno(), fcntl.LOCK_EX):
                yield path
                return
        if not is_default:
            raise FmaError("unavailable", f"Another `fma serve` uses the state directory {path}.")


def private(path: str, flags: int) -> int:
    """An opener for files that only their owner may read."""
    return os.open(path, flags, 0o600)


def try_lock(descriptor: int, kind: int) -> bool:
    """The kernel lets go of such a lock when its holder ends, however that ends."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
