"""The zygote's side: import once, then fork a worker for each job that the launcher sends."""

import ctypes
import gc
import json
import os
import pkgutil
import signal
import socket
import sys
from typing import Any

from fma_ray.processes import keeper, linux

MAX_MESSAGE_BYTES = 2**17


def main(control_fd: int) -> None:
    linux.die_with_parent()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # Ray blocks SIGINT in all that it starts.
    with socket.socket(fileno=control_fd) as control:
        setup = json.loads(control.recv(MAX_MESSAGE_BYTES))
        sys.path.append(str(os.path.realpath(os.curdir)))
        if setup["preload"]:
            gc.disable()  # Imports make little garbage, and looking for it slows them by a fifth.
            pkgutil.resolve_name(setup["preload"]["function"])(**setup["preload"]["arguments"])
            # Collections would touch, and so copy, every page that the forks could have shared.
            gc.freeze()
            gc.enable()
        if setup["check_cuda"] and (code := cuda_status_after_fork()):
            sys.exit(f"CUDA does not initialise in a fork of this process (cuInit gave {code}).")
        control.send(b"ready")
        job, fd = _fork_on_request(control)
    os.environ.update(job["env"])
    with socket.socket(fileno=fd) as sock:
        pkgutil.resolve_name(job["function"])(sock, **job["arguments"])


def _fork_on_request(control: socket.socket) -> tuple[dict[str, Any], int]:
    """Return a job and its socket, in the worker that is to run it."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then collects the keepers.
    while True:
        message, fds, _, _ = socket.recv_fds(control, MAX_MESSAGE_BYTES, 3)
        if not message:
            os._exit(0)
        lifeline_fd, log_fd, job_fd = fds
        sys.stdout.flush()
        if os.fork() == 0:
            control.close()
            os.dup2(log_fd, 1)
            os.dup2(log_fd, 2)
            os.close(log_fd)
            os.set_inheritable(job_fd, False)
            keeper.fork_worker(socket.socket(fileno=lifeline_fd), job_fd)
            return json.loads(message), job_fd
        for fd in fds:
            os.close(fd)


def cuda_status_after_fork() -> int:
    """Try the driver in a canary. It fails there if any import has initialised it here."""
    canary = os.fork()
    if canary == 0:
        code = 255
        try:
            code = min(ctypes.CDLL("libcuda.so.1").cuInit(0), 255)
        finally:
            os._exit(code)
    return os.waitstatus_to_exitcode(os.waitpid(canary, 0)[1])
