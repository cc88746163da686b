"""The table `requests`, with a row for each request, numbered in the order of their commits."""

import sqlite3
from collections.abc import Sequence
from itertools import chain
from typing import Any

import msgspec

from fma_ray.records.log_api import RequestPage, RequestQuery
from fma_ray.records.record import RequestRecord
from fma_ray.state.request_log.database import IS_REFUSAL, pragma

_FIELDS = RequestRecord.__struct_fields__
_COLUMNS = ", ".join(_FIELDS)
_WAITS = _FIELDS.index("waits_ms")
_PLACEHOLDERS = f"({', '.join('?' * len(_FIELDS))})"
_ROWS_PER_INSERT = 40  # This takes 40% less time than a statement for each row.
# These filters have an index each, and the most selective comes first.
_INDEXED = ("id", "key", "model")

Numbered = dict[int, RequestRecord]

PRUNE_ROWS = 1000  # The most that one call of `prune` deletes for each limit.
_KEPT_REFUSALS = 100_000


def insert(connection: sqlite3.Connection, records: Sequence[RequestRecord]) -> Numbered:
    """Add a row for each record, within the caller's transaction."""
    first = last_number(connection) + 1
    for begin in range(0, len(records), _ROWS_PER_INSERT):
        some = records[begin : begin + _ROWS_PER_INSERT]
        connection.execute(
            f"INSERT INTO requests ({_COLUMNS}) VALUES {', '.join([_PLACEHOLDERS] * len(some))}",
            list(chain.from_iterable(map(_to_row, some))),
        )
    return dict(enumerate(records, first))


def last_number(connection: sqlite3.Connection) -> int:
    """Return the highest number that a row has ever had."""
    row = connection.execute("SELECT seq FROM sqlite_sequence WHERE name = 'requests'").fetchone()
    return int(row[0]) if row else 0


def page(connection: sqlite3.Connection, query: RequestQuery) -> RequestPage:
    """Return the records that match, with the cursor for those that follow."""
    last = last_number(connection)
    if query.after is not None and query.after > last:  # It is from a log that has been replaced.
        query = msgspec.structs.replace(query, after=0)
    found = select(connection, query)
    has_more = query.after is not None and len(found) == query.limit
    # Otherwise the cursor passes the rows that did not match, so that no one scans them again.
    cursor = max(found) if has_more else last
    return RequestPage(requests=list(found.values()), cursor=str(cursor))


def select(connection: sqlite3.Connection, query: RequestQuery) -> Numbered:
    """Return the records that match by their numbers, in rising order."""
    values = msgspec.structs.asdict(query)
    filters = [name for name in (*_INDEXED, "name") if values[name] is not None]
    index = next((f"INDEXED BY requests_by_{name}" for name in _INDEXED if name in filters), "")
    conditions = ["number > coalesce(:after, 0)", *(f"{name} = :{name}" for name in filters)]
    order = "DESC" if query.after is None else "ASC"
    found = connection.execute(
        f"SELECT number, {_COLUMNS} FROM requests {index} WHERE {' AND '.join(conditions)} "
        f"ORDER BY number {order} LIMIT :limit",
        values,
    )
    return {number: _to_record(row) for number, *row in sorted(found)}


def prune(connection: sqlite3.Connection, oldest_time: float, max_bytes: int) -> bool:
    """Delete some of the rows that are too old or too many. Return whether there may be more.

    The newest rows are never deleted for their size, even if the totals alone exceed `max_bytes`.
    Surplus refusals go first, or a client that retries in a loop would push all other rows out.
    """
    too_old = connection.execute(
        "DELETE FROM requests WHERE number IN (SELECT number FROM requests WHERE time < ? LIMIT ?)",
        [oldest_time, PRUNE_ROWS],
    ).rowcount
    max_pages = max_bytes // pragma(connection, "page_size")
    # A page holds about 20 rows, so the refusals that are kept fill at most about a tenth.
    kept_refusals = max(PRUNE_ROWS, min(_KEPT_REFUSALS, 2 * max_pages))
    too_many = 0
    for condition, kept in (IS_REFUSAL, kept_refusals), ("true", PRUNE_ROWS):
        used_pages = pragma(connection, "page_count") - pragma(connection, "freelist_count")
        if used_pages > max_pages and too_many < PRUNE_ROWS:
            too_many += _delete_oldest(connection, condition, kept)
    # New rows reuse free pages, so the file has to shrink only if it is over its limit.
    excess = min(pragma(connection, "page_count") - max_pages, pragma(connection, "freelist_count"))
    for _ in range(min(excess, PRUNE_ROWS)):
        connection.execute("PRAGMA incremental_vacuum(1)").fetchall()
    return max(too_old, too_many, excess) >= PRUNE_ROWS


def _delete_oldest(connection: sqlite3.Connection, condition: str, kept: int) -> int:
    """Delete some rows that meet `condition`, but not the newest `kept`. Return how many."""
    matching = f"SELECT number FROM requests WHERE {condition}"
    return connection.execute(
        f"""DELETE FROM requests WHERE number IN (
            {matching} AND number <= ({matching} ORDER BY number DESC LIMIT 1 OFFSET ?)
            ORDER BY number LIMIT ?
        )""",
        [kept, PRUNE_ROWS],
    ).rowcount


def _to_row(record: RequestRecord) -> list[Any]:
    row = list(msgspec.structs.astuple(record))
    row[_WAITS] = msgspec.json.encode(record.waits_ms).decode()
    return row


def _to_record(row: Sequence[Any]) -> RequestRecord:
    record = RequestRecord(**dict(zip(_FIELDS, row, strict=True)))
    record.stream = bool(record.stream)
    record.waits_ms = msgspec.json.decode(row[_WAITS])
    return record
