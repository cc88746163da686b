"""Measure how the request log's queries grow from 1 million rows to 10 million.

Both logs cover the same 30 days, keys and models. Each query is timed as its command, and also in
the store alone, because a command's start-up would hide a slow query. It needs 4 GiB of disk.
"""

import asyncio
import os
import random
import sqlite3
import subprocess
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks.figure import Figure, Target, median_ratio
from fma_ray.config.schema import RequestLog
from fma_ray.records.log_api import Counts, Increment, RequestQuery, UsageGroup
from fma_ray.state.request_log import database, totals
from fma_ray.state.request_log.store import FileLogStore
from fma_ray.state.request_log.totals import DAY_S, HOUR_S, MINUTE_S
from testkit.processes import FMA, INSTANT, environment, serving

_ROWS = int(os.environ.get("FMA_BENCH_LOG_ROWS", 10_000_000))
_KEYS, _MODELS = 100, 20  # The requests use them in turn.
_PERIOD_S = 30 * DAY_S
_PROMPT_TOKENS, _COMPLETION_TOKENS = 200, 100
_COMMAND_ROUNDS, _QUERY_ROUNDS = 7, 200
_SETTINGS = {"max_age": "never", "max_size": "100GiB", "json_lines": False}

# The ids are random, as a client's own are, which is the worst case for their index.
_INSERT_ROWS = f"""
    WITH RECURSIVE numbers (i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM numbers LIMIT :rows)
    INSERT INTO requests (
        id, time, key, model, name, route, stream, status, outcome, start, engine, wait_ms,
        waits_ms, paused_ms, first_token_ms, total_ms, prompt_tokens, completion_tokens
    )
    SELECT
        hex(randomblob(16)), :begin + i * {_PERIOD_S} / :rows, 'key' || (i % {_KEYS}),
        'model' || (i % {_MODELS}), 'model' || (i % {_MODELS}), '/v1/chat/completions', 1, 200,
        'ok', 'awake', 'a1b2-1', 0, '{{}}', 0, 40, 900, {_PROMPT_TOKENS}, {_COMPLETION_TOKENS}
    FROM numbers"""


@dataclass(frozen=True, kw_only=True)
class _Log:
    """A filled log, with a server on it, and the ids of some of its requests."""

    url: str
    store: FileLogStore
    ids: Iterator[str]


async def measure(directory: Path) -> AsyncIterator[Figure]:
    sizes = {directory / "large": _ROWS, directory / "small": _ROWS // 10}
    ids = await asyncio.gather(*(asyncio.to_thread(_fill, *each) for each in sizes.items()))
    async with AsyncExitStack() as stack:
        large, small = (_open(stack, *each) for each in zip(sizes, ids, strict=True))
        for log, rows in zip((large, small), sizes.values(), strict=True):
            if sum(total.requests for total in await log.store.usage(UsageGroup.KEY, None)) != rows:
                raise RuntimeError("The totals do not match the rows.")
        compare = partial(_compare, large, small)
        yield await compare("fma usage --since 7d", _usage_command, _COMMAND_ROUNDS)
        yield await compare("fma requests --id", _request_command, _COMMAND_ROUNDS)
        yield await compare("The query of fma usage", partial(_usage, None), _QUERY_ROUNDS)
        for days in 1, 7:
            query = partial(_usage, days * DAY_S)
            yield await compare(f"The query of fma usage --since {days}d", query, _QUERY_ROUNDS)
        yield await compare("The query of fma requests --id", _request, _QUERY_ROUNDS)


def _fill(directory: Path, rows: int) -> list[str]:
    """Write a log as 30 days of traffic would leave it. Return the ids of some requests.

    The server would take minutes for these rows, so SQLite makes them and indexes them afterwards.
    """
    directory.mkdir()
    end = int(time.time())
    with closing(database.connect(directory / database.FILE_NAME)) as connection:
        connection.execute("PRAGMA journal_mode = OFF")
        connection.execute("PRAGMA synchronous = OFF")
        connection.execute("PRAGMA temp_store = FILE")
        connection.execute("PRAGMA threads = 2")
        indexes = _drop_indexes(connection)
        connection.execute(_INSERT_ROWS, {"rows": rows, "begin": end - _PERIOD_S})
        connection.executescript(";".join(indexes))
        with database.transaction(connection):
            totals.add(connection, _increments(rows, end))
            totals.thin(connection, end)
        connection.execute("PRAGMA journal_mode = WAL")
        numbers = random.sample(range(1, rows + 1), _COMMAND_ROUNDS + _QUERY_ROUNDS)
        select = "SELECT id FROM requests WHERE number = ?"
        return [connection.execute(select, [number]).fetchone()[0] for number in numbers]


def _drop_indexes(connection: sqlite3.Connection) -> list[str]:
    """Drop the indexes of the rows, and return the statements that create them."""
    select = "SELECT name, sql FROM sqlite_master WHERE type = 'index' AND tbl_name = 'requests'"
    indexes = dict(connection.execute(select))
    for name in indexes:
        connection.execute(f"DROP INDEX {name}")
    return list(indexes.values())


def _increments(rows: int, end: int) -> Iterator[Increment]:
    """Yield what the rows add to the totals: by the hour, and by the minute for the last day."""
    begin = end - _PERIOD_S
    by_minute_from = (end - 26 * HOUR_S) // HOUR_S * HOUR_S
    hours = range(begin // HOUR_S * HOUR_S, by_minute_from, HOUR_S)
    minutes = range(by_minute_from, end + MINUTE_S, MINUTE_S)

    def rows_before(at: int) -> int:
        return min(rows, max(0, -((begin - at) * rows // _PERIOD_S)))

    for this, following in pairwise([*hours, *minutes]):
        step = range(rows_before(this), rows_before(following))
        for group, names in (UsageGroup.KEY, _KEYS), (UsageGroup.MODEL, _MODELS):
            for offset, first in enumerate(step[:names]):
                requests = len(step[offset::names])
                counts = Counts(
                    requests=requests,
                    prompt_tokens=requests * _PROMPT_TOKENS,
                    completion_tokens=requests * _COMPLETION_TOKENS,
                    prompts_counted=requests,
                    completions_counted=requests,
                )
                name = f"{group}{first % names}"
                yield Increment(group=group, name=name, time=this, counts=counts)


def _open(stack: AsyncExitStack, directory: Path, ids: list[str]) -> _Log:
    config = {"models": {"a": {"model": "a", "engine": INSTANT}}, "request_log": _SETTINGS}
    options = ["--cpu-devices", "1", "--state-dir", str(directory)]
    server = stack.enter_context(serving(directory, config, *options))
    store = FileLogStore(directory, RequestLog.model_validate(_SETTINGS))
    stack.push_async_callback(store.close)
    return _Log(url=server.url, store=store, ids=iter(ids))


async def _compare(
    large: _Log, small: _Log, what: str, run: Callable[[_Log], Awaitable[object]], rounds: int
) -> Figure:
    large_s: list[float] = []
    small_s: list[float] = []
    sides = [(large, large_s), (small, small_s)]
    for _ in range(rounds):
        sides.reverse()  # They take turns at going first.
        for log, times_s in sides:
            began_s = time.perf_counter()
            if not await run(log):
                raise RuntimeError(f"{what} found nothing.")
            times_s.append(time.perf_counter() - began_s)
    return Figure(
        measure=f"{what} with {_ROWS:,} rows, against {_ROWS // 10:,}",
        ours=f"{median(large_s) * 1000:.2f} ms",
        baseline=f"{median(small_s) * 1000:.2f} ms",
        value=median_ratio(large_s, small_s),
        target=Target.at_most(2, "x"),
    )


async def _usage_command(log: _Log) -> bytes:
    return await _fma(log, "usage", "--since", "7d")


async def _request_command(log: _Log) -> bytes:
    return await _fma(log, "requests", "--id", next(log.ids))


async def _fma(log: _Log, *arguments: str) -> bytes:
    command = [str(FMA), *arguments, "--url", log.url]
    return await asyncio.to_thread(subprocess.check_output, command, env=environment())


async def _usage(since_s: float | None, log: _Log) -> object:
    return await log.store.usage(UsageGroup.KEY, since_s)


async def _request(log: _Log) -> object:
    return (await log.store.requests(RequestQuery(id=next(log.ids)))).requests
