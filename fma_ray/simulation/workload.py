"""This module defines a request to simulate, and generates synthetic requests from a seed."""

import random
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from fma_ray.simulation.packed_list import PackedList

_MAX_DURATION_S = 20.0


class SimulatedRequest(NamedTuple):
    """An inference request that arrives at `at_s`, and then holds its engine for `duration_s`."""

    at_s: float
    model: str
    duration_s: float


def zipf_weights(count: int, exponent: float) -> list[float]:
    """Return the popularity of `count` models by Zipf's law, the most popular first."""
    return [rank**-exponent for rank in range(1, count + 1)]


def synthetic(
    models: Sequence[str], weights: Sequence[float], per_second: float, span_s: float, seed: int
) -> Sequence[SimulatedRequest]:
    """Return `span_s` of Poisson arrivals, spread over `models` in proportion to `weights`."""
    generator = random.Random(seed)
    cumulative_weights = list(accumulate(weights))
    requests = PackedList(SimulatedRequest)
    at_s = generator.expovariate(per_second)
    while at_s < span_s:
        [model] = generator.choices(models, cum_weights=cumulative_weights)
        requests.append(
            SimulatedRequest(at_s=at_s, model=model, duration_s=_random_duration_s(generator))
        )
        at_s += generator.expovariate(per_second)
    return requests


def _random_duration_s(generator: random.Random) -> float:
    """Draw a log-normal duration. The median is 3.3 s: a chat response of a few hundred tokens."""
    return min(_MAX_DURATION_S, generator.lognormvariate(1.2, 0.6))
