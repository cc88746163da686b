"""A supervisor is the parent of one job process, and ends that process's whole tree.

It acts when the job process exits, or when the launcher's end of the liveness socket closes. The
kernel closes that end when the launcher dies, however it dies, so no process outlives its launcher.

The supervisor writes two lines to the liveness socket: the job process's id, and then its exit code
once the whole tree is gone. `process_tree.ProcessTree` is the other end.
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

# The job's children get this long to clean up. SIGKILL would leave their shared-memory files.
_GRACE_S = 3.0
_POLL_INTERVAL_S = 0.1
_LOG_FD = 2


def fork_supervised(liveness_socket: socket.socket, job_fd: int) -> None:
    """Fork, and return only in the child. The calling process becomes that child's supervisor.

    The child gets a temporary directory in $FMA_SCRATCH, which is removed when its tree has ended.
    """
    os.setsid()
    linux.adopt_orphans()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    scratch_directory = tempfile.mkdtemp(prefix="fma-")
    os.environ["FMA_SCRATCH"] = scratch_directory
    job_pid = os.fork()
    if job_pid == 0:
        liveness_socket.close()
        os.setpgid(0, 0)
        linux.die_with_parent()
        return
    try:
        os.close(job_fd)
        # Both processes set the child's group, so that neither has to wait for the other.
        with suppress(OSError):
            os.setpgid(job_pid, job_pid)
        _Supervisor(liveness_socket, job_pid).run()
    finally:
        shutil.rmtree(scratch_directory, ignore_errors=True)
        os._exit(0)


def _note(line: str) -> None:
    """Add a line to the job's log, unless that would fail or block because nobody reads it."""
    with suppress(OSError):
        _, writable, _ = select.select([], [_LOG_FD], [], 0)
        if writable:
            os.write(_LOG_FD, f"[fma] {line}\n".encode())


class _Supervisor:
    def __init__(self, liveness_socket: socket.socket, job_pid: int) -> None:
        self._liveness_socket = liveness_socket
        self._job_pid = job_pid
        self._exit_code: int | None = None
        self._got_sigterm = False
        # Each signal that has a handler writes a byte to this pipe, which ends a `select`.
        self._signal_fd, wakeup_fd = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(wakeup_fd, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, self._on_sigterm)

    def run(self) -> None:
        """Wait until the job or the launcher ends, and then end every process that is left."""
        self._tell_launcher(self._job_pid)
        while self._reap_children() and self._exit_code is None and not self._got_sigterm:
            # The launcher never writes to the socket, so it is readable only once it has closed.
            if self._liveness_socket in self._wait(self._liveness_socket):
                break
        self._end_tree()
        self._tell_launcher(self._exit_code)

    def _end_tree(self) -> None:
        # The job process gets no grace, because on SIGTERM vLLM's server would send SIGKILL to its
        # children before they have cleaned up.
        if self._exit_code is None:
            os.kill(self._job_pid, signal.SIGKILL)
        linux.signal_group(self._job_pid, signal.SIGTERM)
        # A stopped process does not handle SIGTERM until it continues.
        linux.signal_group(self._job_pid, signal.SIGCONT)
        # Daemons have left the group. The search for them is slow, and few trees need it.
        if self._outlasts(_POLL_INTERVAL_S):
            linux.terminate_outside_group(linux.descendants(os.getpid()), self._job_pid)
        if self._outlasts(_GRACE_S - _POLL_INTERVAL_S):
            _note(
                f"A child process is still running {_GRACE_S:g} s after SIGTERM. Sending SIGKILL."
            )
        while self._reap_children():
            linux.kill(linux.descendants(os.getpid()))
            self._wait(timeout_s=_POLL_INTERVAL_S)

    def _outlasts(self, timeout_s: float) -> bool:
        """Wait for the tree to end, and return whether any of it is left after `timeout_s`."""
        deadline = time.monotonic() + timeout_s
        while self._reap_children():
            if (left_s := deadline - time.monotonic()) <= 0:
                return True
            self._wait(timeout_s=left_s)
        return False

    def _reap_children(self) -> bool:
        """Reap the children that have exited, and return whether any are still running."""
        while True:
            try:
                pid, wait_status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid == self._job_pid:
                self._exit_code = os.waitstatus_to_exitcode(wait_status)

    def _wait(self, *sockets: socket.socket, timeout_s: float | None = None) -> list[object]:
        """Wait for a signal, or for one of `sockets` to be readable. Return what is readable."""
        sources: list[int | socket.socket] = [self._signal_fd, *sockets]
        readable, _, _ = select.select(sources, [], [], timeout_s)
        with suppress(BlockingIOError):
            os.read(self._signal_fd, 4096)
        return list(readable)

    def _on_sigterm(self, *_: object) -> None:
        self._got_sigterm = True

    def _tell_launcher(self, number: int | None) -> None:
        with suppress(OSError):  # The launcher is gone.
            self._liveness_socket.sendall(f"{number}\n".encode())
