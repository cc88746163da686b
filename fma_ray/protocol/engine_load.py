"""The figures that an engine itself keeps about its load, which /metrics passes on."""

from dataclasses import dataclass

METRICS_PATH = "/metrics"
LOAD_TIMEOUT_S = 1.0  # A scrape leaves out an engine that takes longer to answer.

# These are vLLM's names. The torch engine uses them too, so that vLLM's tools can read it.
RUNNING_METRIC = "vllm:num_requests_running"
WAITING_METRIC = "vllm:num_requests_waiting"
CACHE_USAGE_METRIC = "vllm:kv_cache_usage_perc"


@dataclass(frozen=True, kw_only=True)
class EngineLoad:
    """What an awake engine is working on. None means that it has no such figure."""

    running: float | None = None  # The requests in its batch.
    waiting: float | None = None  # Those in its own queue.
    cache_usage: float | None = None  # The fraction of its KV cache that is in use.

    def as_metrics(self) -> bytes:
        """Return the figures in Prometheus' text format, under vLLM's names."""
        figures = {
            RUNNING_METRIC: self.running,
            WAITING_METRIC: self.waiting,
            CACHE_USAGE_METRIC: self.cache_usage,
        }
        return "".join(
            f"# TYPE {name} gauge\n{name} {value}\n"
            for name, value in figures.items()
            if value is not None
        ).encode()
