"""This module reads a trace's time column, which holds seconds, Unix time, or dates with times.

dateutil parses the dates. It would silently guess where a date could mean two things, so the checks
here refuse such a column first.
"""

import re
from array import array
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache, partial

import dateutil.parser

from fma_ray.simulation import trace_numbers
from fma_ray.simulation.trace_file import TraceColumn

# This finds a time of day: either 14:05, or the end of 20260301T140500.
_TIME_OF_DAY = re.compile(r"\d:\d\d|^20\d{6}[T _]?\d{6}(?!\d)")
_SECONDS = re.compile(r"(?<=\d:\d\d:)([0-5]\d)(?:[.,](\d{1,6})\d*)?(?![\d:])")
# Its groups are the first number, the mark between the numbers, the second number and the year.
_YEAR_LAST_DATE = re.compile(r"(\d\d?)([/.-])(\d\d?)\2(\d{4}|\d\d)(?!\d)")
_DATE_RULE = "should be a date and time such as 2026-03-01 14:05:09"
# As seconds, 1e11 is after the year 5000. So a larger number is Unix time in ms, µs or ns.
_UNITS_PER_SECOND_ABOVE = {1e17: 1e9, 1e14: 1e6, 1e11: 1e3}


def read_times_s(column: TraceColumn) -> Sequence[float]:
    """Return each request's time, in seconds after the earliest one."""
    first_cell = next(iter(column))
    if _TIME_OF_DAY.search(first_cell) or _YEAR_LAST_DATE.match(first_cell):
        _check_times_of_day(column)
        values = column.convert(partial(_parse_date, day_first=_is_day_first(column)), _DATE_RULE)
        per_second = 1.0
    else:
        values = trace_numbers.read_seconds(column)
        _check_not_day_numbers(column, values)
        per_second = _units_per_second(min(values))
    earliest_s = min(values) / per_second
    return array("d", (round(value / per_second - earliest_s, 6) for value in values))


def _units_per_second(earliest: float) -> float:
    for threshold, per_second in _UNITS_PER_SECOND_ABOVE.items():
        if earliest > threshold:
            return per_second
    return 1


def _parse_date(cell: str, day_first: bool) -> float:
    """Return a date and time as Unix time.

    dateutil is slow, and a busy trace has many requests in each minute. So the seconds are set
    aside, which lets the rest be cached.
    """
    if not _TIME_OF_DAY.search(cell):
        raise ValueError(cell)
    match = _SECONDS.search(cell)
    if not match:
        return _unix_time(cell, day_first)
    minute = f"{cell[: match.start()]}00{cell[match.end() :]}"
    return _unix_time(minute, day_first) + float(f"{match[1]}.{match[2] or 0}")


@lru_cache(maxsize=2**14)
def _unix_time(text: str, day_first: bool) -> float:
    text = re.sub(r"(?<=^20\d{6})(?=\d{6})|_", " ", text)  # dateutil needs the time set apart.
    text = re.sub(r"(GMT|UTC)(?=[+-]\d)", "", text)  # dateutil would read GMT+2 as POSIX does: -2.
    return dateutil.parser.parse(
        text,
        default=datetime(2000, 1, 1),
        dayfirst=day_first and bool(_YEAR_LAST_DATE.match(text)),  # It would swap 2026-03-01 too.
        # A zone's letters are ambiguous, and only differences matter, so they count as UTC.
        tzinfos=lambda _, offset_s: offset_s or 0,
    ).timestamp()


def _is_day_first(column: TraceColumn) -> bool:
    """Return whether dates such as 01/02/2026 start with the day. Raise an error if in doubt."""
    # This holds where each date first appears. None stands for the dates of any other form.
    first_positions: dict[tuple[str, ...] | None, int] = {}
    for position, cell in enumerate(column):
        match = _YEAR_LAST_DATE.match(cell)
        first_positions.setdefault(match.groups() if match else None, position)
    dates = {date: position for date, position in first_positions.items() if date}
    # A number over 12 can only be a day, and dates with dots always start with the day.
    day_first = [at for (left, mark, _, _), at in dates.items() if int(left) > 12 or mark == "."]
    month_first = [at for (_, _, right, _), at in dates.items() if int(right) > 12]
    if day_first and month_first:
        problem = "has its day and its month in the other order than an earlier date"
        raise column.error(max(day_first[0], month_first[0]), f"{problem}. Use 2026-03-01.")
    has_two_meanings = any(int(left) != int(right) for left, _, right, _ in dates)
    order_matters = has_two_meanings and len(first_positions) > 1
    if order_matters and not (day_first or month_first):
        _, second_date, *_ = first_positions.values()
        raise column.error(second_date, "could have its day or its month first. Use 2026-03-01.")
    return bool(day_first)


def _check_times_of_day(column: TraceColumn) -> None:
    """Refuse times that dateutil would accept, but whose differences cannot be known."""
    zones: set[str] = set()
    previous_hour = 0
    for position, cell in enumerate(column):
        zones |= set(re.findall(r"\b[A-Z]{3,5}$", cell)) - {"UTC", "GMT"}
        if len(zones) > 1:
            raise column.error(position, f"{cell!r} is in another zone. Give offsets like +02:00.")
        if re.fullmatch(r"\d+:\d\d[.,]\d+", cell):
            problem = f"{cell!r} has lost its date and hour. Format the column in full."
            raise column.error(position, problem)
        if undated := re.fullmatch(r"(?P<hour>\d\d?):[\d:.,]+", cell):
            if int(undated["hour"]) < previous_hour - 12:
                raise column.error(position, f"{cell!r} may be on the next day. Add the dates.")
            previous_hour = int(undated["hour"])


def _check_not_day_numbers(column: TraceColumn, values: Sequence[float]) -> None:
    """Refuse a spreadsheet's raw dates: days since 1900, with many decimals for the time of day."""
    are_recent_days = 40_000 < min(values) < 60_000 and max(values) - min(values) < 366
    if are_recent_days and any(re.search(r"[.,]\d{4}", cell) for cell in column):
        problem = f"{next(iter(column))!r} looks like a spreadsheet's day number."
        raise column.error(0, f"{problem} Save the column as dates, or as seconds from 0.")
