"""Copies committed rows to `requests.jsonl`, for log shippers.

Each line has its row's `number`, so the file's last line says where to go on after a crash or a
full disk. A line that was cut off is completed rather than truncated, because a shipper takes a
file that shrinks for a new one, and would send all of it again.
"""

import os
import sqlite3
from contextlib import suppress
from pathlib import Path

import msgspec

from fma_ray.records.log_api import RequestQuery
from fma_ray.state.directory import private_opener
from fma_ray.state.request_log import database, rows

FILE_NAME = "requests.jsonl"
_LINES_AT_ONCE = 2000
_TAIL_BYTES = 32 * 1024  # This is far more than two lines.
_JOB = "json lines"
_HAS_ROW = "SELECT 1 FROM requests WHERE number = ? AND id = ? AND time = ?"


class _Line(msgspec.Struct):
    number: int
    id: str
    time: float


class JsonLines:
    """The file of JSON lines. At `max_bytes` it is renamed, and replaces the one before it."""

    def __init__(self, directory: Path, max_bytes: int) -> None:
        self.path = directory / FILE_NAME
        self._previous = directory / f"{FILE_NAME}.1"
        self._max_bytes = max_bytes
        self._exported = 0  # The last row that is known to have been written.
        self.just_committed: rows.Numbered = {}  # This saves reading those rows back.

    def export(self, connection: sqlite3.Connection) -> bool:
        """Append the next rows, and return whether there may be more."""
        cut_off = self._find_end(connection)
        found, self.just_committed = self.just_committed, {}
        if min(found, default=None) != self._exported + 1:
            query = RequestQuery(after=self._exported, limit=_LINES_AT_ONCE)
            found = rows.select(connection, query)
        if not found:
            return False
        text = b"".join(
            b'{"number":%d,%b\n' % (number, msgspec.json.encode(record)[1:])
            for number, record in found.items()
        )
        with open(self.path, "ab", opener=private_opener) as file:
            file.write(text.removeprefix(cut_off) if text.startswith(cut_off) else b"\n" + text)
            file.flush()
            os.fsync(file.fileno())
            is_full = file.tell() >= self._max_bytes
        self._exported = max(found)
        if is_full:
            self.path.replace(self._previous)
        return self._exported < rows.last_number(connection)

    def skip_all(self, connection: sqlite3.Connection) -> None:
        """Leave out all the rows that there are now."""
        self._exported = rows.last_number(connection)

    def save_progress(self, connection: sqlite3.Connection) -> None:
        """Keep the last exported row's number in the database, in case the files are removed."""
        if self._exported > database.progress(connection, _JOB):  # Another server may be ahead.
            database.set_progress(connection, _JOB, self._exported)

    def _find_end(self, connection: sqlite3.Connection) -> bytes:
        """Find the last row that any server has written, and return the text after its line."""
        self._exported = max(self._exported, database.progress(connection, _JOB))
        *lines, cut_off = _tail(self.path).split(b"\n")
        lines = lines or _tail(self._previous).splitlines()
        with suppress(IndexError, msgspec.DecodeError):
            last = msgspec.json.decode(lines[-1], type=_Line)
            # The line may be from a database that has been replaced, which had its own numbers.
            if connection.execute(_HAS_ROW, [last.number, last.id, last.time]).fetchone():
                self._exported = max(self._exported, last.number)
        return cut_off


def _tail(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
            return file.read()
    except FileNotFoundError:
        return b""
