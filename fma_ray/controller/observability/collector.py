"""This module gives the metrics of requests, queues and engines. docs/monitoring.md lists them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from prometheus_client.core import GaugeMetricFamily, Metric

from fma_ray.controller.context import Context
from fma_ray.controller.model_set import model_name
from fma_ray.controller.observability.counters import Counters, FailedStep
from fma_ray.controller.observability.families import counter, gauge, histogram
from fma_ray.controller.observability.status_builder import ShownState, engine_state, oldest_pause_s
from fma_ray.protocol.bridge import Duality
from fma_ray.protocol.request_metrics import Counts, RequestOutcome
from fma_ray.scheduling import ModelPolicy, ModelView, SchedulerQueries
from fma_ray.scheduling.actions import EVICTION_BUDGETS, Budget

# The time that the switches ahead of a request may add to max_wait before the wait is unusual.
_SWITCH_ALLOWANCE_S = 120.0
_PROVIDER_CONTAINER = "inference-server"  # The dual-Pods protocol fixes this name.


class MetricsCollector:
    """The metrics for one scrape, at the time `now_s`."""

    def __init__(
        self,
        context: Context,
        counters: Counters,
        models: Sequence[ModelView],
        dualities: Sequence[Duality],
        now_s: float,
    ) -> None:
        self._queries = context.queries
        self._launchers = context.launchers
        self._names = context.registry.current.names
        self._counters = counters
        self._declared = context.registry.current.declared
        kubernetes = context.registry.current.config.kubernetes
        self._namespace = kubernetes.namespace if kubernetes else ""
        self._dualities = dualities
        self._now_s = now_s
        self._models = models

    def collect(self) -> Iterator[Metric]:
        yield from self._requests()
        yield from self._adapters_and_presets()
        yield from self._queues()
        yield from self._pauses()
        yield from self._engines()
        yield from self._shared_engines()
        yield from self._budgets()
        yield from self._cluster()

    def _requests(self) -> Iterator[Metric]:
        yield self._counter_from_zero(
            "fma_requests",
            "Inference requests that have ended.",
            ["model", "outcome"],
            self._counters.requests,
            RequestOutcome,
        )
        yield histogram(
            "fma_time_to_first_token_seconds",
            "The time from a request's arrival to the first byte of its response's body.",
            ["model", "stream"],
            self._counters.first_token,
        )

    def _adapters_and_presets(self) -> Iterator[Metric]:
        """There may be thousands, so a name has no series until it has had a request."""
        adapters = Counter(
            (target.model,) for name, target in self._names.items() if name == target.adapter
        )
        yield gauge("fma_adapters", "The adapters that a model has.", ["model"], adapters)
        yield counter(
            "fma_adapter_requests",
            "Inference requests for an adapter that have ended.",
            ["model", "adapter", "outcome"],
            self._counters.adapter_requests,
        )
        yield counter(
            "fma_preset_requests",
            "Inference requests for a preset that have ended.",
            ["model", "preset", "outcome"],
            self._counters.preset_requests,
        )

    def _queues(self) -> Iterator[Metric]:
        queues = {
            (model.name, self._launchers.node_name(model.launcher or "")): model
            for model in self._models
        }
        yield gauge(
            "fma_queue_depth",
            "Requests that are waiting for their model.",
            ["model", "node"],
            {labels: model.waiting for labels, model in queues.items()},
        )
        yield gauge(
            "fma_queue_oldest_seconds",
            "How long the oldest request has waited.",
            ["model", "node"],
            {labels: self._oldest_wait_s(model) for labels, model in queues.items()},
        )
        yield histogram(
            "fma_queue_wait_seconds",
            "The waits of requests that found their model not awake.",
            ["model", "node"],
            self._counters.queue_wait,
        )
        yield gauge(
            "fma_queue_patience_seconds",
            "The model's max_wait plus its drain_timeout, or plus 2 minutes if it has none.",
            ["model"],
            {(model.name,): _patience_s(model.policy) for model in self._models},
        )

    def _pauses(self) -> Iterator[Metric]:
        yield gauge(
            "fma_paused_requests",
            "Requests that are paused until their engine wakes.",
            ["model"],
            {(model.name,): model.paused for model in self._models},
        )
        yield gauge(
            "fma_paused_oldest_seconds",
            "How long the oldest of those pauses has lasted.",
            ["model"],
            {(model.name,): oldest_pause_s(model, self._now_s) or 0 for model in self._models},
        )
        yield histogram(
            "fma_pause_seconds",
            "The length of each pause of each request that was resumed.",
            ["model", "node"],
            self._counters.pauses,
        )

    def _engines(self) -> Iterator[Metric]:
        states: Counter[tuple[str, str, ShownState]] = Counter()
        for engine in self._queries.engines():
            node = self._launchers.node_name(engine.launcher)
            states[model_name(engine.model), node, engine_state(engine)] += 1
        for model in self._models:
            if model.failure and not model.engines:
                states[model.name, "", ShownState.FAILED] += 1
        yield gauge("fma_engines", "Engines in each state.", ["model", "node", "state"], states)
        yield self._actuations()
        yield self._counter_from_zero(
            "fma_evictions",
            "Sleepers that were stopped to keep a budget.",
            ["model", "reason"],
            self._counters.evictions,
            EVICTION_BUDGETS,
        )
        yield self._counter_from_zero(
            "fma_failures",
            "Downloads and engines that failed.",
            ["model", "what"],
            self._counters.failures,
            FailedStep,
        )

    def _actuations(self) -> Metric:
        """The series of an InferenceServerConfig also have the labels that llm-d gives them."""
        family = histogram(
            "fma_actuation_seconds",
            "The durations of wakes and swaps (hot) and starts (warm or cold).",
            ["model", "path"],
            self._counters.actuation,
        )
        for sample in family.samples:
            if (model := sample.labels["model"]) in self._declared:
                sample.labels.update(isc_name=model, exported_namespace=self._namespace)
        return family

    def _shared_engines(self) -> Iterator[Metric]:
        kept = Counter(
            (model_name(model), self._launchers.node_name(engine.launcher), image.tier)
            for engine in self._queries.engines()
            for model, image in engine.kept.items()
        )
        yield gauge(
            "fma_kept_images",
            "Weight images of the model that the engines of other models keep.",
            ["model", "node", "tier"],
            kept,
        )
        yield counter(
            "fma_swaps",
            "Swaps of an engine to the model.",
            ["model"],
            {(model.name,): 0 for model in self._models} | dict(self._counters.swaps),
        )
        yield self._counter_from_zero(
            "fma_dropped_images",
            "Kept images that were dropped to keep a budget.",
            ["model", "reason"],
            self._counters.dropped_images,
            (Budget.HOST_MEMORY, Budget.DISK),
        )

    def _budgets(self) -> Iterator[Metric]:
        used: dict[tuple[str, str, str], float] = defaultdict(float)
        limits: dict[tuple[str, str, str], float] = defaultdict(float)
        for view in self._queries.budgets():
            # Several Ray workers may share one Kubernetes node, whose budgets are then their sum.
            key = (view.budget, self._launchers.node_name(view.launcher), view.device or "")
            used[key] += view.used
            limits[key] += view.limit
        labels = ["budget", "node", "UUID"]
        units = "in bytes for memory and the disk, and otherwise in engines or in GPUs"
        yield gauge("fma_budget_used", f"How much of a budget is used, {units}.", labels, used)
        yield gauge("fma_budget_limit", f"A budget's limit, {units}.", labels, limits)

    def _cluster(self) -> Iterator[Metric]:
        provider_labels = ["exported_namespace", "exported_pod", "exported_container"]
        yield gauge(
            "fma_duality",
            "1 for each GPU of each bound requester.",
            ["requester_name", "UUID", "node", "instance_id", *provider_labels],
            {
                (pair.requester, gpu, pair.node, pair.engine, *self._provider_of(pair)): 1
                for pair in self._dualities
                for gpu in pair.devices
            },
        )
        yield GaugeMetricFamily(
            "fma_launchers_missing",
            "Launchers that should be running, and are not.",
            value=len(self._launchers.joining) + len(self._launchers.problems),
        )

    def _provider_of(self, pair: Duality) -> tuple[str, str, str]:
        return self._namespace, pair.provider, _PROVIDER_CONTAINER

    def _counter_from_zero(
        self, name: str, about: str, labels: list[str], counts: Counts, kinds: Iterable[str]
    ) -> Metric:
        """Build a counter that has a series for each model and each of `kinds`, even at 0.

        Prometheus sees no rise in a series that is new, so it would miss the first of each.
        """
        zeros = {(model.name, kind): 0 for kind in kinds for model in self._models}
        return counter(name, about, labels, zeros | dict(counts))

    def _oldest_wait_s(self, model: ModelView) -> float:
        return 0.0 if model.waiting_since_s is None else self._now_s - model.waiting_since_s


def _patience_s(policy: ModelPolicy) -> float:
    """Return the wait, or the pause, beyond which a model counts as starving."""
    timeout_s = policy.drain_timeout_s
    return policy.max_wait_s + (_SWITCH_ALLOWANCE_S if timeout_s is None else timeout_s)


def served_models(queries: SchedulerQueries) -> list[ModelView]:
    """Return the models that are neither removed nor trials."""
    models = queries.models()
    return [model for model in models if not model.removed and model_name(model.name) == model.name]
