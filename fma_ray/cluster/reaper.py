"""The reaper is a small process that cleans up after a local Ray whose driver was killed.

Most of Ray dies with its driver, but its two agents would go on calling the dead head for a minute.
This file is also the reaper's program, so it imports only the standard library.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

# These system calls go by number, because conda's builds of Python have no functions for them.
_PIDFD_SEND_SIGNAL = 424
_PIDFD_OPEN = 434


@contextmanager
def reaped_if_killed(pids: Iterable[int], directory: str) -> Iterator[None]:
    """Have `pids` killed and `directory` removed if this process dies inside the block."""
    with ExitStack() as stack:
        pidfds = []  # Unlike a process id, a pidfd never comes to mean another process.
        for pid in pids:
            # This fails if the process has ended, or if the kernel is older than 5.3.
            if (pidfd := _system_call(_PIDFD_OPEN, pid, 0)) >= 0:
                stack.callback(os.close, pidfd)
                pidfds.append(pidfd)
        command = [sys.executable, "-IS", __file__, directory, *map(str, pidfds)]
        reaper = subprocess.Popen(
            command, stdin=subprocess.PIPE, pass_fds=pidfds, start_new_session=True
        )
        stack.enter_context(reaper)
        stack.callback(reaper.kill)
        yield


def _reap(directory: str, *pidfds: str) -> None:
    sys.stdin.read()  # The driver holds the pipe's other end, so this returns when it dies.
    for pidfd in pidfds:
        _system_call(_PIDFD_SEND_SIGNAL, int(pidfd), signal.SIGKILL, 0, 0)
    shutil.rmtree(directory, ignore_errors=True)


def _system_call(*arguments: int) -> int:
    return int(ctypes.CDLL(None).syscall(*map(ctypes.c_long, arguments)))


if __name__ == "__main__":
    _reap(*sys.argv[1:])
