"""Generate bursty traffic for many models, as a service that hosts them might see it.

People come in sessions, more of them by day than by night. A session stays with one model, and is
either a conversation or a burst of parallel requests. Popularity is skewed, and drifts.
"""

import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from fma_ray.simulation.workload import SimulatedRequest, zipf_weights

_HOUR_S = 3600
_SHORTEST_S, _LONGEST_S = 5.0, 600.0
_BURST_GAP_S = 2.0  # The mean time between the requests of a burst.
_THINK_S = 30.0  # The median time from an answer to the next question of a conversation.


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """The parameters of one kind of traffic. Each seed gives other requests of that kind."""

    days: float
    sessions_per_hour: float  # The mean over a day.
    models: int = 100
    zipf: float = 1.2
    drift: float = 1.0  # The standard deviation of the logarithm of a model's popularity.
    drift_hours: float = 24.0  # How long a rise or a fall in popularity lasts.
    daily_swing: float = 0.7  # The rate at the peak of a day is this much above the mean.
    turns: float = 4.0  # The mean number of requests in a conversation.
    burst_fraction: float = 0.05  # The sessions that are bursts.
    burst_size: float = 20.0  # The mean number of requests in a burst.
    median_s: float = 20.0  # The median duration. Each model has one of its own around it.

    @property
    def names(self) -> list[str]:
        """The models, with the one that is the most popular in the long run first."""
        return [f"m{rank}" for rank in range(self.models)]


FAMILY = {
    "sparse": Traffic(days=21, sessions_per_hour=11, median_s=30),
    "light": Traffic(days=7, sessions_per_hour=35, zipf=1.5),
    "medium": Traffic(days=2, sessions_per_hour=120),
    "long answers": Traffic(days=2, sessions_per_hour=60, median_s=60),
    "heavy": Traffic(days=1, sessions_per_hour=450, median_s=45),
}


def generate(traffic: Traffic, seed: int) -> list[SimulatedRequest]:
    """Return the requests in order of time."""
    source = random.Random(seed)
    medians_s = {name: traffic.median_s * source.lognormvariate(0, 0.5) for name in traffic.names}
    return sorted(
        request
        for at_s, model in _sessions(traffic, source)
        for request in _session(traffic, source, at_s, model, medians_s[model])
    )


def busy_models(requests: Sequence[SimulatedRequest], fraction: float = 0.99) -> int:
    """Return a percentile, over time, of how many models would be busy if nothing waited."""
    changes = sorted(
        change
        for at_s, model, duration_s in requests
        for change in ((at_s, 1, model), (at_s + duration_s, -1, model))
    )
    running = Counter[str]()
    seconds = [0.0] * (len({request.model for request in requests}) + 1)  # By busy models.
    busy, last_s = 0, changes[0][0]
    for at_s, step, model in changes:
        seconds[busy] += at_s - last_s
        last_s = at_s
        busy -= running[model] > 0
        running[model] += step
        busy += running[model] > 0
    totals_s = list(accumulate(seconds))
    return next(busy for busy, total_s in enumerate(totals_s) if total_s >= fraction * totals_s[-1])


def gpus_for(requests: Sequence[SimulatedRequest]) -> int:
    """Return twice as many GPUs as models are busy at the 99th percentile."""
    return 2 * busy_models(requests)


def _sessions(traffic: Traffic, source: random.Random) -> Iterator[tuple[float, str]]:
    """Yield the time and the model of each session. Rates and popularity change every hour."""
    names, usual = traffic.names, zipf_weights(traffic.models, traffic.zipf)
    # Each trend is an autoregressive process, whose standard deviation stays at `drift`.
    kept = math.exp(-1 / traffic.drift_hours)
    step = traffic.drift * math.sqrt(1 - kept**2)
    trends = [source.gauss(0, traffic.drift) for _ in names]
    for hour in range(round(24 * traffic.days)):
        trends = [kept * trend + source.gauss(0, step) for trend in trends]
        weights = [weight * math.exp(trend) for weight, trend in zip(usual, trends, strict=True)]
        cycle = 1 - traffic.daily_swing * math.cos(2 * math.pi * hour / 24)
        per_s = traffic.sessions_per_hour * cycle / _HOUR_S
        offset_s = source.expovariate(per_s)
        while offset_s < _HOUR_S:
            yield hour * _HOUR_S + offset_s, source.choices(names, weights)[0]
            offset_s += source.expovariate(per_s)


def _session(
    traffic: Traffic, source: random.Random, at_s: float, model: str, median_s: float
) -> Iterator[SimulatedRequest]:
    is_burst = source.random() < traffic.burst_fraction
    mean_requests = traffic.burst_size if is_burst else traffic.turns
    while True:
        duration_s = min(_LONGEST_S, max(_SHORTEST_S, median_s * source.lognormvariate(0, 0.8)))
        yield SimulatedRequest(at_s=at_s, model=model, duration_s=duration_s)
        if source.random() < 1 / mean_requests:
            return
        if is_burst:
            at_s += source.expovariate(1 / _BURST_GAP_S)
        else:
            at_s += duration_s + _THINK_S * source.lognormvariate(0, 1)
