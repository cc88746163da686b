"""This module decides what to ask of Ray's autoscaler, and which idle nodes to release to it.

It does no I/O and has no clock. The ClusterManager calls it every second, and acts on the result.
Ray removes a node only when nothing runs on it, so releasing a node means ending its launchers.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from fma_ray.capacity.packing import gpus_needed
from fma_ray.config.schema import Autoscaling
from fma_ray.scheduling import UnmetDemand

# A model is *late* if it has a place, but waits there beyond max_wait or cannot scale up. GPUs are
# requested for it once it has been late for this long, even with gaps.
LATE_FOR_S = 10.0
_MODELS_IN_NOTE = 5


@dataclass(frozen=True, kw_only=True)
class GpuNode:
    """A live node that has GPUs."""

    id: str
    gpus: int
    in_use: bool  # An engine on it is awake or awaited, it drains, or its GPUs are not ours.
    releasable: bool = True  # It has a launcher, its GPUs are not borrowed, and it is not the head.


@dataclass(frozen=True, kw_only=True)
class _Lateness:
    demand: UnmetDemand
    first_seen_s: float
    last_seen_s: float


class Autoscaler:
    """Turns unmet demand and idle nodes into `bundles`, `released_nodes` and `note`.

    With autoscaling off it only keeps `note`, which tells the operator what is missing.
    """

    def __init__(self, settings: Autoscaling) -> None:
        # The least size of the whole cluster. Each entry is a number of GPUs on one node.
        self.bundles: list[int] = []
        self.released_nodes: set[str] = set()  # These should have no launcher.
        self.note: str | None = None
        self._settings = settings
        self._late: dict[str, _Lateness] = {}  # By model.
        self._last_used_s: dict[str, float] = {}  # By node.
        self._last_growth_s = -math.inf
        self._last_shortage_s = -math.inf

    def update(
        self, demand: Mapping[str, UnmetDemand], nodes: Sequence[GpuNode], now_s: float
    ) -> None:
        """Decide again, from each model's unmet demand and the live nodes."""
        self._track_nodes(nodes, now_s)
        lasting = self._lasting_demand(demand, now_s)
        self.note = _shortage_note(lasting, enabled=self._settings.enabled)
        if not self._settings.enabled:
            return
        cooldown_s = self._settings.cooldown
        kept = [node for node in nodes if node.id not in self.released_nodes]
        # If a free node does not meet some demand, another such node would not either. Leaving that
        # demand out keeps the cluster from growing without end.
        free_gpus = max((node.gpus for node in kept if not node.in_use), default=0)
        extra = _bundles(each for each in lasting.values() if each.devices > free_gpus)
        if extra:
            self._last_shortage_s = now_s
            took_back = self._take_back_nodes(nodes, extra, now_s)
            if not took_back and now_s >= self._last_growth_s + cooldown_s:
                self.bundles = sorted([node.gpus for node in kept] + extra)
            self._release_idle_nodes(kept, now_s)
        elif now_s >= self._last_shortage_s + cooldown_s:
            self.bundles = []
            self._release_idle_nodes(kept, now_s)

    def _track_nodes(self, nodes: Sequence[GpuNode], now_s: float) -> None:
        live = {node.id for node in nodes}
        if self.bundles and live - self._last_used_s.keys():
            self._record_growth(now_s)
        self.released_nodes &= live
        self._last_used_s = {
            node.id: now_s if node.in_use else self._last_used_s.get(node.id, now_s)
            for node in nodes
        }

    def _record_growth(self, now_s: float) -> None:
        """Start a cool-down, and forget past lateness, since the new node may put an end to it."""
        self._last_growth_s = now_s
        self._late = {}

    def _lasting_demand(
        self, demand: Mapping[str, UnmetDemand], now_s: float
    ) -> dict[str, UnmetDemand]:
        """Return the demand that has no place, and the lateness that has lasted LATE_FOR_S.

        A model is late only between its time slices, so lateness is remembered for a cool-down.
        """
        cutoff_s = now_s - max(self._settings.cooldown, LATE_FOR_S)
        self._late = {
            model: late for model, late in self._late.items() if late.last_seen_s >= cutoff_s
        }
        for model, unmet in demand.items():
            if unmet.only_late:
                first_s = self._late[model].first_seen_s if model in self._late else now_s
                self._late[model] = _Lateness(demand=unmet, first_seen_s=first_s, last_seen_s=now_s)
        long_late = {
            model: late.demand
            for model, late in self._late.items()
            if late.last_seen_s - late.first_seen_s >= LATE_FOR_S
        }
        return long_late | {model: unmet for model, unmet in demand.items() if not unmet.only_late}

    def _take_back_nodes(self, nodes: Sequence[GpuNode], extra: list[int], now_s: float) -> bool:
        """Use released nodes that Ray has not removed yet, since those are the quickest to get.

        Return whether there were any.
        """
        missing_gpus = sum(extra)
        for node in nodes:
            if missing_gpus > 0 and node.id in self.released_nodes and node.gpus >= min(extra):
                self.released_nodes.remove(node.id)
                self._last_used_s[node.id] = now_s
                self._record_growth(now_s)
                missing_gpus -= node.gpus
        return missing_gpus < sum(extra)

    def _release_idle_nodes(self, nodes: Sequence[GpuNode], now_s: float) -> None:
        cutoff_s = now_s - self._settings.idle_time
        self.released_nodes |= {
            node.id
            for node in nodes
            if node.releasable and not node.in_use and self._last_used_s[node.id] <= cutoff_s
        }


def _bundles(demand: Iterable[UnmetDemand]) -> list[int]:
    """Pack fractions into whole GPUs, and give each engine that has several GPUs one bundle."""
    engines = [unmet for unmet in demand for _ in range(unmet.engines)]
    single_gpus = gpus_needed((each.fraction, 1) for each in engines if each.devices == 1)
    return [1] * single_gpus + [each.devices for each in engines if each.devices > 1]


def _shortage_note(demand: Mapping[str, UnmetDemand], *, enabled: bool) -> str | None:
    gpus = sum(_bundles(demand.values()))
    if not gpus:
        return None
    models = ", ".join(list(demand)[:_MODELS_IN_NOTE])
    if len(demand) > _MODELS_IN_NOTE:
        models += " and others"
    amount = "1 more GPU is" if gpus == 1 else f"{gpus} more GPUs are"
    if enabled:
        remedy = "They are requested from Ray's autoscaler, unless a node is already free."
    else:
        remedy = "Add a node, or run Ray's autoscaler and set autoscaling.enabled."
    return f"{amount} needed, for {models}. {remedy}"
