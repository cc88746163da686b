"""This module answers a scrape of /metrics, with as much as the scraper's key may see."""

import asyncio
import time
from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from fma_ray.controller.bridge_sync import BridgeSync
from fma_ray.controller.context import Context
from fma_ray.controller.observability import usage_metrics
from fma_ray.controller.observability.collector import MetricsCollector, served_models
from fma_ray.controller.observability.counters import Counters
from fma_ray.controller.observability.gpu_time import GpuTime
from fma_ray.controller.request_log import RequestLogService
from fma_ray.keys import BUILT_IN_NAMES
from fma_ray.protocol.engine_load import LOAD_TIMEOUT_S, EngineLoad
from fma_ray.protocol.request_metrics import MetricsView

_NAME_LABELS = ("model", "adapter", "preset")


class Scraper:
    """Gathers the metrics. It only reads: the scheduler never hears of a scrape."""

    def __init__(
        self,
        context: Context,
        counters: Counters,
        gpu_time: GpuTime,
        bridge: BridgeSync,
        request_log: RequestLogService,
    ) -> None:
        self._context = context
        self._counters = counters
        self._gpu_time = gpu_time
        self._bridge = bridge
        self._request_log = request_log
        self._asking: asyncio.Task[dict[str, dict[str, EngineLoad]]] | None = None

    async def scrape(self, view: MetricsView) -> bytes:
        """Return the whole cluster's metrics, in Prometheus' text format."""
        loads = await self._engine_loads()
        context, counters = self._context, self._counters
        configs = context.registry.current.models
        counters.keep_only(configs, context.launchers.node_names)
        counters.keys.keep_only(configs, context.keys.names | BUILT_IN_NAMES)
        self._gpu_time.keep_only(configs)
        models = served_models(context.queries)
        names = [model.name for model in models]
        collector = MetricsCollector(
            context, counters, models, self._bridge.dualities, time.monotonic()
        )
        families = [
            *collector.collect(),
            *usage_metrics.tokens(counters.keys, names, view.only_key),
            usage_metrics.gpu_seconds(self._gpu_time, names),
            *usage_metrics.engine_loads(context, loads),
            *usage_metrics.request_log(self._request_log),
        ]
        return generate_latest(_Visible(families, view))

    async def _engine_loads(self) -> dict[str, EngineLoad]:
        """Return the engines' own figures, by engine.

        Any key may scrape, and an engine's /metrics is costly, so concurrent scrapes share a call.
        """
        if self._asking is None or self._asking.done():
            asking = self._context.launchers.ask_all(lambda api: api.loads(), 2 * LOAD_TIMEOUT_S)
            self._asking = self._context.tasks.spawn(asking)
        answers = await asyncio.shield(self._asking)
        return {engine: load for loads in answers.values() for engine, load in loads.items()}


class _Visible(Collector):
    """The samples that a key may see. One that is limited to some models sees only theirs."""

    def __init__(self, families: Iterable[Metric], view: MetricsView) -> None:
        self._families = families
        self._view = view

    def collect(self) -> Iterator[Metric]:
        for family in self._families:
            family.samples = [sample for sample in family.samples if self._shows(sample.labels)]
            yield family

    def _shows(self, labels: Mapping[str, str]) -> bool:
        names = self._view.names
        if names is None:
            return True
        named = [labels[label] for label in _NAME_LABELS if label in labels]
        return bool(named) and names.issuperset(named)
