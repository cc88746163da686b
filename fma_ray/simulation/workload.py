"""Requests to simulate, and a seeded way to make some up."""

import random
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from fma_ray.simulation.tables import Table

_LONGEST_S = 20.0


class Request(NamedTuple):
    at_s: float
    model: str
    duration_s: float


def duration_s(source: random.Random) -> float:
    """Log-normal, with a median of 3.3 s: a chat reply of a few hundred tokens."""
    return min(_LONGEST_S, source.lognormvariate(1.2, 0.6))


def zipf_weights(count: int, exponent: float) -> list[float]:
    return [rank**-exponent for rank in range(1, count + 1)]


def synthetic(
    models: Sequence[str], weights: Sequence[float], per_second: float, span_s: float, seed: int
) -> Sequence[Request]:
    """Poisson arrivals."""
    source, sums = random.Random(seed), list(accumulate(weights))
    requests, at_s = Table(Request), 0.0
    while (at_s := at_s + source.expovariate(per_second)) < span_s:
        [model] = source.choices(models, cum_weights=sums)
        requests.append(Request(at_s, model, duration_s(source)))
    return requests
