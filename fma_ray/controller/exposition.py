"""The whole cluster's metrics, in Prometheus' text form. docs/monitoring.md describes them."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate

from prometheus_client import Metric, generate_latest

from fma_ray.controller.hosts import LauncherPool
from fma_ray.controller.meters import Meters
from fma_ray.controller.roster import model_name
from fma_ray.controller.view import engine_state
from fma_ray.protocol.bridge import Duality
from fma_ray.protocol.engine import EngineState
from fma_ray.protocol.request_metrics import BUCKETS_S, OUTCOMES, Histograms
from fma_ray.scheduling import Scheduler
from fma_ray.scheduling.eviction import BUDGETS, COUNT, DISK, HOST, RESIDUE
from fma_ray.scheduling.state import Demand, Device, Engine, Model

_EDGES = [*map(str, map(float, BUCKETS_S)), "+Inf"]

Samples = Iterable[tuple[Sequence[str], float]]


class Scrape:
    """`parked` counts each model's requests that have no device yet."""

    def __init__(
        self,
        core: Scheduler,
        launchers: LauncherPool,
        meters: Meters,
        dualities: Sequence[Duality],
        parked: Mapping[str, int],
        now_s: float,
    ) -> None:
        self._core, self._launchers, self._meters = core, launchers, meters
        self._dualities, self._parked, self._now_s = dualities, parked, now_s
        self._models = [model for model in core.books.models.values() if _is_served(model)]

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield from self._requests()
        yield from self._queues()
        yield from self._engines()
        yield from self._budgets()
        bound = (((d.requester, gpu, d.node), 1) for d in self._dualities for gpu in d.devices)
        yield _gauge("duality", "A bound requester's GPU.", "requester_name UUID node", bound)
        missing = len(self._launchers.joining) + len(self._launchers.problems)
        yield _gauge("launchers_missing", "Launchers that should be up.", "", [((), missing)])

    def _requests(self) -> Iterator[Metric]:
        meters = self._meters
        ended = self._from_zero(meters.requests, OUTCOMES)
        yield _counter("requests", "Inference requests that have ended.", "model outcome", ended)
        about = "From a request to the first byte of its reply's body."
        yield _histogram("time_to_first_token_seconds", about, "model stream", meters.first_token)

    def _queues(self) -> Iterator[Metric]:
        places = [(model, (model.name, self._node_of(model))) for model in self._models]
        depths = ((at, len(m.waiters) + self._parked.get(m.name, 0)) for m, at in places)
        yield _gauge("queue_depth", "Requests that wait.", "model node", depths)
        ages = ((at, self._oldest_s(model)) for model, at in places)
        yield _gauge("queue_oldest_seconds", "How long the first has waited.", "model node", ages)
        about = "The waits of requests that found their model not awake."
        yield _histogram("queue_wait_seconds", about, "model node", self._meters.queue_wait)
        bounds = (((m.name,), m.policy.max_wait_s + m.policy.drain_timeout_s) for m in self._models)
        yield _gauge("queue_patience_seconds", "max_wait plus drain_timeout.", "model", bounds)

    def _engines(self) -> Iterator[Metric]:
        meters, engines = self._meters, self._core.books.engines.values()
        states = Counter(
            (model_name(e.model.name), self._node(e.launcher), engine_state(e)) for e in engines
        )
        states.update((m.name, "", "failed") for m in self._models if m.failure and not m.engines)
        yield _gauge("engines", "Engines in each state.", "model node state", states.items())
        about = "Wakes (hot) and starts (warm or cold)."
        yield _histogram("actuation_seconds", about, "model path", meters.actuation)
        evictions = self._from_zero(meters.evictions, BUDGETS)
        yield _counter("evictions", "Sleepers stopped for a budget.", "model reason", evictions)
        failures = self._from_zero(meters.failures, ("download", "engine"))
        yield _counter("failures", "Downloads and engines that failed.", "model what", failures)

    def _budgets(self) -> Iterator[Metric]:
        used: dict[tuple[str, str, str], float] = {}
        limits = dict(used)
        for device in self._core.books.devices.values():
            for budget, use, limit in self._of_device(device):
                key = (budget, self._node(device.slots[0].launcher), device.id)
                used[key], limits[key] = use, limit
        for node in self._core.launchers.nodes.values():
            if node.slots and math.isfinite(node.host_budget_bytes):
                for budget, use, limit in (
                    (HOST, node.host_bytes, node.host_budget_bytes),
                    (DISK, node.disk_bytes, node.disk_budget_bytes),
                ):
                    key = (budget, self._node(node.slots[0].launcher), "")
                    used[key] = used.get(key, 0) + use  # Workers may share a machine.
                    limits[key] = limits.get(key, 0) + limit
        about = "In bytes for memory, and otherwise in engines or in parts of a GPU."
        yield _gauge("budget_used", about, "budget node UUID", used.items())
        yield _gauge("budget_limit", about, "budget node UUID", limits.items())

    def _of_device(self, device: Device) -> Iterator[tuple[str, float, float]]:
        asleep = [engine for engine in device.engines if engine.state is EngineState.ASLEEP]
        all_asleep = len(asleep) == len(device.engines)
        limit = self._core.books.limits.sleepers_per_device
        yield COUNT, len(asleep), limit + all_asleep
        shares = sum(slot.part(e.share_bytes) for slot in device.slots for e in slot.holders)
        yield "shares", float(shares), min(1, sum(slot.capacity.portion for slot in device.slots))
        if reserve_bytes := device.reserve_bytes:
            yield RESIDUE, sum(e.memory.residue_bytes for e in asleep), reserve_bytes

    def _from_zero(self, counts: Mapping[tuple[str, str], int], kinds: Iterable[str]) -> Samples:
        """Prometheus sees no rise in a series that is new, and would miss the first of each."""
        zeros = {(model.name, kind): 0 for kind in kinds for model in self._models}
        return (zeros | dict(counts)).items()

    def _oldest_s(self, model: Model) -> float:
        return next((self._now_s - waiter.since_s for waiter in model.waiters.values()), 0.0)

    def _node_of(self, model: Model) -> str:
        places: list[Demand | Engine] = [*model.demands, *(e for e in model.engines if e.active)]
        return self._node(places[0].launcher) if places else ""

    def _node(self, launcher: str) -> str:
        member = self._launchers.members.get(launcher)
        return member.node_name if member else ""


def _gauge(name: str, about: str, labels: str, samples: Samples, kind: str = "gauge") -> Metric:
    metric = Metric(f"fma_{name}", about, kind)
    for values, value in samples:
        full_name = metric.name + "_total" * (kind == "counter")
        metric.add_sample(full_name, dict(zip(labels.split(), values, strict=True)), value)
    return metric


def _counter(name: str, about: str, labels: str, samples: Samples) -> Metric:
    return _gauge(name, about, labels, samples, "counter")


def _histogram(name: str, about: str, labels: str, histograms: Histograms) -> Metric:
    metric = Metric(f"fma_{name}", about, "histogram")
    for values, histogram in histograms.items():
        named = dict(zip(labels.split(), values, strict=True))
        for edge, count in zip(_EDGES, accumulate(histogram.counts), strict=True):
            metric.add_sample(f"{metric.name}_bucket", named | {"le": edge}, count)
        metric.add_sample(f"{metric.name}_count", named, sum(histogram.counts))
        metric.add_sample(f"{metric.name}_sum", named, histogram.sum_s)
    return metric


def _is_served(model: Model) -> bool:
    return not model.removed and model_name(model.name) == model.name
