"""Reading a trace: a CSV file, as spreadsheets and logs really write it."""

import codecs
import csv
import io
import re
import sys
from array import array
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import islice, repeat
from pathlib import Path

from fma_ray.errors import FmaError
from fma_ray.simulation import columns
from fma_ray.simulation.tables import Cells, Table
from fma_ray.simulation.workload import Request

# By heading, in lower case, without spaces or punctuation.
_HEADINGS = {
    "time": re.compile(r"(time|timestamp|datetime|arrival|arrivaltime)(s|sec|seconds|utc|ms)?"),
    "model": re.compile(r"model(name)?"),
    "duration": re.compile(r"duration(s|sec|seconds|ms)?"),
    "input tokens": re.compile(r"(input|prompt|context)tokens"),
    "output tokens": re.compile(r"(output|completion|generated)?tokens"),
}
_NEEDED = "time, model, and duration or output_tokens"
_TITLE_ROWS = 30
_MAX_BYTES = 256 * 2**20
_LONGEST_S = 366 * 24 * 3600
# A prompt is read about this many times as fast as a reply is written.
_PREFILL_SPEEDUP = 100

Row = tuple[int, list[str]]  # With its line.


class TraceError(FmaError):
    def __init__(self, where: object, message: str) -> None:
        super().__init__("invalid_request", f"{where}: {message}")


def read(path: Path, names: Mapping[str, str], tokens_per_s: float) -> Sequence[Request]:
    """`names` maps aliases to their models. Return the requests in order of time."""
    delimiter, (header_line, header), rows = _table(path, _bytes(path))
    found = _locate(header)
    if repeated := [name for name, places in found.items() if len(places) > 1]:
        raise TraceError(f"{path}:{header_line}", f"has more than one column for {repeated[0]}")
    only_model = next(iter(names.values())) if len(set(names.values())) == 1 else None
    if "model" not in found and only_model is None:
        raise TraceError(f"{path}:{header_line}", f"has no model column. It needs {_NEEDED}")
    if not found.keys() & {"duration", "output tokens"}:
        raise TraceError(f"{path}:{header_line}", f"has no duration column. It needs {_NEEDED}")
    lines, cells = array("I"), {name: Cells() for name in found}
    for line, row in rows:
        if any(row[len(header) :]):
            problem = f"has {len(row)} cells, and the header has {len(header)}"
            raise TraceError(f"{path}:{line}", f"{problem}. Quote a cell that holds {delimiter!r}")
        lines.append(line)
        for name, [index] in found.items():
            cells[name].append(row[index] if index < len(row) else "")
    if not lines:
        raise TraceError(path, "has no requests below its header")

    comma_is_decimal, column = delimiter != ",", "time"
    try:
        times_s = columns.times_s(cells[column], comma_is_decimal=comma_is_decimal)
        if _plain(header[found[column][0]]).endswith("ms") and not columns.is_epoch(
            cells[column][0]
        ):
            times_s = array("d", (value / 1000 for value in times_s))
        _check_length(times_s, "is over a year after the first request")
        named = cells.get(column := "model") or repeat(only_model or "", len(lines))
        models = [names.get(name) or sys.intern(name) for name in named]
        if "" in models:
            raise columns.CellError(models.index(""), "is empty")
        if (column := "duration") in cells:
            unit = 1000 if _plain(header[found[column][0]]).endswith("ms") else 1
            read_s = columns.durations_s(cells[column], comma_is_decimal=comma_is_decimal)
            durations_s = array("d", (value / unit for value in read_s))
        else:
            prompts = columns.counts(cells.get(column := "input tokens") or Cells("0" * len(lines)))
            replies = columns.counts(cells[column := "output tokens"])
            tokens = (p / _PREFILL_SPEEDUP + r for p, r in zip(prompts, replies, strict=True))
            durations_s = array("d", (count / tokens_per_s for count in tokens))
        _check_length(durations_s, "makes a request last over a year")
    except columns.CellError as error:
        heading = header[found[column][0]]
        raise TraceError(f"{path}:{lines[error.row]}", f"{heading}: {error}") from None
    del cells
    return Table.sorted(Request, map(Request, times_s, models, durations_s))


def _bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            pieces = iter(partial(file.read, 2**16), b"")  # One read would reserve the whole limit.
            data = b"".join(islice(pieces, (_MAX_BYTES >> 16) + 1))
    except OSError as error:
        raise TraceError(path, f"{error.strerror}.") from None
    if len(data) > _MAX_BYTES:
        raise TraceError(path, f"is over {_MAX_BYTES >> 20} MiB. Simulate a part of it")
    if data.startswith((b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")):
        raise TraceError(path, "is a workbook or an archive. Save it as plain CSV")
    return data


def _table(path: Path, data: bytes) -> tuple[str, Row, Iterator[Row]]:
    """The delimiter is the one with which a header appears. Titles may stand above it."""
    for delimiter in ",;\t|":
        rows = _rows(path, data, delimiter)
        for line, header in islice(rows, _TITLE_ROWS):
            if "time" in (found := _locate(header)) and len(found) > 1:
                return delimiter, (line, header), (r for r in rows if _is_request(r[1], header))
    raise TraceError(path, f"has no header that names its columns. It needs {_NEEDED}")


def _rows(path: Path, data: bytes, delimiter: str) -> Iterator[Row]:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    source = io.BytesIO(data)
    text = io.TextIOWrapper(source, "utf-16" if wide else "utf-8", newline="")
    lines = (line.rstrip("\x1a").replace("\ufeff", "") for line in text)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            yield reader.line_num, [cell.strip() for cell in row]
    except csv.Error as error:
        raise TraceError(f"{path}:{reader.line_num}", f"not valid CSV: {error}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, source.tell() - len(error.object) + error.start) + 1
        raise TraceError(f"{path}:{line}", "not UTF-8 text; save the file as UTF-8") from None


def _is_request(row: list[str], header: list[str]) -> bool:
    """Not a blank row, a comment, or the header of another file that was joined on."""
    return any(row) and not re.match("# ", row[0]) and row != header


def _locate(header: list[str]) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for index, heading in enumerate(header):
        for name, pattern in _HEADINGS.items():
            if pattern.fullmatch(_plain(heading)):
                found.setdefault(name, []).append(index)
    return found


def _plain(heading: str) -> str:
    return re.sub(r"[\W\d_]", "", heading.lower())


def _check_length(values_s: Sequence[float], problem: str) -> None:
    if max(values_s) > _LONGEST_S:
        raise columns.CellError(values_s.index(max(values_s)), problem)
