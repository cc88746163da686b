"""The request log in one directory. All of its I/O runs in one thread, and never in the event loop.

The files are opened by the first call that needs them. So a log that cannot be used fails only its
own calls, and works again as soon as the cause is gone.
"""

import asyncio
import fcntl
import logging
import sqlite3
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from fma_ray.config.schema import RequestLog
from fma_ray.errors import FmaError
from fma_ray.records.log_api import (
    LogStore,
    RecordBatch,
    RequestPage,
    RequestQuery,
    UsageGroup,
)
from fma_ray.records.record import RequestRecord, UsageTotal
from fma_ray.state.directory import private_opener
from fma_ray.state.request_log import database, rows, totals
from fma_ray.state.request_log.json_lines import JsonLines
from fma_ray.units import parse_bytes

logger = logging.getLogger(__name__)

LOCK_NAME = "requests.lock"
_decode = msgspec.json.Decoder(RequestRecord).decode

T = TypeVar("T")


class FileLogStore(LogStore):
    """The LogStore of a directory on this node. Every failure is an FmaError."""

    def __init__(self, directory: Path, settings: RequestLog) -> None:
        self._directory = directory
        self._settings = settings
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="request-log")
        self._log: _OpenLog | None = None
        self._is_closed = False

    async def write(self, batch: RecordBatch) -> int:
        """Commit the batch's rows, totals and number together. Return how many rows are new."""
        return await self._run(lambda log: log.write(batch))

    async def maintain(self) -> bool:
        """Export and prune a little, so that queries need not wait. Return whether more is due."""
        return await self._run(_OpenLog.maintain)

    async def requests(self, query: RequestQuery) -> RequestPage:
        return await self._run(lambda log: rows.page(log.connection, query))

    async def usage(self, group: UsageGroup, since_s: float | None) -> list[UsageTotal]:
        now = time.time()
        return await self._run(lambda log: totals.usage(log.connection, group, since_s, now))

    async def close(self) -> None:
        """Finish the JSON lines, and close the files for good."""
        if not self._is_closed:
            self._is_closed = True
            closed = self._thread.submit(self._finish)
            self._thread.shutdown(wait=False)
            await asyncio.wrap_future(closed)

    async def _run(self, work: Callable[["_OpenLog"], T]) -> T:
        if self._is_closed:
            raise FmaError("unavailable", "The request log is closed. Try again shortly.")
        return await asyncio.wrap_future(self._thread.submit(self._run_in_thread, work))

    def _run_in_thread(self, work: Callable[["_OpenLog"], T]) -> T:
        path = self._directory / database.FILE_NAME
        try:
            with _locked(self._directory):
                if self._log and not self._log.is_in_place(path):  # It was moved or deleted.
                    self._log.detach_wal()
                    self._release()
                self._log = self._log or _OpenLog(self._directory, self._settings)
                return work(self._log)
        except (OSError, sqlite3.OperationalError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            message = f"The request log {path} cannot be used: {cause}."
            if "I/O" in message:  # This is all that SQLite says of a quota, or of its -shm file.
                message += " Its disk may be full."
            raise FmaError("unavailable", message) from None
        except (sqlite3.DatabaseError, msgspec.DecodeError):
            self._release()
            advice = "Restore it, or move it away to begin a new one. Neither needs a restart."
            raise FmaError("unavailable", f"The request log {path} is damaged. {advice}") from None

    def _finish(self) -> None:
        if self._log:
            with suppress(FmaError):
                self._run_in_thread(_OpenLog.finish)
        self._release()

    def _release(self) -> None:
        if self._log:
            self._log.connection.close()
        self._log = None


class _OpenLog:
    """The log's files, for as long as they are open."""

    def __init__(self, directory: Path, settings: RequestLog) -> None:
        self._settings = settings
        path = directory / database.FILE_NAME
        self.connection = database.connect(path)
        self._wal_files = [path.with_name(path.name + suffix) for suffix in ("-wal", "-shm")]
        self._inodes = {file: file.stat().st_ino for file in (path, *self._wal_files)}
        self._lines = JsonLines(directory, parse_bytes(settings.json_lines_size))

    def is_in_place(self, file: Path) -> bool:
        """Return whether this path still leads to the file that was opened."""
        return file.exists() and file.stat().st_ino == self._inodes[file]

    def detach_wal(self) -> None:
        """Copy the newest rows into a database that was moved, and remove its write-ahead log.

        SQLite does neither, and would apply that log to a backup that has taken the file's place.
        """
        with suppress(sqlite3.Error):  # Its disk may be full, or it may be damaged.
            self.connection.execute("PRAGMA wal_checkpoint")
        for file in filter(self.is_in_place, self._wal_files):
            file.unlink()

    def write(self, batch: RecordBatch) -> int:
        connection, job = self.connection, f"sender {batch.sender}"
        with database.transaction(connection):
            if batch.number <= database.progress(connection, job):
                return 0
            records = _records_in(batch)
            inserted = rows.insert(connection, records)
            totals.add(connection, [*batch.increments, *totals.increments_of(records)])
            database.set_progress(connection, job, batch.number)
            self._lines.save_progress(connection)
        self._lines.just_committed = inserted
        return len(records)

    def maintain(self) -> bool:
        try:
            # Pruning waits for the export, unless that fails.
            return self._export() or self._prune()
        except OSError as error:
            if self._prune():
                return True
            message = f"{self._lines.path} cannot be written: {error.strerror}."
            raise FmaError("unavailable", f"{message} It will catch up once it can.") from None

    def finish(self) -> None:
        while self._export():
            pass
        self._lines.save_progress(self.connection)

    def _export(self) -> bool:
        if self._settings.json_lines:
            return self._lines.export(self.connection)
        self._lines.skip_all(self.connection)
        return False

    def _prune(self) -> bool:
        now, max_age_s = time.time(), self._settings.max_age
        oldest_time = 0 if max_age_s is None else now - max_age_s
        with database.transaction(self.connection):
            totals.thin(self.connection, now)
            return rows.prune(self.connection, oldest_time, parse_bytes(self._settings.max_size))


@contextmanager
def _locked(directory: Path) -> Iterator[None]:
    """Take turns with other servers: during a Helm upgrade, two heads may share the directory."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(directory / LOCK_NAME, "a", opener=private_opener) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _records_in(batch: RecordBatch) -> list[RequestRecord]:
    """Return the batch's records. One that is not valid is left out, or it would block the rest."""
    records = []
    for line in batch.records.splitlines():
        try:
            records.append(_decode(line))
        except msgspec.ValidationError as error:
            logger.error("A request's record is left out of the log (%s): %r", error, line)
    return records
