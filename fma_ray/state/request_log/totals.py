"""The usage of each key and each model, which is kept for good.

The usage since a time is a total less its first snapshot from that time on. That takes one look-up
for each key or model, however many requests there were. Old snapshots are thinned, to one an hour
and then to one a day.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter

import msgspec
from msgspec.structs import astuple

from fma_ray.records.log_api import Counts, Increment, UsageGroup
from fma_ray.records.record import RequestRecord, UsageTotal
from fma_ray.state.request_log import database

MINUTE_S = 60
HOUR_S = 3600
DAY_S = 24 * HOUR_S
# The time between the snapshots that are kept, by their age.
STEPS_S = {35 * DAY_S: DAY_S, 25 * HOUR_S: HOUR_S}
# How many rows a query reads to find the usage between a snapshot and the time that it asks for.
CORRECTION_ROWS = 500

_FIELDS = Counts.__struct_fields__
_COLUMNS = ", ".join(_FIELDS)
_ADD = ", ".join(f"{field} = {field} + ?" for field in _FIELDS)
_ADD_IN_LAST_MINUTE = f"UPDATE totals SET {_ADD} WHERE kind = ? AND name = ? AND last_snapshot = ?"
_ADD_TO_TOTAL = f"UPDATE totals SET {_ADD}, last_snapshot = max(last_snapshot, ?) WHERE id = ?"
_ADD_TO_SNAPSHOTS = f"UPDATE snapshots SET {_ADD} WHERE total = ? AND time > ?"
_FIRST_SNAPSHOT = "SELECT min(time) FROM snapshots WHERE total = {total} AND time >= {time}"

# A late request may be the first of an earlier minute. That minute began as the next snapshot did.
_TAKE_SNAPSHOT = f"""
    INSERT INTO snapshots (total, time, {_COLUMNS})
    SELECT ?1, ?2, {", ".join(f"coalesce(s.{field}, t.{field})" for field in _FIELDS)}
    FROM totals t LEFT JOIN snapshots s
        ON s.total = ?1 AND s.time = ({_FIRST_SNAPSHOT.format(total="?1", time="?2")})
    WHERE t.id = ?1 AND s.time IS NOT ?2"""
_SINCE = f"""
    SELECT t.name, {", ".join(f"t.{field} - s.{field}" for field in _FIELDS)}
    FROM totals t CROSS JOIN snapshots s
        ON s.total = t.id AND s.time = ({_FIRST_SNAPSHOT.format(total="t.id", time="?2")})
    WHERE t.kind = ?1"""
_THIN = """
    DELETE FROM snapshots WHERE total = :total AND time >= :begin AND time < :end AND time NOT IN (
        SELECT min(time) FROM snapshots WHERE total = :total AND time >= :begin AND time < :end
        GROUP BY time / :step
    )"""
# This adds rows up as `Counts.add` does records.
_SUM_OF_ROWS = """
    SELECT
        coalesce({group}, ''),
        count(*),
        sum(outcome NOT IN ('ok', 'cancelled')),
        sum(start NOT NULL AND prompt_tokens IS NULL AND completion_tokens IS NULL),
        coalesce(sum(prompt_tokens), 0),
        coalesce(sum(completion_tokens), 0),
        count(prompt_tokens),
        count(completion_tokens),
        0
    FROM (SELECT * FROM requests WHERE time >= ? AND time < ? ORDER BY time LIMIT ?)
    GROUP BY 1"""


def increments_of(records: Iterable[RequestRecord]) -> list[Increment]:
    """Add the records up by key and by model, for each minute in which some arrived."""
    sums: dict[tuple[UsageGroup, str | None, int], Counts] = defaultdict(Counts)
    by_key, by_model = UsageGroup.KEY, UsageGroup.MODEL
    for record in records:
        minute = _round_down(record.time, MINUTE_S)
        sums[by_key, record.key, minute].add(record)
        sums[by_model, record.model, minute].add(record)
    return [
        Increment(group=group, name=name, time=minute, counts=counts)
        for (group, name, minute), counts in sums.items()
    ]


def add(connection: sqlite3.Connection, increments: Iterable[Increment]) -> None:
    """Add to the totals, and for a request that ended late, also to the snapshots since it came."""
    for increment in sorted(increments, key=attrgetter("time")):
        key = (increment.group.value, increment.name or "")
        minute, counts = _round_down(increment.time, MINUTE_S), astuple(increment.counts)
        # Most increments belong to the minute of their total's last snapshot, and need only this.
        if not connection.execute(_ADD_IN_LAST_MINUTE, (*counts, *key, minute)).rowcount:
            total = _id_of(connection, key)
            connection.execute(_TAKE_SNAPSHOT, (total, minute))
            connection.execute(_ADD_TO_SNAPSHOTS, (*counts, total, minute))
            connection.execute(_ADD_TO_TOTAL, (*counts, minute, total))


def usage(
    connection: sqlite3.Connection, group: UsageGroup, since_s: float | None, now: float
) -> list[UsageTotal]:
    """Return the totals of the last `since_s` seconds or of all time, the most tokens first."""
    if since_s is None or since_s >= now:
        found = connection.execute(f"SELECT name, {_COLUMNS} FROM totals WHERE kind = ?", [group])
        sums = {name: counts for name, *counts in found}
    else:
        sums = _sums_since(connection, group, since_s, now)
    totals = [_to_total(group, name, sums[name]) for name in sorted(sums) if any(sums[name])]
    return sorted(totals, key=_size, reverse=True)


def thin(connection: sqlite3.Connection, now: float) -> None:
    """Of the snapshots that have passed an age in STEPS_S, keep only the first in each step."""
    for age_s, step_s in STEPS_S.items():
        job = f"thinned to {step_s} s"
        begin, end = database.progress(connection, job), _round_down(now - age_s, step_s)
        if begin != end:  # After the clock is set back, the span is empty and the job goes back.
            span = {"begin": begin, "end": end, "step": step_s}
            ids = connection.execute("SELECT id FROM totals").fetchall()
            connection.executemany(_THIN, [{"total": total, **span} for [total] in ids])
            database.set_progress(connection, job, end)


def _sums_since(
    connection: sqlite3.Connection, group: UsageGroup, since_s: float, now: float
) -> dict[str, list[int]]:
    """Count from the beginning of a step, and take off the rows that are too early in it."""
    step_s = next((step_s for age_s, step_s in STEPS_S.items() if since_s > age_s), MINUTE_S)
    begin = _round_down(now - since_s, step_s)
    sums = {name: counts for name, *counts in connection.execute(_SINCE, [group, begin])}
    too_early = [begin, now - since_s, CORRECTION_ROWS]
    for name, *counts in connection.execute(_SUM_OF_ROWS.format(group=group), too_early):
        if name in sums:  # It may not be, if the clock has been set back.
            sums[name] = [whole - early for whole, early in zip(sums[name], counts, strict=True)]
    return sums


def _id_of(connection: sqlite3.Connection, key: tuple[str, str]) -> int:
    """Return the id of the total with this kind and name, which is created if it is new."""
    row = connection.execute("SELECT id FROM totals WHERE kind = ? AND name = ?", key).fetchone()
    insert = "INSERT INTO totals (kind, name) VALUES (?, ?)"
    return int(row[0] if row else connection.execute(insert, key).lastrowid or 0)


def _to_total(group: UsageGroup, name: str, values: Sequence[int]) -> UsageTotal:
    counts = Counts(**dict(zip(_FIELDS, values, strict=True)))
    is_model, is_unused = group is UsageGroup.MODEL, counts.requests == 0
    return UsageTotal(
        key=msgspec.UNSET if is_model else name or None,
        model=name or None if is_model else msgspec.UNSET,
        requests=counts.requests,
        failed=counts.failed,
        prompt_tokens=counts.prompt_tokens if counts.prompts_counted or is_unused else None,
        completion_tokens=(
            counts.completion_tokens if counts.completions_counted or is_unused else None
        ),
        uncounted=counts.uncounted,
        gpu_seconds=counts.gpu_ms / 1000 if is_model else msgspec.UNSET,
    )


def _size(total: UsageTotal) -> tuple[int, int]:
    return (total.prompt_tokens or 0) + (total.completion_tokens or 0), total.requests


def _round_down(time: float, step_s: int) -> int:
    return int(time // step_s) * step_s
