"""This module counts what has happened since the controller started, for the metrics.

Gauges are not here, because the collector reads those from the scheduler at each scrape.
"""

from collections import Counter
from collections.abc import Callable, Container, Mapping
from enum import StrEnum, auto
from typing import Any

from fma_ray.config import ModelConfig
from fma_ray.config.names import targets
from fma_ray.controller.model_set import model_name
from fma_ray.controller.observability.key_counters import KeyCounters
from fma_ray.protocol.engine import StartKind
from fma_ray.protocol.request_metrics import (
    Counts,
    Histogram,
    Histograms,
    NamedCounts,
    RequestMetrics,
)
from fma_ray.scheduling import SchedulerQueries, actions, events


class FailedStep(StrEnum):
    """The values of the label `what` of `fma_failures_total`."""

    DOWNLOAD = auto()
    ENGINE = auto()


class Counters:
    """Counts and histograms. The key of each series begins with a model's name."""

    def __init__(self) -> None:
        self.requests = Counts()  # By outcome.
        self.adapter_requests = NamedCounts()
        self.preset_requests = NamedCounts()
        self.keys = KeyCounters()
        self.first_token = Histograms(Histogram)  # By whether the request streams.
        self.actuation = Histograms(Histogram)  # By StartKind.
        self.queue_wait = Histograms(Histogram)  # By node.
        self.swaps = Counter[tuple[str]]()
        self.evictions = Counts()  # By budget.
        self.dropped_images = Counts()  # By budget.
        self.failures = Counts()  # By FailedStep.
        self.pauses = Histograms(Histogram)  # By node. Each request of a pause counts.

    def add(self, metrics: RequestMetrics) -> None:
        """Add what one gateway has served since its last heartbeat."""
        self.requests.update(metrics.requests)
        self.adapter_requests.update(metrics.adapter_requests)
        self.preset_requests.update(metrics.preset_requests)
        self.keys.add(metrics.by_key)
        for key, histogram in metrics.first_token.items():
            self.first_token[key].add(histogram)

    def count_outcome(self, event: events.Event, queries: SchedulerQueries, now_s: float) -> None:
        """Count a failed download, or time a start, a wake or a swap.

        Call this before the scheduler gets `event`, while it still knows when that wake began.
        """
        if isinstance(event, events.FetchFinished) and event.error:
            self.failures[model_name(event.model), FailedStep.DOWNLOAD] += 1
        elif isinstance(event, events.EngineReady) and event.start != StartKind.AWAKE:
            engine = queries.engine(event.engine)
            if engine:
                histogram = self.actuation[model_name(engine.model), event.start]
                histogram.observe(now_s - engine.since_s)

    def count_event(self, event: actions.RecordEvent) -> None:
        if event.kind is actions.EventKind.SWAP:
            self.swaps[event.model,] += 1
        elif event.kind is actions.EventKind.DROP and event.budget:
            self.dropped_images[event.model, event.budget] += 1
        elif event.budget:
            self.evictions[event.model, event.budget] += 1
        elif event.kind is actions.EventKind.FAIL:
            self.failures[event.model, FailedStep.ENGINE] += 1

    def count_pause(self, resume: actions.RecordEvent, node: str) -> None:
        """Count the pause that `resume` ends, once for each of its requests."""
        self.pauses[resume.model, node].observe(resume.paused_s, times=resume.requests)

    def keep_only(self, models: Mapping[str, ModelConfig], nodes: Container[str]) -> None:
        """Drop the series of names and nodes that have gone, so that they do not pile up."""
        by_node = (self.queue_wait, self.pauses)
        histograms = (self.first_token, self.actuation, *by_node)
        counts = (self.requests, self.swaps, self.evictions, self.dropped_images, self.failures)
        for series in (*counts, *histograms):
            # Requests that named no model count under "".
            _drop_series(series, lambda model, *_: model and model not in models)
        owners = {name: target.model for name, target in targets(models).items()}
        for by_name in (self.adapter_requests, self.preset_requests):
            _drop_series(by_name, lambda model, name, _: owners.get(name) != model)
        for series in by_node:
            _drop_series(series, lambda _, node: node not in nodes)


def _drop_series(series: dict[Any, Any], is_gone: Callable[..., object]) -> None:
    """Delete each series for whose labels `is_gone` returns something true."""
    for labels in [labels for labels in series if is_gone(*labels)]:
        del series[labels]
