"""A summary condenses a simulation into the figures that `fma simulate` prints.

The field names are those of `fma simulate --json`, and so are public.
"""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, MutableSequence, Sequence
from itertools import repeat
from operator import add
from typing import Any

from pydantic import BaseModel

from fma_ray.protocol.engine import StartKind
from fma_ray.scheduling import actions
from fma_ray.simulation.packed_list import PackedList
from fma_ray.simulation.result import ServedRequest, SimulationResult

# The simulator has no cold starts.
_SIMULATED_STARTS = (StartKind.AWAKE, StartKind.HOT, StartKind.WARM)


class WaitStats(BaseModel):
    """How long a set of served requests waited, and their delays: the wait plus the time paused."""

    served: int
    wait_mean_s: float
    wait_p50_s: float
    wait_p90_s: float
    wait_p99_s: float
    wait_max_s: float
    delay_mean_s: float
    delay_p50_s: float
    delay_p90_s: float
    delay_p99_s: float
    delay_max_s: float
    paused: int  # The requests that were paused at least once.
    slowdown_p99: float  # How many times as long as alone a request ran, apart from its delay.
    hit_rates: dict[str, float]  # The fraction of requests whose model was awake, hot or warm.


class SimulationSummary(WaitStats):
    """The waits of all requests, the scheduler's counts, and the waits for each model."""

    gpus: int
    requests: int
    refused: int
    cut_off: int  # Requests that outlasted a drain_timeout.
    switches: int  # Wakes, swaps and starts together.
    swaps: int
    first_loads: int  # The swaps that had to read a checkpoint.
    drops: int  # Of kept images.
    starts: int
    evictions: int
    peak_engines: int
    models: dict[str, WaitStats]


def percentile(ordered: Sequence[float], fraction: float) -> float:
    """Return a percentile of sorted values by the nearest-rank method, or 0 if there are none."""
    return ordered[max(0, math.ceil(fraction * len(ordered)) - 1)] if ordered else 0.0


def delay_p99_s(result: SimulationResult) -> float:
    """Return that field of the summary alone, which takes far less time than all of them."""
    return percentile(_sorted(result.delays_s()), 0.99)


def summarise(result: SimulationResult, gpus: int) -> SimulationSummary:
    served = result.served
    rows_by_model = defaultdict[str, MutableSequence[int]](lambda: array("q"))
    for row, model in enumerate(served.column("model")):
        rows_by_model[model].append(row)
    starts = result.event_counts[actions.EventKind.START]
    return SimulationSummary(
        **dict(_waits(served, range(len(served)))),
        gpus=gpus,
        requests=len(served) + result.refusals.total(),
        refused=result.refusals.total(),
        cut_off=result.cut_off,
        switches=result.event_counts[actions.EventKind.WAKE] + len(result.swaps) + starts,
        swaps=len(result.swaps),
        first_loads=sum(result.swaps.column("is_first_load")),
        drops=result.drops,
        starts=starts,
        evictions=result.event_counts[actions.EventKind.EVICT],
        peak_engines=result.peak_engines,
        models={name: _waits(served, rows_by_model[name]) for name in sorted(rows_by_model)},
    )


def _waits(served: PackedList[ServedRequest], rows: Sequence[int]) -> WaitStats:
    def column(name: str) -> Iterator[Any]:
        return map(served.column(name).__getitem__, rows)

    waits_s = _sorted(column("wait_s"))
    delays_s = _sorted(map(add, column("wait_s"), column("paused_s")))
    starts = Counter(column("start"))
    total = max(1, len(rows))
    return WaitStats(
        served=len(rows),
        wait_mean_s=round(sum(waits_s) / total, 3),
        wait_p50_s=percentile(waits_s, 0.5),
        wait_p90_s=percentile(waits_s, 0.9),
        wait_p99_s=percentile(waits_s, 0.99),
        wait_max_s=percentile(waits_s, 1),
        delay_mean_s=round(sum(delays_s) / total, 3),
        delay_p50_s=percentile(delays_s, 0.5),
        delay_p90_s=percentile(delays_s, 0.9),
        delay_p99_s=percentile(delays_s, 0.99),
        delay_max_s=percentile(delays_s, 1),
        paused=sum(map(bool, column("paused_s"))),
        slowdown_p99=percentile(_sorted(column("slowdown")), 0.99),
        hit_rates={kind.value: round(starts[kind] / total, 4) for kind in _SIMULATED_STARTS},
    )


def _sorted(values: Iterable[float]) -> Sequence[float]:
    """Round values to a thousandth, and sort them by counting, which takes little memory."""
    counts = Counter(round(1000 * value) for value in values)
    ordered = array("d")
    for thousandths in sorted(counts):
        ordered.extend(repeat(thousandths / 1000, counts[thousandths]))
    return ordered
