"""The log's files: what is stored, what is pruned, and files that cannot be used."""

import asyncio
import sqlite3
import stat
import time
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from fma_ray.errors import FmaError
from fma_ray.records.log_api import RequestQuery, UsageGroup
from fma_ray.records.record import RequestRecord
from fma_ray.state.request_log import database, rows
from tests.request_log.records import batch, ids, json_lines, maintain, open_store, record

DAY_S = 24 * 3600


@pytest.fixture
async def store(tmp_path):
    opened = open_store(tmp_path)
    yield opened
    await opened.close()


async def request_count(store):
    return sum(total.requests for total in await store.usage(UsageGroup.KEY, None))


async def test_a_record_comes_back_as_it_was_written(store, tmp_path):
    full = record(
        "'; --\n\0é", name="sql", stream=True, waits_ms={"room": 4}, waited_for="b", paused_ms=0
    )
    bare = RequestRecord(id="", time=time.time(), route="/", status=404, outcome="x", total_ms=0)
    await store.write(batch([full, bare]))
    await maintain(store)

    assert (await store.requests(RequestQuery())).requests == [full, bare]
    assert json_lines(tmp_path) == [
        {"number": 1, **msgspec.to_builtins(full)},
        {"number": 2, **msgspec.to_builtins(bare)},
    ]


async def test_only_its_owner_can_read_the_log(tmp_path):
    directory = tmp_path / "state"
    store = open_store(directory)
    await store.write(batch([record()]))
    await maintain(store)

    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in directory.iterdir()}
    assert {"requests.db", "requests.db-wal", "requests.jsonl"} <= modes.keys()
    assert set(modes.values()) == {0o600}
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    await store.close()


async def test_a_repeated_batch_counts_once_even_after_a_restart(store, tmp_path):
    first, second = batch([record(1)]), batch([record(2)], number=2)
    assert [await store.write(each) for each in (first, first, second)] == [1, 0, 1]
    await store.close()

    reopened = open_store(tmp_path)
    for each in second, first, batch([record(3)], sender="another"):
        await reopened.write(each)
    assert await ids(reopened) == ["1", "2", "3"]
    assert await request_count(reopened) == 3
    await reopened.close()


@pytest.mark.parametrize(
    "fields",
    [{"prompt_tokens": tokens} for tokens in (-1, 2**63, "7")]
    + [{"wait_ms": 2**63}, {"paused_ms": -(2**64)}],
)
async def test_a_record_that_cannot_be_stored_does_not_block_the_others(store, fields):
    await store.write(batch([record(1), record(2, **fields), record(3)]))
    assert await ids(store) == ["1", "3"]


async def test_filters_combine_and_the_newest_records_are_returned(store):
    await store.write(batch(record(i % 6, key=f"k{i % 2}", model=f"m{i % 3}") for i in range(12)))

    assert await ids(store, limit=2) == ["4", "5"]
    assert await ids(store, key="k1", limit=4) == ["5", "1", "3", "5"]
    assert await ids(store, key="k1", model="m0") == ["3", "3"]
    assert await ids(store, id="3", model="m1") == []


async def test_a_cursor_gives_each_record_once(store):
    await store.write(batch(record(i, key=f"k{i % 2}") for i in range(9)))
    seen, cursor = [], "0"
    for _ in range(4):
        page = await store.requests(RequestQuery(key="k1", after=int(cursor), limit=3))
        seen.append([each.id for each in page.requests])
        cursor = page.cursor

    assert seen == [["1", "3", "5"], ["7"], [], []]
    assert cursor == "9"
    assert await ids(store, after=1000, limit=1) == ["0"]  # That cursor is from another log.


@pytest.mark.parametrize("after", [None, 5])
@pytest.mark.parametrize(
    "filters", [[], ["id"], ["key"], ["model"], ["key", "model"], ["model", "name"], ["id", "key"]]
)
def test_no_query_scans_or_sorts_the_table(tmp_path, filters, after):
    statements = []
    with closing(database.connect(tmp_path / "requests.db")) as connection:
        connection.set_trace_callback(statements.append)
        rows.select(connection, RequestQuery(after=after, **dict.fromkeys(filters, "x")))
        [(*_, plan)] = connection.execute(f"EXPLAIN QUERY PLAN {statements[0]}")
    assert plan.startswith("SEARCH")
    assert f"({filters[0]}=?" in plan if filters else "PRIMARY KEY" in plan


@pytest.mark.parametrize(("max_age", "kept"), [("2d", ["new"]), ("never", ["old", "new"])])
async def test_old_rows_are_deleted_and_their_totals_stay(tmp_path, max_age, kept):
    store = open_store(tmp_path, max_age=max_age)
    await store.write(batch([record("old", time=time.time() - 3 * DAY_S), record("new")]))
    await maintain(store)

    assert await ids(store) == kept
    assert await request_count(store) == 2
    assert len(json_lines(tmp_path)) == 2
    await store.close()


async def test_the_database_shrinks_to_its_size_limit(store, tmp_path):
    await store.write(batch(record(f"{i:0100}") for i in range(10_000)))
    await store.close()
    assert (tmp_path / "requests.db").stat().st_size > 2 * 2**20

    smaller = open_store(tmp_path, max_size="1MiB")
    await maintain(smaller)
    kept = [int(id) for id in await ids(smaller)]
    assert len(kept) > 1000
    assert kept == list(range(10_000 - len(kept), 10_000))
    assert await request_count(smaller) == 10_000
    await smaller.close()
    assert (tmp_path / "requests.db").stat().st_size <= 2**20


async def test_a_flood_of_refusals_does_not_push_other_rows_out(tmp_path):
    store = open_store(tmp_path, max_size="1MiB", json_lines=False)
    await store.write(batch([record("served"), record("failed", status=503, start=None)]))
    flood = (record(i, key="bob", status=(404, 429)[i % 2], start=None) for i in range(12_000))
    await store.write(batch(flood, number=2))
    await maintain(store)

    assert await ids(store, key="alice") == ["served", "failed"]
    kept = [int(id) for id in await ids(store, key="bob")]
    assert 1000 <= len(kept) < 12_000
    assert kept == list(range(12_000 - len(kept), 12_000))
    assert await request_count(store) == 12_002
    await store.close()


async def test_json_lines_are_rotated_and_never_repeated(tmp_path):
    shipped = {}
    for number in range(1, 7):  # Each store knows only what is in the files.
        store = open_store(tmp_path, json_lines_size="0.01MiB")
        await store.write(batch([record(f"{number}-{i}") for i in range(20)], number))
        await maintain(store)
        lines = json_lines(tmp_path)
        assert len({line["id"] for line in lines}) == len(lines)
        shipped |= {line["number"]: line["id"] for line in lines}
        await store.close()

    assert list(shipped) == list(range(1, 121))
    assert len(lines) < 120


async def test_a_line_that_was_cut_off_is_completed(store, tmp_path):
    await store.write(batch(map(record, range(3))))
    await maintain(store)
    path = tmp_path / "requests.jsonl"
    whole = path.read_bytes()

    for length in 0, 10, len(whole) // 2, len(whole) - 1:
        path.write_bytes(whole[:length])
        successor = open_store(tmp_path)  # The first one was killed before it noted its progress.
        await maintain(successor)
        assert path.read_bytes() == whole


async def test_lines_that_a_shipper_has_removed_are_not_written_again(store, tmp_path):
    await store.write(batch([record(1)]))
    await store.close()
    (tmp_path / "requests.jsonl").unlink()

    reopened = open_store(tmp_path)
    await reopened.write(batch([record(2)], number=2))
    await reopened.close()
    assert [line["id"] for line in json_lines(tmp_path)] == ["2"]


async def test_json_lines_can_be_turned_off(tmp_path):
    store = open_store(tmp_path, json_lines=False)
    await store.write(batch([record()]))
    await store.close()
    assert not (tmp_path / "requests.jsonl").exists()


async def test_json_lines_that_cannot_be_written_hold_up_nothing_and_catch_up(store, tmp_path):
    (tmp_path / "requests.jsonl").mkdir()
    await store.write(batch([record("old", time=1.0), record("new")]))
    with pytest.raises(FmaError, match=r"requests\.jsonl cannot be written: Is a directory"):
        await maintain(store)
    assert await ids(store) == ["new"]

    (tmp_path / "requests.jsonl").rmdir()
    await maintain(store)
    assert json_lines(tmp_path)[-1]["id"] == "new"


async def test_two_servers_can_share_a_directory(tmp_path):
    async def serve(name):
        store = open_store(tmp_path)
        for number in range(1, 11):
            await store.write(batch([record(f"{name}{number}")], number, sender=name))
            await maintain(store)
        await store.close()

    await asyncio.gather(serve("old"), serve("new"))
    assert [line["number"] for line in json_lines(tmp_path)] == list(range(1, 21))


async def test_a_log_of_schema_version_1_is_continued(store, tmp_path):
    with closing(sqlite3.connect(tmp_path / "requests.db")) as connection:
        connection.executescript(Path(__file__).with_name("schema-1.sql").read_text())
    await store.write(batch([record("a repeat")]))
    await store.write(batch([record("new")], number=2))

    stored, _ = (await store.requests(RequestQuery())).requests
    assert stored == record("stored", time=1_700_000_000.5, waits_ms={"wake": 2}, wait_ms=2)
    assert await request_count(store) == 2


def write_later_version(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA user_version = 2")


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (write_later_version, "has schema version 2, but this release reads only version 1"),
        (lambda path: path.write_bytes(b"not a database" * 100), "is damaged"),
    ],
)
async def test_a_file_that_cannot_be_used_is_left_alone(store, tmp_path, write, message):
    path = tmp_path / "requests.db"
    write(path)
    before = path.read_bytes()
    with pytest.raises(FmaError, match=message):
        await store.write(batch([record()]))
    assert path.read_bytes() == before

    path.rename(tmp_path / "set-aside")
    assert await store.write(batch([record()])) == 1


async def test_a_new_log_begins_if_the_database_is_deleted(store, tmp_path):
    await store.write(batch([record("before")]))
    await maintain(store)
    (tmp_path / "requests.db").unlink()

    await store.write(batch([record("after"), record("later")], number=2))
    await maintain(store)
    assert await ids(store) == ["after", "later"]
    assert [line["id"] for line in json_lines(tmp_path)] == ["before", "after", "later"]


async def test_a_database_that_is_moved_away_has_all_its_rows(store, tmp_path):
    other_server = open_store(tmp_path)
    await store.write(batch([record("before")]))
    assert await ids(other_server) == ["before"]
    (tmp_path / "aside").mkdir()
    (tmp_path / "requests.db").rename(tmp_path / "aside" / "requests.db")
    await store.write(batch([record("after")], number=2))
    assert await ids(other_server) == await ids(store) == ["after"]

    aside = open_store(tmp_path / "aside")
    assert await ids(aside) == ["before"]
    await asyncio.gather(aside.close(), other_server.close())


async def test_a_backup_that_is_moved_into_place_is_continued(store, tmp_path):
    await store.write(batch([record("kept")]))
    path, backup = tmp_path / "requests.db", tmp_path / "backup"
    with closing(sqlite3.connect(path)) as source, closing(sqlite3.connect(backup)) as copy:
        source.backup(copy)
    await store.write(batch([record("undone")], number=2))
    backup.replace(path)

    await store.write(batch([record("new")], number=3))
    assert await ids(store) == ["kept", "new"]
