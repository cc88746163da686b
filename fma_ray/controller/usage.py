"""Counts that gateways keep and the controller adds up."""

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field

BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 30, 60, 120, 300, 600)
OUTCOMES = ("ok", "rejected", "queue_full", "failed", "cancelled")


@dataclass
class Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKETS_S) + 1))
    sum_s: float = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKETS_S, seconds)] += 1
        self.sum_s += seconds

    def add(self, other: "Histogram") -> None:
        self.counts = [a + b for a, b in zip(self.counts, other.counts, strict=True)]
        self.sum_s += other.sum_s


# By a model's name, and one more label.
Counts = Counter[tuple[str, str]]
Histograms = defaultdict[tuple[str, str], Histogram]


@dataclass
class Usage:
    requests: Counts = field(default_factory=Counts)  # By outcome.
    first_token: Histograms = field(default_factory=lambda: Histograms(Histogram))  # By `stream`.
