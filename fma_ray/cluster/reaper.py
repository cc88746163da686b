"""The reaper is a small process that cleans up after a local Ray whose driver was killed.

Most of Ray dies with its driver, but its two agents would go on calling the dead head for a minute.
This file is also the reaper's program, so it imports only the standard library.
"""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress


@contextmanager
def reaped_if_killed(pids: Iterable[int], directory: str) -> Iterator[None]:
    """Have `pids` killed and `directory` removed if this process dies inside the block."""
    with ExitStack() as stack:
        pidfds = []  # Unlike a process id, a pidfd never comes to mean another process.
        for pid in pids:
            with suppress(OSError):  # The process has ended, or the kernel is older than 5.3.
                pidfd = os.pidfd_open(pid)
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
        with suppress(OSError):
            signal.pidfd_send_signal(int(pidfd), signal.SIGKILL)
    shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    _reap(*sys.argv[1:])
