"""This is the launcher's handle on a zygote: it starts the zygote, and asks it to fork jobs.

`forkserver` is the code at the other end of the control socket, and describes the messages.
"""

import asyncio
import json
import os
import signal
import socket
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fma_ray.processes import linux
from fma_ray.processes.log import LogPipe, ProcessLog
from fma_ray.processes.process_tree import ProcessTree

_BOOT_SCRIPT = Path(__file__).with_name("boot.py")
_LOG_LINES_IN_ERRORS = 8


class ZygoteError(Exception):
    """A zygote cannot run, or cannot fork. The message may end with the last lines of its log."""


@dataclass(frozen=True)
class Job:
    """A function to call in a zygote, or in a fork of one."""

    function: str  # Its import path, as `module:name`.
    arguments: Mapping[str, Any] = field(default_factory=dict)  # They travel as JSON.


@dataclass(frozen=True)
class InterpreterSpec:
    """How to run Python: the settings that are fixed once a process has imported its modules."""

    python: str
    env: tuple[tuple[str, str], ...]  # Pairs, so that the spec can be a dictionary's key.
    directory: str | None = None


class Zygote:
    """A Python process that runs `preload` once, and then forks a process for each job.

    Without `preload` it imports nothing, so a fork of it is the same as a fresh process. With
    `check_cuda`, it exits after its imports unless a fork of it can still initialise CUDA.
    """

    def __init__(
        self,
        interpreter: InterpreterSpec,
        log: ProcessLog,
        preload: Job | None = None,
        *,
        check_cuda: bool = False,
    ) -> None:
        self._log = log
        self._output = LogPipe(log)
        self._control, zygotes_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._control.setblocking(False)
        setup = {"preload": asdict(preload) if preload else None, "check_cuda": check_cuda}
        self._control.send(json.dumps(setup).encode())
        try:
            self._process = _run_boot_script(
                interpreter, control_fd=zygotes_end.fileno(), output_fd=self._output.write_fd
            )
        except OSError as error:
            self._control.close()
            raise ZygoteError(f"Cannot run {interpreter.python}: {error.strerror}.") from error
        finally:
            zygotes_end.close()
            os.close(self._output.write_fd)
        self._became_ready = asyncio.create_task(self._wait_for_ready_message())

    @property
    def is_loaded(self) -> bool:
        """Whether it has finished its imports. This stays true if it exits afterwards."""
        return self._became_ready.done() and self._became_ready.result()

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    async def ready(self) -> None:
        """Wait until it has finished its imports. Raise ZygoteError if it exits first."""
        if not await asyncio.shield(self._became_ready):
            raise self._error("exited while it was loading its libraries")

    async def fork(
        self,
        job: Job,
        job_socket: socket.socket,
        log: ProcessLog,
        env: Mapping[str, str] | None = None,
    ) -> ProcessTree:
        """Run `job` in a new process, with a duplicate of `job_socket` as its first argument.

        `env` is set after the fork, so it has no effect on what was read during the imports.
        """
        await self.ready()
        launchers_end, supervisors_end = socket.socketpair()
        reader, writer = await asyncio.open_unix_connection(sock=launchers_end)
        output = LogPipe(log)
        try:
            try:
                message = json.dumps({**asdict(job), "env": env or {}}).encode()
                fds = [supervisors_end.fileno(), output.write_fd, job_socket.fileno()]
                socket.send_fds(self._control, [message], fds)
            finally:
                supervisors_end.close()
                os.close(output.write_fd)
            pid = int(await reader.readline())
        except BaseException as error:
            writer.close()  # If the fork has happened, this makes the supervisor end it.
            if isinstance(error, OSError | ValueError):
                raise self._error("could not start a child process") from error
            raise
        return ProcessTree(pid, liveness_reader=reader, liveness_writer=writer, output=output)

    async def close(self) -> None:
        """End the zygote. The jobs that it has forked go on, each under its own supervisor."""
        if self.is_running:
            linux.signal_group(self._process.pid, signal.SIGKILL)
        await asyncio.shield(self._became_ready)
        await asyncio.to_thread(self._process.wait)
        self._control.close()
        self._output.close()

    async def _wait_for_ready_message(self) -> bool:
        """Return True when the message arrives, or False if the zygote exits without sending it."""
        with suppress(OSError):
            if await asyncio.get_running_loop().sock_recv(self._control, 16):
                return True
        # Python prints a traceback after the socket has closed, so the log is not complete yet.
        await asyncio.to_thread(self._process.wait)
        self._output.close()
        return False

    def _error(self, what_happened: str) -> ZygoteError:
        tail = self._log.tail(_LOG_LINES_IN_ERRORS)
        return ZygoteError(f"The engine's Python process {what_happened}:\n{tail}")


def _run_boot_script(
    interpreter: InterpreterSpec, *, control_fd: int, output_fd: int
) -> subprocess.Popen[bytes]:
    # With -P, Python does not put the script's directory on `sys.path`.
    return subprocess.Popen(
        [interpreter.python, "-P", _BOOT_SCRIPT, str(control_fd)],
        env=dict(interpreter.env),
        cwd=interpreter.directory,
        stdin=subprocess.DEVNULL,
        stdout=output_fd,
        stderr=output_fd,
        pass_fds=[control_fd],
        start_new_session=True,
    )
