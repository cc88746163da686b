"""A small process that clears up after a local Ray whose driver has been killed outright.

Most of Ray dies with its driver. Its two agents would go on calling the dead head for a minute.
"""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress


@contextmanager
def sweeping(pids: Iterable[int], folder: str) -> Iterator[None]:
    """If this process dies meanwhile, `pids` are killed and `folder` is removed."""
    with ExitStack() as stack:
        fds = []
        for pid in pids:
            with suppress(OSError):  # It has ended, or the kernel is older than 5.3.
                fds.append(os.pidfd_open(pid))  # Unlike an id, it never comes to mean another.
                stack.callback(os.close, fds[-1])
        command = [sys.executable, "-IS", __file__, folder, *map(str, fds)]
        sweeper = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=fds, start_new_session=True)
        )
        stack.callback(sweeper.kill)
        yield


if __name__ == "__main__":
    sys.stdin.read()
    for fd in sys.argv[2:]:
        with suppress(OSError):
            signal.pidfd_send_signal(int(fd), signal.SIGKILL)
    shutil.rmtree(sys.argv[1], ignore_errors=True)
