"""Traces as people save them give the clean file's requests, or say what is wrong."""

import gc
import tracemalloc

import pytest

from fma_ray.config import from_data
from fma_ray.errors import FmaError
from fma_ray.simulation import study, trace
from fma_ray.simulation.simulator import SimulatedHardware

CLEAN = "time,model,duration\n0,a,1.5\n2.25,b,20\n60,a,3\n"
EXPECTED = [(0, "a", 1.5), (2.25, "b", 20), (60, "a", 3)]


def read(directory, text, names=None):
    (directory / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return trace.read(directory / "t.csv", names or {"a": "a", "b": "b", "x": "a"}, tokens_per_s=10)


def dated(pattern):
    """Return the clean trace with dates, from a `pattern` that takes a minute and a second."""
    times = [pattern.format("05", "00"), pattern.format("05", "02.25"), pattern.format("06", "00")]
    return 'time,model,duration\n"{}",a,1.5\n"{}",b,20\n"{}",a,3\n'.format(*times)


VARIANTS = {
    "clean": CLEAN,
    "a BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "semicolons and decimal commas": "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": 'time,model,duration\n0,a,"1,5"\n"2,25",b,20\n60,a,3\n',
    "a title, blank rows and spaces": "Monday, all day\n\n"
    + CLEAN.replace(",", " , ").replace("\n", "\n,,\n\n"),
    "unsorted, with an alias": "time,model,duration\n160,x,3\n100,a,1.5\n102.25,b,20",
    "other headings and columns": "id,Model Name,Duration (ms),TIMESTAMP\n"
    "1,a,1500,0\n2,b,20000,2.25\n3,a,3000,60",
    "units in the cells": "time,model,duration\n0s,a,1500ms\n2.25s,b,20 s\n1m,a,3s\n",
    "units in the cells and in the heading": "time_ms,model,duration_ms\n"
    "0,a,1500 ms\n2.25s,b,20000\n60000,a,3s\n",
    "Unix milliseconds, so headed": "time_ms,model,duration\n"
    "1700000000000,a,1.5\n1700000002250,b,20\n1700000060000,a,3",
    "Unix milliseconds": "time,model,duration\n"
    "1700000000000,a,1.5\n1700000002250,b,20\n1700000060000,a,3",
    "tokens": "time,model,ContextTokens,GeneratedTokens\n"
    '0,a,"1,000",5\n2.25,b,0,200\n60,a,100,29.0',
    "two files joined": CLEAN.replace("60,", "time,model,duration\n60,"),
    "ISO dates": dated("2026-03-01T14:{}:{}Z"),
    "a zone's offset": dated("2026-03-01 14:{}:{}+05:30"),
    "day first": dated("31/01/2026 14:{}:{}"),
    "month first, with PM": dated("1/31/26 2:{}:{} PM"),
    "either first, where it makes no difference": dated("01/02/2026 14:{}:{}"),
    "dots": dated("01.02.2026 14:{}:{}"),
    "a month's name": dated("Mar 1, 2026 14:{}:{} PST"),
    "no punctuation": dated("20260301T14{}{}Z"),
    "only digits": dated("2026030114{}{}"),
    "only digits and a space": dated("20260301 14{}{}"),
    "an underscore before the time": dated("2026-03-01_14:{}:{}"),
    "milliseconds": "time (ms),model,duration\n0,a,1.5\n2250,b,20\n60000,a,3",
    "a time of day alone": dated("14:{}:{}"),
    "a decimal comma in the seconds": dated("2026-03-01 14:{}:{}").replace("02.25", "02,25"),
    "bars, under a title with commas": "Time of day, by model, Monday\n" + CLEAN.replace(",", "|"),
    "commas in the headings": "Time, s;Cost, EUR;Model;Duration, ms\n"
    "0;1,5;a;1500\n2,25;1,5;b;20000\n60;1,5;a;3000",
    "a heading of two lines": CLEAN.replace("time,", '"Time\n(s)",'),
    "every cell quoted": '"time";"model";"duration"\n"0";"a";"1,5"\n"2,25";"b";"20"\n"60";"a";"3"',
    "UTF-16 with no BOM": CLEAN.encode("utf-16-le"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_gives_the_same_requests_as_the_clean_file(tmp_path, variant):
    assert read(tmp_path, VARIANTS[variant]) == EXPECTED


@pytest.mark.parametrize(
    ("earlier", "later", "hours_apart"),
    [
        ("12/02/2026 9:00", "13/02/2026 9:00", 24),
        ("02/12/2026 9:00", "02/13/2026 9:00", 24),
        ("01.02.2026 9:00", "02.02.2026 9:00", 24),
        ("12/02/2026T09:00", "13/02/2026T09:00", 24),
        ("2026-02-01 9:00", "2026-02-02 9:00", 24),
        ("2026-02-12 9:00", "13/02/2026 9:00", 24),
        ("2026-03-29 01:30:00+01:00", "2026-03-29 03:30:00+02:00", 1),
        ("Mar 29 2026 01:30:00 GMT+0100", "Mar 29 2026 03:30:00 GMT+0200", 1),
    ],
)
def test_a_whole_column_is_read_with_one_order_of_day_and_month_and_with_its_offsets(
    tmp_path, earlier, later, hours_apart
):
    requests = read(tmp_path, f"time,model,duration\n{earlier},a,1\n{later},b,1")
    assert requests == [(0, "a", 1), (hours_apart * 3600, "b", 1)]


def test_with_one_model_in_the_config_the_trace_need_not_name_it(tmp_path):
    assert read(tmp_path, "time,duration\n5,1", {"a": "a", "x": "a"}) == [(0, "a", 1)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "t.csv: has no header"),
        ("0,a,1\n1,b,2", "has no header that names its columns"),
        ("time,model,duration\n", "has no requests"),
        ("time,duration\n0,1", "t.csv:1: has no model column"),
        ("time,model\n0,a", "t.csv:1: has no duration column"),
        ("time,timestamp,model,duration\n0,0,a,1", "more than one column for time"),
        (CLEAN + "\n70,a,soon", "t.csv:6: duration: should be a number of seconds.*'soon'"),
        (CLEAN + "70,a,-1", "t.csv:5: duration: .* 0 or more"),
        (CLEAN + "#REF!,a,1", "t.csv:5: time: "),
        ("time,model,duration\n46095.58681,a,1", "looks like a spreadsheet's day number"),
        ("time,model,duration\n05:30.5,a,1", "has lost its date and hour"),
        ("time,model,duration\n23:59:58,a,1\n00:00:02,a,1", "t.csv:3: .*on the next day"),
        ("time,model,duration\n1:59 CET,a,1\n3:00 CEST,a,1", "t.csv:3: .*in another zone"),
        ("time,model,duration (\xb5s)\n0,a,1", "has no duration column"),
        (CLEAN + "nan,a,1", "t.csv:5: time: "),
        (CLEAN + "1e12,a,1", "t.csv:5: time: is over a year after"),
        (CLEAN + "70,,1", "t.csv:5: model: is empty"),
        (CLEAN + "70,a", "t.csv:5: duration: "),
        (CLEAN + "70,a,1,5", "t.csv:5: has 4 cells, and the header has 3"),
        ('time,model,duration\n0,a,"1,500"', "could have a decimal comma or a thousands one"),
        ("time,model,duration_ms\n0,a,800\n1,a,3.200", "t.csv:3: .*a thousands one"),
        ("time,model,tokens\n0,a,1.5", "should be a whole number of tokens"),
        (
            "time,model,duration\n1/2/26 9:00,a,1\n2/2/26 9:00,a,1",
            "t.csv:3: .*day or its month first",
        ),
        ("time,model,duration\n13/2/26 9:00,a,1\n2/14/26 9:00,a,1", "t.csv:3: .*the other order"),
        ("time,model,duration\n2026-02-01 9:00,a,1\n70,a,1", "t.csv:3: time: should be a date"),
        ("time,model,duration\n2026-02-30 9:00,a,1", "t.csv:2: time: should be a date and time"),
        ("time,model,duration\n0,caf\xe9,1".encode("latin-1"), "t.csv:2: not UTF-8"),
        pytest.param(CLEAN.encode() * 999 + b"\xe9", "t.csv:3997: not UTF-8", id="late Latin-1"),
        (b"PK\x03\x04", "is a workbook"),
    ],
)
def test_what_cannot_be_read_names_the_line_and_the_cause(tmp_path, text, expected):
    with pytest.raises(FmaError, match=expected):
        read(tmp_path, text)


def with_peak_bytes(function):
    """Call `function`, and return its result and the most memory that it had allocated."""
    gc.collect()  # This empties the free lists, so that earlier tests make no difference.
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_long_trace_takes_memory_of_the_order_of_its_size(tmp_path):
    count = 20_000
    row_bytes = 34
    rows = (f"{1_700_000_000 + row * 7919 % count}.125,some/model-8b,1.25" for row in range(count))
    (tmp_path / "t.csv").write_text("\n".join(["time,model,duration", *rows]))
    requests, peak_bytes = with_peak_bytes(lambda: trace.read(tmp_path / "t.csv", {}, 50))
    assert [request.at_s for request in requests] == list(range(count))
    assert peak_bytes < 5 * count * row_bytes

    config = from_data({"models": {"some/model-8b": "m"}})
    sample = requests[:4000]  # That is enough to outweigh what the interpreter's free lists hold.
    result, peak_bytes = with_peak_bytes(
        lambda: study.simulate(config, SimulatedHardware(gpus=1), sample)
    )
    assert len(result.served) == len(sample)
    assert peak_bytes < 3 * len(sample) * row_bytes
