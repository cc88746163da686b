"""What has happened since the controller started, counted. Only known models are."""

from collections.abc import Container, Mapping

from fma_ray.controller.roster import model_name
from fma_ray.protocol.engine import StartKind
from fma_ray.protocol.request_metrics import Counts, Histogram, Histograms, RequestMetrics
from fma_ray.scheduling import actions, events
from fma_ray.scheduling.state import Engine


class Meters:
    def __init__(self) -> None:
        self.requests = Counts()
        self.first_token = Histograms(Histogram)
        self.actuation = Histograms(Histogram)  # By path.
        self.queue_wait = Histograms(Histogram)  # By node.
        self.evictions = Counts()  # By budget.
        self.failures = Counts()

    def add(self, usage: RequestMetrics) -> None:
        self.requests.update(usage.requests)
        for key, histogram in usage.first_token.items():
            self.first_token[key].add(histogram)

    def see(self, event: events.Event, engines: Mapping[str, Engine], now_s: float) -> None:
        """Before the scheduler does, while the engine is still in its transition."""
        if isinstance(event, events.FetchFinished) and event.error:
            self.failures[model_name(event.model), "download"] += 1
        elif isinstance(event, events.EngineReady):
            engine = engines.get(event.engine)
            if engine and event.start != StartKind.AWAKE:
                model = model_name(engine.model.name)
                self.actuation[model, event.start].observe(now_s - engine.since_s)

    def note(self, note: actions.RecordEvent) -> None:
        if note.budget:
            self.evictions[note.model, note.budget] += 1
        elif note.kind == "fail":
            self.failures[note.model, "engine"] += 1

    def keep_only(self, models: Container[str], nodes: Container[str]) -> None:
        """Models and nodes come and go, and their series must not pile up."""
        for series in vars(self).values():
            for model, label in list(series):
                if (model and model not in models) or (
                    series is self.queue_wait and label not in nodes
                ):
                    del series[model, label]
