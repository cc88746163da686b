"""This module collects a process's output, masks its secrets, and bounds its size."""

import asyncio
import codecs
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from fma_ray import masking

_MAX_MEMORY_BYTES = 256 * 2**10
_MAX_FILE_BYTES = 8 * 2**20
_MAX_TAIL_LINE_LENGTH = 500
_MAX_EARLIER_ERRORS = 3
_TERMINAL_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# The last line of a Python traceback, such as `torch.OutOfMemoryError: CUDA out of memory`.
_ERROR_LINE = re.compile(r"(?<!\S)(?:[a-z_.]{1,80}\.)?[A-Z]\w{0,40}Error: .{1,500}")


class ProcessLog:
    """The output of one process tree, with its secrets masked.

    The latest output stays in memory, for `fma logs` and for error messages. If there is a `path`,
    all output is also appended to that file, which is renamed to `path`.1 whenever it is full.
    """

    def __init__(self, path: Path | None, secrets: Iterable[str] = ()) -> None:
        self._path = path
        self._secrets = list(secrets)
        self._withheld = ""  # The end of the output so far, if it may be the beginning of a secret.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._recent = bytearray()
        self.end_offset = 0  # The number of bytes that have ever been appended.

    def add_secrets(self, *secrets: str) -> None:
        """Mask these too, in the output that is still to come."""
        self._secrets = list(dict.fromkeys([*self._secrets, *secrets]))

    def hand_over(self, successor: "ProcessLog") -> None:
        """Have another log go on with the same process's output, and mask the same secrets."""
        successor.add_secrets(*self._secrets)
        self._withheld, successor._withheld = "", self._withheld
        self._decoder, successor._decoder = successor._decoder, self._decoder

    def mask(self, text: str) -> str:
        """Return `text` without this log's secrets."""
        return masking.mask(text, self._secrets)

    def write(self, data: bytes) -> None:
        """Add a process's output. A secret is masked even if it is split between two calls."""
        text = self._withheld + self._decoder.decode(data)
        length = masking.maskable_length(text, self._secrets)
        self._withheld = text[length:]
        self._append(text[:length])

    def flush(self) -> None:
        """Add the output that was withheld, once the process has ended.

        The process may have ended in the middle of a secret, so all but a short rest is masked.
        """
        is_short = len(self._withheld) < masking.MIN_SECRET_LENGTH
        self._append(self._withheld if is_short else masking.MASK)
        self._withheld = ""

    def note(self, line: str) -> None:
        """Add a line from fma-ray itself. During a start, users see the last line as progress."""
        self._append(f"[fma] {line}\n")

    def text(self, offset: int = 0) -> str:
        """Return the output from `offset` on, or as much of that as is still in memory."""
        first_offset = self.end_offset - len(self._recent)
        data = self._recent[max(0, offset - first_offset) :]
        return _TERMINAL_ESCAPE.sub("", data.decode(errors="replace"))

    def tail(self, lines: int = 20) -> str:
        """Return the last lines that are not blank, with long ones cut short."""
        kept = [line[:_MAX_TAIL_LINE_LENGTH] for line in self.text().splitlines() if line.strip()]
        return "\n".join(kept[-lines:])

    def error_tail(self) -> str:
        """Return the tail, preceded by the last few Python errors that are not in it.

        When a child process fails, its parent's traceback often pushes the cause out of the tail.
        """
        tail = self.tail()
        errors = dict.fromkeys(_ERROR_LINE.findall(self.text()))
        # Only an error's beginning is compared, because the tail cuts long lines short.
        earlier = [error for error in errors if error[:200] not in tail]
        if not earlier:
            return tail
        return "\n".join([*earlier[-_MAX_EARLIER_ERRORS:], "...", tail])

    def delete_files(self) -> None:
        """Remove the log's files. Any later output is kept only in memory."""
        if self._path is None:
            return
        for path in (self._path, _rotated(self._path)):
            with suppress(OSError):
                path.unlink()
        self._path = None

    def _append(self, text: str) -> None:
        data = self.mask(text).encode(errors="replace")
        self._recent += data
        del self._recent[:-_MAX_MEMORY_BYTES]
        self.end_offset += len(data)
        if data and self._path:
            with suppress(OSError):  # A full disk must not stop an engine.
                _append_to_file(self._path, data)


class LogPipe:
    """A pipe that copies a child's output into a log. Give the child `write_fd`, then close it."""

    def __init__(self, log: ProcessLog) -> None:
        self._log = log
        self._read_fd, self.write_fd = os.pipe()
        self.inode = os.fstat(self._read_fd).st_ino
        self._closed = False
        os.set_blocking(self._read_fd, False)
        asyncio.get_running_loop().add_reader(self._read_fd, self._copy_to_log)

    def redirect(self, log: ProcessLog) -> None:
        """Copy all further output to another log."""
        if not self._closed:
            self._copy_to_log()
        self._log.hand_over(log)
        self._log = log

    def close(self) -> None:
        """Copy the output that is still in the pipe, and stop reading."""
        if not self._closed:
            self._copy_to_log()
        self._stop_reading()

    def _copy_to_log(self) -> None:
        with suppress(BlockingIOError):
            if data := os.read(self._read_fd, 2**20):
                self._log.write(data)
            else:
                self._stop_reading()

    def _stop_reading(self) -> None:
        if not self._closed:
            self._closed = True
            self._log.flush()
            asyncio.get_running_loop().remove_reader(self._read_fd)
            os.close(self._read_fd)


def _append_to_file(path: Path, data: bytes) -> None:
    # Only the file's owner may read it, because an engine may log prompts.
    with open(path, "ab", opener=partial(os.open, mode=0o600)) as file:
        file.write(data)
        if file.tell() > _MAX_FILE_BYTES:
            path.replace(_rotated(path))


def _rotated(path: Path) -> Path:
    return Path(f"{path}.1")
