"""These functions find, adopt and signal processes, and share memory, as only Linux can."""

import ctypes
import io
import os
import resource
import signal
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_MFD_CLOEXEC = 1
_OPEN_FILES = 65535  # vLLM asks for as many.


def die_with_parent(number: signal.Signals = signal.SIGKILL) -> None:
    """Have the kernel send a signal to this process when its parent dies."""
    _prctl(_PR_SET_PDEATHSIG, number)


def raise_with_default_action(number: int) -> None:
    """Send this process a signal, whatever handler it has. Any thread may call this."""
    # Python's `signal.signal` works only in the main thread.
    ctypes.CDLL(None).signal(number, ctypes.c_void_p(signal.SIG_DFL))
    signal.raise_signal(number)


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent dies."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def allow_many_open_files() -> None:
    """Raise the usual limit of 1,024 open files, of which each weight image takes two."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


def memory_file(name: str) -> BinaryIO:
    """Return a new memfd. Conda's builds of Python have no `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return os.fdopen(descriptor, "r+b")


def descendants(root: int) -> list[int]:
    """Return the ids of the children of process `root`, of their children, and so on."""
    children = defaultdict(list)
    # Every start waits for this search, which pathlib would make several times slower.
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):  # noqa: PTH208
        with suppress(OSError, IndexError):  # The process has ended since it was listed.
            _, parent = _state_and_parent(pid)
            children[parent].append(pid)
    found = list(children[root])
    for pid in found:  # The loop also visits the ids that it appends.
        found.extend(children[pid])
    return found


def is_stopped(pid: int) -> bool:
    """Return whether a signal or a debugger has stopped the process."""
    with suppress(OSError, IndexError):
        state, _ = _state_and_parent(pid)
        return state in (b"T", b"t")
    return False


def has_killed_child() -> bool:
    """Return whether SIGKILL or SIGTERM has ended a child that has not been reaped yet."""
    with suppress(ChildProcessError):
        if child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            was_killed = child.si_code == os.CLD_KILLED
            return was_killed and child.si_status in (signal.SIGKILL, signal.SIGTERM)
    return False


def writers_to(pipe_inode: int) -> list[int]:
    """Return the ids of the processes whose standard output or standard error is that pipe."""
    pipe = f"pipe:[{pipe_inode}]"
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if any(str((entry / "fd" / fd).readlink()) == pipe for fd in ("1", "2")):
                found.append(int(entry.name))
    return found


def kill(pids: Iterable[int]) -> None:
    """Send SIGKILL to those of the processes that still exist."""
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def terminate_outside_group(pids: Iterable[int], leader: int) -> None:
    """Send SIGTERM to those of the processes that are not in the process group of `leader`."""
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            if os.getpgid(pid) != leader:
                os.kill(pid, signal.SIGTERM)


def signal_group(leader: int, number: signal.Signals) -> None:
    """Send a signal to the process group of `leader`, if that group still exists."""
    with suppress(ProcessLookupError):
        os.killpg(leader, number)


def _state_and_parent(pid: int) -> tuple[bytes, int]:
    with io.FileIO(f"/proc/{pid}/stat") as file:
        # These fields follow the process's name, which is in parentheses and may hold anything.
        _, _, after_name = file.read(4096).rpartition(b")")
    fields = after_name.split(maxsplit=2)
    return fields[0], int(fields[1])


def _prctl(option: int, value: int) -> None:
    arguments = map(ctypes.c_ulong, (value, 0, 0, 0))
    if ctypes.CDLL(None, use_errno=True).prctl(option, *arguments) != 0:
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")
