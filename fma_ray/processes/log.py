"""A process's output, bounded in memory and on disk."""

import asyncio
import codecs
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from fma_ray import masking

_MEMORY_BYTES = 256 * 2**10
_FILE_BYTES = 8 * 2**20
_ESCAPE_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_ERROR_LINE = re.compile(r"(?<!\S)(?:[a-z_.]{1,80}\.)?[A-Z]\w{0,40}Error: .{1,500}")


class Log:
    """Keeps the latest output to show, and appends to `path`, whose older half is `path`.1."""

    def __init__(self, path: Path | None, hidden: Iterable[str] = ()) -> None:
        self._path = path
        self._hidden: list[str] = []
        self._held = ""  # Output that may be the beginning of a secret.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._recent = bytearray()
        self._end = 0
        self.hide(*hidden)

    def hide(self, *secrets: str) -> None:
        self._hidden += secrets

    def mask(self, text: str) -> str:
        return masking.mask(text, self._hidden)

    def write(self, data: bytes) -> None:
        """Add a process's output, in which a secret may be split between two calls."""
        text = self._held + self._decoder.decode(data)
        ready = masking.safe_end(text, self._hidden)
        self._held = text[ready:]
        self._append(text[:ready])

    def flush(self) -> None:
        """Call when the process has ended. It may have done so in the middle of a secret."""
        held, self._held = self._held, ""
        self._append(held if len(held) < masking.LEAST_LENGTH else masking.MASK)

    def note(self, line: str) -> None:
        """Add a line of the platform's own."""
        self._append(f"[fma] {line}\n")

    def read(self, offset: int = 0) -> tuple[str, int]:
        """Return what is still held from `offset` on, and the offset to continue from."""
        data = self._recent[max(0, len(self._recent) - (self._end - offset)) :]
        return _ESCAPE_CODES.sub("", data.decode(errors="replace")), self._end

    def tail(self, lines: int = 20) -> str:
        kept = [line[:500] for line in self.read()[0].splitlines() if line.strip()]
        return "\n".join(kept[-lines:])

    def postmortem(self) -> str:
        """The tail, after any errors above it: a parent's traceback buries its child's cause."""
        tail = self.tail()
        errors = dict.fromkeys(_ERROR_LINE.findall(self.read()[0]))
        above = [error for error in errors if error[:200] not in tail][-3:]
        return "\n".join([*above, "...", tail] if above else [tail])

    def delete(self) -> None:
        """Remove its files. Later output is kept in memory only."""
        paths = (self._path, Path(f"{self._path}.1")) if self._path else ()
        self._path = None
        for path in paths:
            with suppress(OSError):
                path.unlink()

    def _append(self, text: str) -> None:
        data = self.mask(text).encode(errors="replace")
        self._recent += data
        del self._recent[:-_MEMORY_BYTES]
        self._end += len(data)
        if data and self._path:
            # Only its owner may read it, since it may hold prompts. A full disk stops no engine.
            private = partial(os.open, mode=0o600)
            with suppress(OSError), open(self._path, "ab", opener=private) as file:
                file.write(data)
                if file.tell() > _FILE_BYTES:
                    self._path.replace(f"{self._path}.1")


class LogPipe:
    """A pipe whose writing end is for a child, and whose contents go to a log."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._read_fd, self.write_fd = os.pipe()
        self.inode = os.fstat(self._read_fd).st_ino
        self._closed = False
        os.set_blocking(self._read_fd, False)
        asyncio.get_running_loop().add_reader(self._read_fd, self._copy)

    def close(self) -> None:
        """Take in the child's last words, and stop reading."""
        if not self._closed:
            self._copy()
        self._release()

    def _copy(self) -> None:
        with suppress(BlockingIOError):
            if data := os.read(self._read_fd, 2**20):
                self._log.write(data)
            else:
                self._release()

    def _release(self) -> None:
        if not self._closed:
            self._closed = True
            self._log.flush()
            asyncio.get_running_loop().remove_reader(self._read_fd)
            os.close(self._read_fd)
