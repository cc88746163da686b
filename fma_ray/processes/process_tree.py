"""This is the launcher's handle on a forked job: the launcher's end of the liveness socket."""

import asyncio
import signal
from contextlib import suppress

from fma_ray.processes import linux
from fma_ray.processes.log import LogPipe, ProcessLog
from fma_ray.tasks import Tasks

# asyncio holds only weak references to tasks. Without this set, the garbage collector would destroy
# the task of a tree that its caller has dropped, and the tree's log pipe would stay open.
_EXIT_WATCHERS = Tasks()


class ProcessTree:
    """A job process and all of its descendants. `Zygote.fork` creates one.

    `ended` is a task that finishes only when the whole tree is gone. Its result says how the job
    process ended, in words that can follow a subject, such as "exited with code 1". Await it
    through `asyncio.shield`, since others may be waiting for it too.
    """

    def __init__(
        self,
        pid: int,
        *,
        liveness_reader: asyncio.StreamReader,
        liveness_writer: asyncio.StreamWriter,
        output: LogPipe,
    ) -> None:
        self.pid = pid
        self.exit_code: int | None = None  # It stays None if the supervisor dies first.
        self._liveness_reader = liveness_reader
        self._liveness_writer = liveness_writer
        self._output = output
        self.ended: asyncio.Task[str] = _EXIT_WATCHERS.spawn(self._wait_for_exit())

    def pids(self) -> list[int]:
        """Return the ids of the tree's processes. This is slow, as it scans all of /proc."""
        return [self.pid, *linux.descendants(self.pid)]

    def redirect_output(self, log: ProcessLog) -> None:
        """Send all of the tree's further output to another log."""
        self._output.redirect(log)

    def terminate(self) -> None:
        """Tell the supervisor to end the tree, without waiting for that."""
        if not self._liveness_writer.is_closing():
            with suppress(OSError):
                self._liveness_writer.write_eof()

    async def _wait_for_exit(self) -> str:
        try:
            # Reading to the end of the stream also waits for the supervisor itself to exit.
            self.exit_code = int(await self._liveness_reader.read())
        except (ValueError, OSError):
            self._kill_without_supervisor()
            return "lost its supervisor process"
        finally:
            self._liveness_writer.close()
            self._output.close()
        return describe_exit(self.exit_code)

    def _kill_without_supervisor(self) -> None:
        linux.signal_group(self.pid, signal.SIGKILL)
        # A process that has left the group can still be found by the log pipe that it inherited.
        linux.kill(linux.writers_to(self._output.inode))


def describe_exit(exit_code: int) -> str:
    """Say how a process ended, in words that can follow a subject."""
    if exit_code < 0:
        return f"was ended by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return f"exited with code {exit_code}"
