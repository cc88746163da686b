"""This module reads a trace's columns of numbers, with a decimal point or a decimal comma."""

import math
import re
from collections.abc import Sequence
from functools import partial

from fma_ray.simulation.trace_file import TraceColumn
from fma_ray.units import parse_seconds

_NUMBER = re.compile(r"[+-]?(\d[\d.]*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)
_PLAIN_NUMBER = re.compile(r"[0-9]{1,20}(\.[0-9]+)?")
# A space, an apostrophe or an underscore before three digits can only group thousands.
_THOUSANDS_SPACER = re.compile(r"(?<=\d)[ '_\xa0\u2019\u202f](?=\d{3})")
_THOUSANDS_GROUPED_BY = {mark: re.compile(rf"[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ",."}


def read_seconds(column: TraceColumn) -> Sequence[float]:
    """Read a column as seconds. A cell's own unit, as in `1500ms`, overrides the heading's."""
    decimal_mark = _decimal_mark(column)
    if not column.is_in_milliseconds:
        parse = partial(_parse_number, decimal_mark=decimal_mark)
        return column.convert(parse, "should be a number of seconds, 0 or more")
    _check_points_are_decimal(column)
    parse = partial(_parse_number, decimal_mark=decimal_mark, per_second=1000)
    return column.convert(parse, "should be a number of milliseconds, 0 or more")


def read_token_counts(column: TraceColumn) -> Sequence[float]:
    return column.convert(_parse_count, "should be a whole number of tokens")


def _decimal_mark(column: TraceColumn) -> str:
    """Return the column's decimal mark. One cell such as `1,5` settles another such as `1,500`."""
    has_point = False
    doubtful: tuple[int, str] | None = None
    for position, cell in enumerate(column):
        has_point = has_point or "." in cell
        if "," not in cell:
            continue
        if "." in cell:
            return max(",.", key=cell.rfind)
        if not _THOUSANDS_GROUPED_BY[","].fullmatch(cell):
            return ","
        doubtful = doubtful or (position, cell)
    if has_point or doubtful is None:
        return "."
    if column.file.delimiter != ",":  # Spreadsheets avoid commas where they are decimal marks.
        return ","
    position, cell = doubtful
    problem = f"{cell!r} could have a decimal comma or a thousands one. Use a decimal point."
    raise column.error(position, problem)


def _check_points_are_decimal(column: TraceColumn) -> None:
    """Refuse milliseconds such as `800` and `3.200`, where a point may well group thousands."""
    all_could_be_whole = all(re.fullmatch(r"0|[1-9]\d{0,2}(\.\d{3})*", cell) for cell in column)
    if all_could_be_whole and any("." not in cell for cell in column):
        for position, cell in enumerate(column):
            if "." in cell:
                problem = f"{cell!r} could have a decimal point or a thousands one."
                raise column.error(position, f"{problem} Give whole milliseconds, with no point.")


def _parse_number(cell: str, decimal_mark: str, per_second: int = 1) -> float:
    if decimal_mark == "." and _PLAIN_NUMBER.fullmatch(cell):  # Nearly every cell is like this.
        return float(cell) / per_second
    text = _THOUSANDS_SPACER.sub("", cell)
    thousands_mark = "." if decimal_mark == "," else ","
    if thousands_mark in text:
        whole_digits, _, _ = text.partition(decimal_mark)
        if not _THOUSANDS_GROUPED_BY[thousands_mark].fullmatch(whole_digits):
            raise ValueError(cell)
        text = text.replace(thousands_mark, "")
    text = text.replace(",", ".")
    value = float(text) if _NUMBER.fullmatch(text) else parse_seconds(text)
    if not 0 <= value < math.inf:
        raise ValueError(cell)
    has_own_unit = text[-1].isalpha()
    return value if has_own_unit else value / per_second


def _parse_count(cell: str) -> float:
    """Read a whole number, in which a mark before three digits can only group thousands."""
    text = _THOUSANDS_SPACER.sub("", cell)
    if any(grouped.fullmatch(text) for grouped in _THOUSANDS_GROUPED_BY.values()):
        return float(re.sub("[.,]", "", text))
    count = _parse_number(text, decimal_mark="," if "," in text else ".")
    if not count.is_integer():
        raise ValueError(cell)
    return count
