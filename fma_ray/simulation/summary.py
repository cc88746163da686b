"""A summary condenses a simulation into the figures that `fma simulate` prints.

The field names are those of `fma simulate --json`, and so are public.
"""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import repeat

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
    switches: int  # Wakes and starts together.
    starts: int
    evictions: int
    models: dict[str, WaitStats]


def percentile(ordered: Sequence[float], fraction: float) -> float:
    """Return a percentile of sorted values by the nearest-rank method, or 0 if there are none."""
    return ordered[max(0, math.ceil(fraction * len(ordered)) - 1)] if ordered else 0.0


def summarise(result: SimulationResult, gpus: int) -> SimulationSummary:
    by_model = defaultdict[str, PackedList[ServedRequest]](lambda: PackedList(ServedRequest))
    for request in result.served:
        by_model[request.model].append(request)
    starts = result.event_counts[actions.EventKind.START]
    return SimulationSummary(
        **dict(_waits(result.served)),
        gpus=gpus,
        requests=len(result.served) + result.refusals.total(),
        refused=result.refusals.total(),
        cut_off=result.cut_off,
        switches=result.event_counts[actions.EventKind.WAKE] + starts,
        starts=starts,
        evictions=result.event_counts[actions.EventKind.EVICT],
        models={name: _waits(by_model[name]) for name in sorted(by_model)},
    )


def _waits(served: Sequence[ServedRequest]) -> WaitStats:
    waits_s = _sorted(request.wait_s for request in served)
    delays_s = _sorted(request.delay_s for request in served)
    starts = Counter(request.start for request in served)
    total = max(1, len(served))
    return WaitStats(
        served=len(served),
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
        paused=sum(request.paused_s > 0 for request in served),
        slowdown_p99=percentile(_sorted(request.slowdown for request in served), 0.99),
        hit_rates={kind.value: round(starts[kind] / total, 4) for kind in _SIMULATED_STARTS},
    )


def _sorted(values: Iterable[float]) -> Sequence[float]:
    """Round values to a thousandth, and sort them by counting, which takes little memory."""
    ordered = array("d")
    for value, count in sorted(Counter(round(value, 3) for value in values).items()):
        ordered.extend(repeat(value, count))
    return ordered
