"""The request counts and latencies that each gateway sends to the controller in its heartbeat.

They are plain data rather than Prometheus collectors, because the controller adds up those of all
gateways, so that any of them can answer a scrape for the whole cluster.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import StrEnum, auto

BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 30, 60, 120, 300, 600)


class RequestOutcome(StrEnum):
    """How a request ended, as the `outcome` label of the request metrics gives it."""

    OK = auto()
    REJECTED = auto()
    QUEUE_FULL = auto()
    RATE_LIMITED = auto()
    FAILED = auto()
    CANCELLED = auto()


class KeyMeasure(StrEnum):
    """What is counted for each key."""

    PROMPT = auto()  # Tokens.
    COMPLETION = auto()  # Tokens.
    RATE_LIMITED = auto()  # Requests.


@dataclass
class Histogram:
    """Durations, counted for each of BUCKETS_S and for all above the last. Not cumulative."""

    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKETS_S) + 1))
    sum_s: float = 0.0

    def observe(self, seconds: float, times: int = 1) -> None:
        self.counts[bisect_left(BUCKETS_S, seconds)] += times
        self.sum_s += seconds * times

    def add(self, other: "Histogram") -> None:
        self.counts = [a + b for a, b in zip(self.counts, other.counts, strict=True)]
        self.sum_s += other.sum_s


# The key of each series is a model's name and the value of one more label.
Counts = Counter[tuple[str, str]]
Histograms = defaultdict[tuple[str, str], Histogram]
# The key is a model's name, the name of an adapter, a preset or a key, and one more value.
NamedCounts = Counter[tuple[str, str, str]]


@dataclass
class RequestMetrics:
    """What one gateway has served since its last heartbeat."""

    requests: Counts = field(default_factory=Counts)  # By outcome.
    first_token: Histograms = field(default_factory=lambda: Histograms(Histogram))  # By `stream`.
    # These requests are in `requests` too. A preset on an adapter counts in both of these.
    adapter_requests: NamedCounts = field(default_factory=NamedCounts)
    preset_requests: NamedCounts = field(default_factory=NamedCounts)
    # By KeyMeasure. With many keys most entries are new, and for those a Counter is slower.
    by_key: dict[tuple[str, str, str], int] = field(default_factory=lambda: defaultdict(int))


@dataclass(frozen=True, kw_only=True)
class MetricsView:
    """What one scrape may see. By default that is everything."""

    only_key: str | None = None  # If this is set, no other key is named.
    names: frozenset[str] | None = None  # If set, only these models, adapters and presets are.
