"""Totals equal the sum of the records, for any period and in whatever order the records came."""

import sqlite3
from contextlib import closing

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fma_ray.protocol.request_metrics import RequestOutcome
from fma_ray.records.log_api import Counts, Increment, UsageGroup
from fma_ray.state.request_log import database, rows, totals
from fma_ray.state.request_log.totals import DAY_S, HOUR_S, MINUTE_S
from tests.request_log.records import record

NOW = 20_000 * DAY_S + 10 * HOUR_S + 30 * MINUTE_S + 30.0

AGES_S = st.builds(
    lambda base, offset: base + offset,
    st.sampled_from([0, 25 * HOUR_S - 100, 3 * DAY_S, 35 * DAY_S - 100, 100 * DAY_S]),
    st.integers(0, 200) | st.integers(0, 2 * HOUR_S),
)
TOKENS = st.none() | st.integers(0, 9)
RECORDS = st.builds(
    record,
    time=AGES_S.map(lambda age_s: NOW - age_s),
    key=st.sampled_from([None, "alice"]),
    outcome=st.sampled_from([outcome.value for outcome in RequestOutcome]),
    start=st.sampled_from([None, "hot"]),
    prompt_tokens=TOKENS,
    completion_tokens=TOKENS,
)


def new_database():
    connection = sqlite3.connect(":memory:")
    connection.executescript(database.SCHEMA)
    return closing(connection)


def write(connection, records):
    rows.insert(connection, records)
    totals.add(connection, totals.increments_of(records))


def known_sum(values):
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def expected_total(records):
    reached_an_engine = [each for each in records if each.start]
    return {
        "requests": len(records),
        "failed": sum(each.outcome not in ("ok", "cancelled") for each in records),
        "prompt_tokens": known_sum(each.prompt_tokens for each in records),
        "completion_tokens": known_sum(each.completion_tokens for each in records),
        "uncounted": sum(
            each.prompt_tokens is each.completion_tokens is None for each in reached_an_engine
        ),
    }


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(st.lists(RECORDS, max_size=8), max_size=5), st.lists(AGES_S, max_size=6))
def test_totals_are_exact_for_any_period(batches, periods_s):
    records = [each for batch in batches for each in batch]
    with new_database() as connection:
        for index, batch in enumerate(batches):
            write(connection, batch)
            totals.thin(connection, NOW - (len(batches) - 1 - index) * HOUR_S)
        for since_s in None, *periods_s, *(NOW - each.time for each in records):
            recent = [each for each in records if since_s is None or each.time >= NOW - since_s]
            expected = {
                key: {"key": key, **expected_total([each for each in recent if each.key == key])}
                for key in {each.key for each in recent}
            }
            found = totals.usage(connection, UsageGroup.KEY, since_s, NOW)
            assert {total.key: msgspec.to_builtins(total) for total in found} == expected


@pytest.mark.parametrize(
    ("since_s", "step_s"), [(DAY_S, MINUTE_S), (30 * DAY_S, HOUR_S), (90 * DAY_S, DAY_S)]
)
def test_without_its_rows_a_period_begins_at_most_one_step_early(since_s, step_s):
    step_began = (NOW - since_s) // step_s * step_s
    with new_database() as connection:
        times = [step_began - 1, step_began, NOW - since_s, NOW]
        totals.add(connection, totals.increments_of(record(time=time) for time in times))
        totals.thin(connection, NOW)
        [total] = totals.usage(connection, UsageGroup.KEY, since_s, NOW)
    assert total.requests == 3


@pytest.mark.parametrize("earlier_clock", [0, NOW + 1000 * DAY_S])
def test_old_snapshots_are_thinned(earlier_clock):
    with new_database() as connection:
        totals.thin(connection, earlier_clock)
        totals.thin(connection, NOW - 40 * DAY_S)
        times = range(int(NOW) - 40 * DAY_S, int(NOW), 10 * MINUTE_S)
        totals.add(connection, totals.increments_of(record(time=time) for time in times))
        totals.thin(connection, NOW)
        [count] = connection.execute("SELECT count(*) FROM snapshots WHERE total = 1").fetchone()
    assert count == pytest.approx(5 + 34 * 24 + 25 * 6, abs=24)


def test_a_model_that_was_only_awake_has_gpu_seconds():
    awake = Increment(group=UsageGroup.MODEL, name="a", time=NOW, counts=Counts(gpu_ms=1500))
    with new_database() as connection:
        totals.add(connection, [awake, awake])
        [total] = totals.usage(connection, UsageGroup.MODEL, 1e30, NOW)
        assert totals.usage(connection, UsageGroup.KEY, None, NOW) == []
    assert (total.model, total.requests, total.prompt_tokens, total.gpu_seconds) == ("a", 0, 0, 3)
