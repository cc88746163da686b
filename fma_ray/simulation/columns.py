"""A trace's cells as numbers. Each column is read whole, since one cell may settle another."""

import math
import re
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

from dateutil import parser, tz

from fma_ray.simulation.tables import Cells
from fma_ray.units import parse_seconds

_NUMBER = re.compile(r"[+-]?(\d[\d.,]*|[.,]\d+)(e[+-]?\d+)?", re.I | re.A)
_SPACERS = re.compile(r"(?<=\d)[ '_\xa0\u2019\u202f](?=\d{3})")
_GROUPED = {mark: re.compile(rf"[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ",."}
_DAY_AND_MONTH = re.compile(r"(\d{1,2})([/.-])(\d{1,2})\2(\d{4}|\d{2})\b(.*)")
_CLOCK = re.compile(r"\d:\d\d")
_COMPACT = re.compile(r"^(20\d\d)(\d\d)(\d\d)T?(\d\d)(\d\d)(\d\d)(?!\d)")
# Later than the year 5000 as seconds, so Unix time in a smaller unit.
_SMALL_UNITS = ((1e17, 1e9), (1e14, 1e6), (1e11, 1e3))


class CellError(Exception):
    def __init__(self, row: int, message: str) -> None:
        super().__init__(message)
        self.row = row


def times_s(cells: Cells, *, comma_is_decimal: bool) -> Sequence[float]:
    """Counted from the earliest."""
    if _COMPACT.match(cells[0]):
        cells = Cells(_COMPACT.sub(r"\1-\2-\3 \4:\5:\6", cell) for cell in cells)
    if _CLOCK.search(cells[0]) or _DAY_AND_MONTH.match(cells[0]):
        _check_clocks(cells)
        values = _dates(cells)
    else:
        values = durations_s(cells, comma_is_decimal=comma_is_decimal)
        if _look_like_days(cells, values):
            problem = "looks like a spreadsheet's day number. Save the column as dates"
            raise CellError(0, f"{cells[0]!r} {problem}, or as seconds from 0")
        unit = next((unit for least, unit in _SMALL_UNITS if min(values) > least), 1)
        values = array("d", (value / unit for value in values))
    first = min(values)
    return array("d", (round(value - first, 6) for value in values))


def is_epoch(cell: str) -> bool:
    return bool(re.match(r"\d{12}", cell))


def durations_s(cells: Cells, *, comma_is_decimal: bool) -> Sequence[float]:
    read = partial(_amount, decimal=_decimal_mark(cells, comma_is_decimal=comma_is_decimal))
    return _each(cells, read, "should be a number of seconds, 0 or more")


def counts(cells: Cells) -> Sequence[float]:
    def read(cell: str) -> float:
        cell = _SPACERS.sub("", cell)
        if any(grouped.fullmatch(cell) for grouped in _GROUPED.values()):
            return float(re.sub("[.,]", "", cell))
        if not (count := _amount(cell, "," if "," in cell else ".")).is_integer():
            raise ValueError
        return count

    return _each(cells, read, "should be a whole number of tokens")


def _look_like_days(cells: Cells, values: Sequence[float]) -> bool:
    """Spreadsheets count days from 1900, and need many decimals for the time of day."""
    recent = 40_000 < min(values) < 60_000 and max(values) - min(values) < 366
    return recent and any(re.search(r"[.,]\d{4}", cell) for cell in cells)


def _each(cells: Cells, read: Callable[[str], float], rule: str) -> Sequence[float]:
    values = array("d")
    for row, cell in enumerate(cells):
        try:
            values.append(read(cell))
        except (ValueError, OverflowError):
            raise CellError(row, f"{rule} (found {cell[:60]!r})") from None
    return values


def _decimal_mark(cells: Cells, *, comma_is_decimal: bool) -> str:
    first_with_comma = None
    for row, cell in enumerate(cells):
        if "," not in cell:
            continue
        first_with_comma = first_with_comma or (row, cell)
        if "." in cell:
            return max(",.", key=cell.rfind)
        if not _GROUPED[","].fullmatch(cell):
            return ","
    if not first_with_comma or any("." in cell for cell in cells):
        return "."
    if comma_is_decimal:
        return ","
    row, cell = first_with_comma
    raise CellError(row, f"{cell!r} could have a decimal comma or a thousands one; use a point")


def _amount(cell: str, decimal: str) -> float:
    cell, group = _SPACERS.sub("", cell), "." if decimal == "," else ","
    if group in cell and _GROUPED[group].fullmatch(cell.partition(decimal)[0]):
        cell = cell.replace(group, "")
    elif group in cell:
        raise ValueError
    cell = cell.replace(",", ".")
    value = float(cell) if _NUMBER.fullmatch(cell) else parse_seconds(cell)
    if not 0 <= value < math.inf:
        raise ValueError
    return value


def _check_clocks(cells: Cells) -> None:
    zones, last_hour = set(), 0
    for row, cell in enumerate(cells):
        zones |= set(re.findall(r"\b[A-Z]{3,5}$", cell)) - {"UTC", "GMT"}
        if len(zones) > 1:
            raise CellError(row, f"{cell!r} is in another zone; give offsets such as +02:00")
        if re.fullmatch(r"\d+:\d\d[.,]\d+", cell):
            raise CellError(row, f"{cell!r} has lost its date and hour; format the column in full")
        if clock := re.fullmatch(r"(\d\d?):[\d:.,]+", cell):
            if int(clock[1]) < last_hour - 12:
                raise CellError(row, f"{cell!r} may be on the next day; give the dates too")
            last_hour = int(clock[1])


def _dates(cells: Cells) -> Sequence[float]:
    rule = "should be a date and time such as 2026-03-01 14:05:09"
    readings, errors = [], []
    doubtful = any(_DAY_AND_MONTH.match(cell) for cell in cells)
    for day_first in (True, False) if doubtful else (True,):
        try:
            moments = _each(cells, partial(_moment, day_first=day_first), rule)
            readings.append(array("d", (round(at - moments[0], 6) for at in moments)))
        except CellError as error:
            errors.append(error)
    if not readings:
        raise max(errors, key=lambda error: error.row)
    for row, (one, other) in enumerate(zip(readings[0], readings[-1], strict=True)):
        if one != other:
            raise CellError(row, f"{cells[row]!r} has its day or its month first; use 2026-03-01")
    return readings[0]


def _moment(cell: str, *, day_first: bool) -> float:
    """A time with no zone counts as UTC."""
    if not _CLOCK.search(cell):
        raise ValueError
    if parts := _DAY_AND_MONTH.match(cell):
        day, month = (parts[1], parts[3]) if day_first or parts[2] == "." else (parts[3], parts[1])
        year = int(parts[4]) % 2000 + 2000
        cell = f"{datetime(year, int(month), int(day)):%Y-%m-%d}{parts[5]}"
    moment = None
    with suppress(ValueError):
        moment = datetime.fromisoformat(cell)
    # A zone's letters are ambiguous, and only differences matter.
    moment = moment or parser.parse(cell, default=datetime(2000, 1, 1), tzinfos=_zone)
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _zone(name: str | None, offset_s: int | None) -> tz.tzoffset:
    return tz.tzoffset(name, offset_s or 0)
