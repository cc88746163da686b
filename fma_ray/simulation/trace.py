"""This module turns a trace, which is a CSV file of real requests, into requests to simulate.

A file as a spreadsheet or a logger saves it gives the same requests as a clean one. Where a cell
could mean two things, the result is an error that names its line, and never a guess.
"""

import sys
from array import array
from collections.abc import Mapping, Sequence
from pathlib import Path

from fma_ray.simulation import trace_numbers, trace_times
from fma_ray.simulation.packed_list import PackedList
from fma_ray.simulation.trace_file import (
    NEEDED_COLUMNS,
    ColumnKind,
    TraceColumn,
    TraceError,
    TraceFile,
)
from fma_ray.simulation.workload import SimulatedRequest

_YEAR_S = 366 * 24 * 3600
# An engine reads a prompt about this many times as fast as it generates tokens.
_PREFILL_SPEEDUP = 100


def read(path: Path, names: Mapping[str, str], tokens_per_s: float) -> Sequence[SimulatedRequest]:
    """Return a trace's requests in order of time, with the first at 0.

    `names` maps every name that a client may use, also that of an adapter or a preset, to its
    model. `tokens_per_s` turns token counts into durations, for a trace that has no durations.
    """
    file = TraceFile(path)
    if ColumnKind.MODEL not in file.columns and len(set(names.values())) != 1:
        raise TraceError(path, f"has no model column. {NEEDED_COLUMNS}", file.header_line)
    if not file.columns.keys() & {ColumnKind.DURATION, ColumnKind.OUTPUT_TOKENS}:
        raise TraceError(path, f"has no duration column. {NEEDED_COLUMNS}", file.header_line)
    if not any(file.request_rows()):
        raise TraceError(path, "has no requests below its header.")

    time_column = file.columns[ColumnKind.TIME]
    times_s = trace_times.read_times_s(time_column)
    _check_within_a_year(time_column, times_s, "is over a year after the first request.")
    if ColumnKind.MODEL in file.columns:
        models = _read_models(file.columns[ColumnKind.MODEL], names)
    else:
        models = [next(iter(names.values()))] * len(times_s)
    durations_s = _read_durations_s(file.columns, tokens_per_s)
    return PackedList.sorted(SimulatedRequest, map(SimulatedRequest, times_s, models, durations_s))


def _read_models(column: TraceColumn, names: Mapping[str, str]) -> list[str]:
    # Interning makes all requests for a model that the config lacks share one string.
    models = [names.get(name) or sys.intern(name) for name in column]
    if "" in models:
        raise column.error(models.index(""), "is empty.")
    return models


def _read_durations_s(
    columns: Mapping[ColumnKind, TraceColumn], tokens_per_s: float
) -> Sequence[float]:
    if ColumnKind.DURATION in columns:
        column = columns[ColumnKind.DURATION]
        durations_s = trace_numbers.read_seconds(column)
    else:
        column = columns[ColumnKind.OUTPUT_TOKENS]
        tokens = trace_numbers.read_token_counts(column)
        if ColumnKind.INPUT_TOKENS in columns:
            inputs = trace_numbers.read_token_counts(columns[ColumnKind.INPUT_TOKENS])
            pairs = zip(inputs, tokens, strict=True)
            tokens = array("d", (prompt / _PREFILL_SPEEDUP + output for prompt, output in pairs))
        durations_s = array("d", (count / tokens_per_s for count in tokens))
    _check_within_a_year(column, durations_s, "makes a request last over a year.")
    return durations_s


def _check_within_a_year(column: TraceColumn, values_s: Sequence[float], problem: str) -> None:
    largest_s = max(values_s)
    if largest_s > _YEAR_S:
        raise column.error(values_s.index(largest_s), problem)
