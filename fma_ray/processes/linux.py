"""What Linux offers for keeping hold of a process tree."""

import ctypes
import os
import signal
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent dies."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def descendants(root: int) -> list[int]:
    children = defaultdict(list)
    for entry in Path("/proc").iterdir():
        if entry.name.isdigit():
            with suppress(OSError, IndexError):  # It ended meanwhile.
                children[int(_stat(entry.name)[1])].append(int(entry.name))
    found = list(children[root])
    for pid in found:
        found.extend(children[pid])
    return found


def is_stopped(pid: int) -> bool:
    """Whether a signal or a debugger holds it."""
    with suppress(OSError, IndexError):
        return _stat(str(pid))[0] in (b"T", b"t")
    return False


def has_killed_child() -> bool:
    """Whether a child that nobody has collected yet was ended by SIGKILL or SIGTERM."""
    with suppress(ChildProcessError):
        if child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            was_killed = child.si_code == os.CLD_KILLED
            return was_killed and child.si_status in (signal.SIGKILL, signal.SIGTERM)
    return False


def writers_to(pipe_inode: int) -> list[int]:
    """The processes whose standard output or error is that pipe."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if f"pipe:[{pipe_inode}]" in (str((entry / "fd" / fd).readlink()) for fd in "12"):
                found.append(int(entry.name))
    return found


def kill(pids: Iterable[int]) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def signal_group(leader: int, number: signal.Signals) -> None:
    with suppress(ProcessLookupError):
        os.killpg(leader, number)


def _stat(pid: str) -> list[bytes]:
    """Return the fields of a process from its state on. Its name, before, may hold anything."""
    return Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()


def _prctl(option: int, value: int) -> None:
    arguments = map(ctypes.c_ulong, (value, 0, 0, 0))
    if ctypes.CDLL(None, use_errno=True).prctl(option, *arguments) != 0:
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")
