"""These functions build Prometheus' metric families from plain mappings."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from fma_ray.protocol.request_metrics import BUCKETS_S, Histograms

_BUCKET_BOUNDS = [*(str(float(bound_s)) for bound_s in BUCKETS_S), "+Inf"]

Samples = Mapping[Any, float]  # By a tuple with the value of each label.


def counter(name: str, about: str, labels: list[str], samples: Samples) -> Metric:
    family = CounterMetricFamily(name, about, labels=labels)
    for values, count in samples.items():
        family.add_metric(values, count)
    return family


def gauge(name: str, about: str, labels: list[str], samples: Samples) -> Metric:
    family = GaugeMetricFamily(name, about, labels=labels)
    for values, amount in samples.items():
        family.add_metric(values, amount)
    return family


def histogram(name: str, about: str, labels: list[str], histograms: Histograms) -> Metric:
    family = HistogramMetricFamily(name, about, labels=labels)
    for values, each in histograms.items():
        buckets = list(zip(_BUCKET_BOUNDS, accumulate(each.counts), strict=True))
        family.add_metric(values, buckets, each.sum_s)
    return family
