"""This module counts what has happened since the controller started, for the metrics.

Gauges are not here, because the collector reads those from the scheduler at each scrape.
"""

from collections.abc import Container
from enum import StrEnum, auto

from fma_ray.controller.model_set import model_name
from fma_ray.protocol.engine import StartKind
from fma_ray.protocol.request_metrics import Counts, Histogram, Histograms, RequestMetrics
from fma_ray.scheduling import SchedulerQueries, actions, events


class FailedStep(StrEnum):
    """The values of the label `what` of `fma_failures_total`."""

    DOWNLOAD = auto()
    ENGINE = auto()


class Counters:
    """Counts and histograms. Each series is keyed by a model's name and one more label."""

    def __init__(self) -> None:
        self.requests = Counts()  # By outcome.
        self.first_token = Histograms(Histogram)  # By whether the request streams.
        self.actuation = Histograms(Histogram)  # By StartKind.
        self.queue_wait = Histograms(Histogram)  # By node.
        self.evictions = Counts()  # By budget.
        self.failures = Counts()  # By FailedStep.
        self.pauses = Histograms(Histogram)  # By node. Each request of a pause counts.

    def add(self, metrics: RequestMetrics) -> None:
        """Add what one gateway has served since its last heartbeat."""
        self.requests.update(metrics.requests)
        for key, histogram in metrics.first_token.items():
            self.first_token[key].add(histogram)

    def count_outcome(self, event: events.Event, queries: SchedulerQueries, now_s: float) -> None:
        """Count a failed download, or time a start or a wake.

        Call this before the scheduler gets `event`, while it still knows when that wake began.
        """
        if isinstance(event, events.FetchFinished) and event.error:
            self.failures[model_name(event.model), FailedStep.DOWNLOAD] += 1
        elif isinstance(event, events.EngineReady) and event.start != StartKind.AWAKE:
            engine = queries.engine(event.engine)
            if engine:
                histogram = self.actuation[model_name(engine.model), event.start]
                histogram.observe(now_s - engine.since_s)

    def count_eviction_or_failure(self, event: actions.RecordEvent) -> None:
        if event.budget:
            self.evictions[event.model, event.budget] += 1
        elif event.kind is actions.EventKind.FAIL:
            self.failures[event.model, FailedStep.ENGINE] += 1

    def count_pause(self, resume: actions.RecordEvent, node: str) -> None:
        """Count the pause that `resume` ends, once for each of its requests."""
        self.pauses[resume.model, node].observe(resume.paused_s, times=resume.requests)

    def keep_only(self, models: Container[str], nodes: Container[str]) -> None:
        """Drop the series of models and nodes that have gone, so that they do not pile up."""
        by_node = (self.queue_wait, self.pauses)
        histograms = (self.first_token, self.actuation, *by_node)
        for series in (self.requests, self.evictions, self.failures, *histograms):
            for model, label in list(series):
                if model and model not in models:  # Requests that named no model count under "".
                    del series[model, label]
        for series in by_node:
            for model, node in list(series):
                if node not in nodes:
                    del series[model, node]
