"""The keeper: the parent of one worker, there to end the worker's whole tree.

It acts when the worker exits, or when the lifeline closes. The kernel closes that when the launcher
dies, however it dies, so no process outlives its launcher.
"""

import os
import select
import shutil
import signal
import socket
import tempfile
import time
from contextlib import suppress

from fma_ray.processes import linux

# Time for a worker's children to remove their shared-memory files, which SIGKILL would leave.
_GRACE_S = 3.0


def fork_worker(lifeline: socket.socket, worker_fd: int) -> None:
    """Return in a new worker. The calling process stays behind as its keeper, and never returns.

    The lifeline carries two lines: the worker's id, then its exit code once the tree is gone.
    The folder $FMA_SCRATCH is the worker's, and goes with it.
    """
    os.setsid()
    linux.adopt_orphans()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    scratch = os.environ["FMA_SCRATCH"] = tempfile.mkdtemp(prefix="fma-")
    worker = os.fork()
    if worker == 0:
        lifeline.close()
        os.setpgid(0, 0)
        linux.die_with_parent()
        return
    try:
        os.close(worker_fd)
        with suppress(OSError):  # Both sides set it, so that neither has to wait for the other.
            os.setpgid(worker, worker)
        _Keeper(lifeline, worker).run()
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)


class _Keeper:
    def __init__(self, lifeline: socket.socket, worker: int) -> None:
        self._lifeline = lifeline
        self._worker = worker
        self._exit_code: int | None = None
        self._told_to_stop = False
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, self._stop)

    def run(self) -> None:
        self._report(self._worker)
        while self._reap() and self._exit_code is None and not self._told_to_stop:
            if self._lifeline in self._wait(None, self._lifeline):
                break
        self._end_tree()
        self._report(self._exit_code)

    def _end_tree(self) -> None:
        # Given the chance, vLLM's server would SIGKILL its children before they have cleaned up.
        if self._exit_code is None:
            os.kill(self._worker, signal.SIGKILL)
        linux.signal_group(self._worker, signal.SIGTERM)
        linux.signal_group(self._worker, signal.SIGCONT)  # A stopped one would not hear that.
        deadline = time.monotonic() + _GRACE_S
        while self._reap():
            if time.monotonic() >= deadline:
                linux.kill(linux.descendants(os.getpid()))
            self._wait(0.1)

    def _reap(self) -> bool:
        """Collect the children that have ended, and say whether any remain."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._worker:
                    self._exit_code = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return False
        return True

    def _wait(self, timeout_s: float | None, *others: socket.socket) -> list[object]:
        """Wait for a signal, or for one of `others` to be readable."""
        sources: list[int | socket.socket] = [self._signals, *others]
        ready, _, _ = select.select(sources, [], [], timeout_s)
        with suppress(BlockingIOError):
            os.read(self._signals, 4096)
        return list(ready)

    def _stop(self, *_: object) -> None:
        self._told_to_stop = True

    def _report(self, number: int | None) -> None:
        with suppress(OSError):  # The launcher is gone.
            self._lifeline.sendall(f"{number}\n".encode())
