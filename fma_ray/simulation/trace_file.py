"""This module opens a trace's CSV file, finds its header, and gives its cells by column.

A column parses the file again each time that it is read. As strings, the cells would take many
times the file's size in memory.
"""

import csv
import io
import json
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial
from itertools import islice
from pathlib import Path

from fma_ray.errors import FmaError

NEEDED_COLUMNS = "It needs time, model, and duration or output_tokens."

_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 30
_MAX_BYTES = 256 * 2**20
_PIECE_BYTES = 2**16
_ARCHIVE_SIGNATURES = (b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")  # zip or xlsx, gzip, xls


class TraceError(FmaError):
    """A trace cannot be read. The message starts with the file and, where it is known, the line."""

    def __init__(self, path: Path, problem: str, line: int | None = None) -> None:
        place = f"{path}:{line}" if line else path
        super().__init__("invalid_request", f"{place}: {problem}")


class ColumnKind(Enum):
    """What a column holds. The value matches the letters of its heading, in lower case."""

    TIME = "(time|timestamp|datetime|arrival|arrivaltime)(s|sec|seconds|utc|ms)?"
    MODEL = "model(name)?"
    DURATION = "duration(s|sec|seconds|ms)?"
    INPUT_TOKENS = "(input|prompt|context)tokens"
    OUTPUT_TOKENS = "(output|completion|generated)?tokens"


@dataclass(frozen=True, kw_only=True)
class TraceColumn:
    """One column of a trace. Iterating over it yields the cell of each request."""

    file: "TraceFile"
    index: int
    heading: str

    @property
    def is_in_milliseconds(self) -> bool:
        return _letters(self.heading).endswith("ms")

    def __iter__(self) -> Iterator[str]:
        for _, row in self.file.request_rows():
            yield row[self.index].strip() if self.index < len(row) else ""

    def convert(self, parse: Callable[[str], float], rule: str) -> Sequence[float]:
        """Parse every cell. If `parse` refuses one, raise an error that gives `rule`."""
        values = array("d")
        for position, cell in enumerate(self):
            try:
                values.append(parse(cell))
            except (ValueError, OverflowError):
                raise self.error(position, f"{rule} (found {cell[:60]!r}).") from None
        return values

    def error(self, position: int, problem: str) -> TraceError:
        """Return an error about this column's cell at `position`, which names its line."""
        line, _ = next(islice(self.file.request_rows(), position, None))
        return TraceError(self.file.path, f"{self.heading}: {problem}", line)


class TraceFile:
    """A CSV file in UTF-8 or UTF-16, whose header may have title rows above it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._data = _read_bytes(path)
        self.delimiter = self._sniff_delimiter()
        self.header_line, self._header = self._find_header()
        self.columns: dict[ColumnKind, TraceColumn] = {}
        for index, heading in enumerate(self._header):
            if kind := _kind_of(heading):
                if kind in self.columns:
                    problem = f"has more than one column for {kind.name.lower()}. Remove one."
                    raise TraceError(path, problem, self.header_line)
                self.columns[kind] = TraceColumn(file=self, index=index, heading=heading.strip())

    def request_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each request's line and row.

        Blank rows and comments are skipped, and so is the header of a file that was joined on.
        """
        width = len(self._header)
        for line, row in self._rows():
            is_request = line > self.header_line and "".join(row).strip() and row != self._header
            if not is_request or row[0].startswith("# "):
                continue
            if "".join(row[width:]).strip():
                problem = f"has {len(row)} cells, and the header has {width}."
                advice = f"Quote a cell that holds {self.delimiter!r}."
                raise TraceError(self.path, f"{problem} {advice}", line)
            yield line, row

    def _sniff_delimiter(self) -> str:
        """Return the delimiter between the header's known headings.

        The sniffer sees only those, because a title or a decimal comma would mislead it.
        """
        lines = islice(self._lines(), 2 * _MAX_TITLE_ROWS)  # A title's cell may span lines.
        headings = max(map(_known_headings, lines), key=len, default=[])
        try:
            return csv.Sniffer().sniff("".join(headings), _DELIMITERS).delimiter
        except csv.Error:
            raise self._no_header_error() from None

    def _find_header(self) -> tuple[int, list[str]]:
        for line, row in islice(self._rows(), _MAX_TITLE_ROWS):
            kinds = {_kind_of(cell) for cell in row} - {None}
            if ColumnKind.TIME in kinds and len(kinds) > 1:
                return line, row
        raise self._no_header_error()

    def _no_header_error(self) -> TraceError:
        return TraceError(self.path, f"has no header that names its columns. {NEEDED_COLUMNS}")

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(self._lines(), delimiter=self.delimiter, skipinitialspace=True)
        try:
            for row in reader:
                yield reader.line_num, row
        except csv.Error as error:
            raise TraceError(self.path, f"is not valid CSV: {error}.", reader.line_num) from None

    def _lines(self) -> Iterator[str]:
        source = io.BytesIO(self._data)
        # Despite its module, `detect_encoding` tells UTF-8 from UTF-16 for any kind of text.
        text = io.TextIOWrapper(source, json.detect_encoding(self._data), newline="")
        try:
            for line in text:
                # Joining files leaves DOS's end-of-file mark and byte order marks inside them.
                yield line.rstrip("\x1a").replace("\ufeff", "")
        except UnicodeDecodeError as error:
            offset = source.tell() - len(error.object) + error.start
            number = self._data.count(b"\n", 0, offset) + 1
            raise TraceError(self.path, "not UTF-8 text. Save the file as UTF-8.", number) from None


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            # A single read up to the limit would allocate the whole limit, even for a small file.
            pieces = iter(partial(file.read, _PIECE_BYTES), b"")
            data = b"".join(islice(pieces, _MAX_BYTES // _PIECE_BYTES + 1))
    except OSError as error:
        raise TraceError(path, f"{error.strerror}.") from None
    if len(data) > _MAX_BYTES:
        raise TraceError(path, f"is over {_MAX_BYTES >> 20} MiB. Simulate a part of it.")
    if data.startswith(_ARCHIVE_SIGNATURES):
        raise TraceError(path, "is a workbook or an archive. Save it as plain CSV.")
    return data


def _known_headings(line: str) -> list[str]:
    """Return the known headings in `line`, each with the delimiter that stands before it."""
    return list(filter(_kind_of, re.split(f"(?=[{_DELIMITERS}])", line.strip("\r\n"))))


def _kind_of(heading: str) -> ColumnKind | None:
    letters = _letters(heading)
    return next((kind for kind in ColumnKind if re.fullmatch(kind.value, letters)), None)


def _letters(heading: str) -> str:
    return re.sub(r"[\W\d_]", "", heading.lower())
