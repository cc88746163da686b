"""What `fma simulate --json` gives."""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import repeat

from pydantic import BaseModel

from fma_ray.protocol.engine import StartKind
from fma_ray.simulation.simulator import Served, SimulationResult
from fma_ray.simulation.tables import Table

_SIMULATED_STARTS = (StartKind.AWAKE, StartKind.HOT, StartKind.WARM)


class Waits(BaseModel):
    served: int
    wait_mean_s: float
    wait_p50_s: float
    wait_p90_s: float
    wait_p99_s: float
    wait_max_s: float
    hit_rates: dict[str, float]  # The part of the requests that found it awake, hot or warm.


class Summary(Waits):
    gpus: int
    requests: int
    refused: int
    cut_off: int
    switches: int  # Wakes and starts.
    starts: int
    evictions: int
    models: dict[str, Waits]


def percentile(ordered: Sequence[float], part: float) -> float:
    """By nearest rank."""
    return ordered[max(0, math.ceil(part * len(ordered)) - 1)] if ordered else 0.0


def summarise(record: SimulationResult, gpus: int) -> Summary:
    by_model = defaultdict[str, Table[Served]](lambda: Table(Served))
    for served in record.served:
        by_model[served.model].append(served)
    return Summary(
        **dict(_waits(record.served)),
        gpus=gpus,
        requests=len(record.served) + record.refusals.total(),
        refused=record.refusals.total(),
        cut_off=record.cut_off,
        switches=record.notes["wake"] + record.notes["start"],
        starts=record.notes["start"],
        evictions=record.notes["evict"],
        models={name: _waits(by_model[name]) for name in sorted(by_model)},
    )


def _waits(served: Sequence[Served]) -> Waits:
    waits = array("d")
    for wait_s, times in sorted(Counter(round(each.wait_s, 3) for each in served).items()):
        waits.extend(repeat(wait_s, times))
    starts, count = Counter(each.start for each in served), max(1, len(served))
    return Waits(
        served=len(served),
        wait_mean_s=round(sum(waits) / count, 3),
        wait_p50_s=percentile(waits, 0.5),
        wait_p90_s=percentile(waits, 0.9),
        wait_p99_s=percentile(waits, 0.99),
        wait_max_s=percentile(waits, 1),
        hit_rates={kind.value: round(starts[kind] / count, 4) for kind in _SIMULATED_STARTS},
    )
