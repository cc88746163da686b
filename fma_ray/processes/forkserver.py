"""This code runs inside a zygote: it imports once, then forks for each job that the launcher sends.

The control socket carries JSON messages. The first says what to import, and the zygote answers it
with `ready`. Each later one is a job, and comes with three file descriptors: the liveness socket,
the log pipe and the job's own socket. `zygote.Zygote` is the other end.
"""

import ctypes
import gc
import json
import os
import pkgutil
import signal
import socket
import sys
from typing import Any

from fma_ray.processes import linux, supervisor

_MAX_MESSAGE_BYTES = 2**17


def main(control_fd: int) -> None:
    """Be a zygote. Only a job process returns from this function, once its job has finished."""
    linux.die_with_parent()
    # Ray blocks SIGINT in every process that it starts, and children inherit the mask.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    with socket.socket(fileno=control_fd) as control:
        setup = json.loads(control.recv(_MAX_MESSAGE_BYTES))
        # A custom engine's module may be in the config's directory, which is the current one.
        sys.path.append(os.path.realpath(os.curdir))
        if setup["preload"]:
            _preload(setup["preload"])
        if setup["check_cuda"]:
            _exit_unless_forks_can_use_cuda()
        control.send(b"ready")
        job, job_fd = _fork_on_request(control)
    os.environ.update(job["env"])
    with socket.socket(fileno=job_fd) as job_socket:
        pkgutil.resolve_name(job["function"])(job_socket, **job["arguments"])


def cuda_status_after_fork() -> int:
    """Return the status of `cuInit` in a short-lived fork of this process. Success is 0.

    The call fails in the fork if any import has already initialised CUDA in this process.
    """
    child = os.fork()
    if child == 0:
        status = 255  # The largest exit code. It also stands for a driver that does not load.
        try:
            status = min(ctypes.CDLL("libcuda.so.1").cuInit(0), 255)
        finally:
            os._exit(status)
    _, wait_status = os.waitpid(child, 0)
    return os.waitstatus_to_exitcode(wait_status)


def _preload(job: dict[str, Any]) -> None:
    # Imports make little garbage, and the collector's searches for it slow them by a fifth.
    gc.disable()
    pkgutil.resolve_name(job["function"])(**job["arguments"])
    # A collection in a fork would write to, and so copy, every page that the forks could share.
    gc.freeze()
    gc.enable()


def _exit_unless_forks_can_use_cuda() -> None:
    if status := cuda_status_after_fork():
        sys.exit(f"CUDA does not initialise in a fork of this process (cuInit gave {status}).")


def _fork_on_request(control: socket.socket) -> tuple[dict[str, Any], int]:
    """Fork for each job that arrives. In each job process, return the job and its socket.

    The zygote itself stays in this loop until the launcher closes the control socket.
    """
    # With SIGCHLD ignored, the kernel reaps the supervisors when they exit.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        message, fds, _, _ = socket.recv_fds(control, _MAX_MESSAGE_BYTES, maxfds=3)
        if not message:
            os._exit(0)
        liveness_fd, log_fd, job_fd = fds
        sys.stdout.flush()  # Otherwise each fork would print the buffered output again.
        if os.fork() == 0:
            control.close()
            os.dup2(log_fd, 1)
            os.dup2(log_fd, 2)
            os.close(log_fd)
            os.set_inheritable(job_fd, False)
            supervisor.fork_supervised(socket.socket(fileno=liveness_fd), job_fd)
            return json.loads(message), job_fd
        for fd in fds:
            os.close(fd)
