"""The launcher's side: start a zygote, fork workers from it, and end them."""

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
from fma_ray.processes.log import Log, LogPipe
from fma_ray.tasks import Tasks

_BOOT_SCRIPT = Path(__file__).with_name("boot.py")
# asyncio would collect the task of a process that its caller has let go, with its pipe still open.
_WATCHERS = Tasks()


class ZygoteError(Exception):
    """The zygote cannot fork. The message ends with what it last printed."""


@dataclass(frozen=True)
class Call:
    function: str  # As `module:name`.
    arguments: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Interpreter:
    """All that is fixed once a Python process has started and imported its modules."""

    python: str
    env: tuple[tuple[str, str], ...]
    directory: str | None = None


class Process:
    """A worker and everything that it starts."""

    def __init__(
        self, pid: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, output: LogPipe
    ) -> None:
        self.pid = pid
        self.exit_code: int | None = None
        self._lifeline = writer
        # Its result says how the worker ended, and comes only when the whole tree is gone.
        self.ended: asyncio.Task[str] = _WATCHERS.spawn(self._watch(reader, output))

    def pids(self) -> list[int]:
        return [self.pid, *linux.descendants(self.pid)]

    def terminate(self) -> None:
        if not self._lifeline.is_closing():
            with suppress(OSError):
                self._lifeline.write_eof()

    async def _watch(self, reader: asyncio.StreamReader, output: LogPipe) -> str:
        try:
            code = self.exit_code = int(await reader.read())  # Then the keeper is gone too.
        except (ValueError, OSError):
            linux.signal_group(self.pid, signal.SIGKILL)
            linux.kill(linux.writers_to(output.inode))  # Those that had left the group.
            return "lost its keeper process"
        finally:
            self._lifeline.close()
            output.close()
        if code < 0:
            return f"was ended by signal {-code} ({signal.strsignal(-code)})"
        return f"exited with code {code}"


class Zygote:
    """A clean process to fork from. With nothing to preload, its forks are fresh processes."""

    def __init__(
        self,
        interpreter: Interpreter,
        log: Log,
        preload: Call | None = None,
        *,
        check_cuda: bool = False,
    ) -> None:
        self._log = log
        self._output = LogPipe(log)
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._control.setblocking(False)
        setup = {"preload": preload and asdict(preload), "check_cuda": check_cuda}
        self._control.send(json.dumps(setup).encode())
        try:
            self._process = subprocess.Popen(
                [interpreter.python, "-P", _BOOT_SCRIPT, str(theirs.fileno())],
                env=dict(interpreter.env),
                cwd=interpreter.directory,
                stdin=subprocess.DEVNULL,
                stdout=self._output.write_fd,
                stderr=self._output.write_fd,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        except OSError as error:
            self._control.close()
            raise ZygoteError(f"Cannot run {interpreter.python}: {error.strerror}.") from error
        finally:
            theirs.close()
            os.close(self._output.write_fd)
        self.pid = self._process.pid
        self._greeting = asyncio.create_task(self._await_greeting())

    @property
    def loaded(self) -> bool:
        return self._greeting.done() and self._greeting.result()

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    async def ready(self) -> None:
        """Wait for the imports."""
        if not await asyncio.shield(self._greeting):
            raise self._error("ended while it loaded")

    async def fork(
        self, job: Call, sock: socket.socket, log: Log, env: Mapping[str, str] | None = None
    ) -> Process:
        """Run `job` in a new worker, with a copy of `sock` as its first argument."""
        await self.ready()
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_unix_connection(sock=ours)
        output = LogPipe(log)
        try:
            try:
                message = json.dumps({**asdict(job), "env": env or {}}).encode()
                fds = [theirs.fileno(), output.write_fd, sock.fileno()]
                socket.send_fds(self._control, [message], fds)
            finally:
                theirs.close()
                os.close(output.write_fd)
            return Process(int(await reader.readline()), reader, writer, output)
        except BaseException as error:
            writer.close()
            if isinstance(error, OSError | ValueError):
                raise self._error("did not fork") from error
            raise

    async def close(self) -> None:
        """End the zygote. Its workers go on: each has its own keeper."""
        if self.running:
            linux.signal_group(self.pid, signal.SIGKILL)
        await asyncio.shield(self._greeting)
        await asyncio.to_thread(self._process.wait)
        self._control.close()
        self._output.close()

    async def _await_greeting(self) -> bool:
        with suppress(OSError):
            if await asyncio.get_running_loop().sock_recv(self._control, 16):
                return True
        await asyncio.to_thread(self._process.wait)  # Its traceback comes after the socket closes.
        self._output.close()
        return False

    def _error(self, what: str) -> ZygoteError:
        return ZygoteError(f"Its Python process {what}:\n{self._log.tail(8)}")
