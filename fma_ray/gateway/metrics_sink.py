"""This module counts each request's record in the metrics that the next heartbeat carries."""

from fma_ray.gateway.heartbeat import Heartbeat
from fma_ray.gateway.route_cache import RouteCache
from fma_ray.protocol.request_metrics import KeyMeasure, RequestOutcome
from fma_ray.records.record import RequestRecord

# Every request takes this path, and plain strings are quicker to look up and to send than enums.
_PROMPT, _COMPLETION = KeyMeasure.PROMPT.value, KeyMeasure.COMPLETION.value
_RATE_LIMITED = RequestOutcome.RATE_LIMITED.value


class MetricsSink:
    """Takes the records of one gateway."""

    def __init__(self, heartbeat: Heartbeat, route_cache: RouteCache) -> None:
        self._heartbeat = heartbeat
        self._route_cache = route_cache

    def __call__(self, record: RequestRecord) -> None:
        metrics = self._heartbeat.metrics
        model, outcome = record.model or "", record.outcome
        metrics.requests[model, outcome] += 1
        if record.prompt_tokens:
            metrics.by_key[model, record.key or "", _PROMPT] += record.prompt_tokens
        if record.completion_tokens:
            metrics.by_key[model, record.key or "", _COMPLETION] += record.completion_tokens
        if outcome == _RATE_LIMITED:
            metrics.by_key[model, record.key or "", KeyMeasure.RATE_LIMITED] += 1
        # Only a known name may become a label, and a record has a model only if its name is known.
        if record.model and record.name and record.name != model:
            target = self._route_cache.catalog.names.get(record.name)
            if target and target.adapter:
                metrics.adapter_requests[model, target.adapter, outcome] += 1
            if target and target.preset is not None:
                metrics.preset_requests[model, record.name, outcome] += 1
        if record.first_token_ms is not None and outcome in ("ok", "cancelled"):
            stream_label = "true" if record.stream else "false"
            metrics.first_token[model, stream_label].observe(record.first_token_ms / 1000)
