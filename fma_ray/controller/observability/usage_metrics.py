"""These functions give the metrics of use: tokens, GPU time, engines' load and records."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from prometheus_client.core import Metric

from fma_ray.controller.context import Context
from fma_ray.controller.model_set import model_name
from fma_ray.controller.observability.families import Samples, counter, gauge
from fma_ray.controller.observability.gpu_time import GpuTime, GpuUse
from fma_ray.controller.observability.key_counters import KeyCounters
from fma_ray.controller.request_log import RequestLogService
from fma_ray.protocol.engine import EngineState
from fma_ray.protocol.engine_load import EngineLoad
from fma_ray.protocol.request_metrics import KeyMeasure

_TOKEN_KINDS = (KeyMeasure.PROMPT, KeyMeasure.COMPLETION)


def tokens(counters: KeyCounters, models: Sequence[str], only_key: str | None) -> Iterator[Metric]:
    """Yield the counters by model and by key. With `only_key`, no other key is named."""
    yield counter(
        "fma_tokens",
        "Tokens of the requests that have ended.",
        ["model", "kind"],
        {
            (model, kind): counters.by_model[model, kind]
            for model in models
            for kind in _TOKEN_KINDS
        },
    )
    by_key = counters.by_key(only_key)
    yield counter(
        "fma_key_tokens",
        "Tokens of the requests that have ended, by key.",
        ["model", "key", "kind"],
        {labels: count for labels, count in by_key.items() if labels[2] in _TOKEN_KINDS},
    )
    yield counter(
        "fma_key_rate_limited_requests",
        "Requests that were refused for their key's rate limit.",
        ["model", "key"],
        {
            (model, key): count
            for (model, key, measure), count in by_key.items()
            if measure == KeyMeasure.RATE_LIMITED
        },
    )


def gpu_seconds(gpu_time: GpuTime, models: Sequence[str]) -> Metric:
    seconds = gpu_time.seconds()
    return counter(
        "fma_gpu_seconds",
        "The time for which engines have held their devices, times their shares.",
        ["model", "use"],
        {(model, use): seconds.get((model, use), 0) for model in models for use in GpuUse},
    )


def request_log(log: RequestLogService) -> Iterator[Metric]:
    yield counter(
        "fma_request_records",
        "Records that were written to the request log, or that a gateway had no room for.",
        ["outcome"],
        {("written",): log.written, ("dropped",): log.dropped},
    )
    about = "1 while the request log cannot be written."
    yield gauge("fma_request_log_failing", about, [], {(): log.is_failing})


def engine_loads(context: Context, loads: Mapping[str, EngineLoad]) -> Iterator[Metric]:
    """Yield the engines' own figures by model and node, since engines' ids keep changing."""
    grouped: defaultdict[tuple[str, str], list[EngineLoad]] = defaultdict(list)
    for engine_id, load in loads.items():
        engine = context.queries.engine(engine_id)
        if engine and engine.state in (EngineState.AWAKE, EngineState.DRAINING):
            node = context.launchers.node_name(engine.launcher)
            grouped[model_name(engine.model), node].append(load)

    def combined(
        figure: Callable[[EngineLoad], float | None], combine: Callable[[list[float]], float]
    ) -> Samples:
        known = {
            labels: [value for value in map(figure, each) if value is not None]
            for labels, each in grouped.items()
        }
        return {labels: combine(values) for labels, values in known.items() if values}

    yield gauge(
        "fma_engine_running_requests",
        "Requests that awake engines are computing.",
        ["model", "node"],
        combined(lambda load: load.running, sum),
    )
    yield gauge(
        "fma_engine_waiting_requests",
        "Requests in the awake engines' own queues.",
        ["model", "node"],
        combined(lambda load: load.waiting, sum),
    )
    yield gauge(
        "fma_engine_kv_cache_usage_ratio",
        "The fraction of its KV cache that the fullest awake engine uses.",
        ["model", "node"],
        combined(lambda load: load.cache_usage, max),
    )
