"""What to ask of Ray's autoscaler, and which idle nodes to let it take. No I/O, and no clock."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fma_ray.capacity.packing import gpus_needed
from fma_ray.config.schema import Autoscaling
from fma_ray.scheduling.shortage import ResourceDemand

# A model must have been late for this long, on and off, before it counts.
LATE_FOR_S = 10.0
_NAMED = 5


@dataclass(frozen=True)
class GpuNode:
    id: str
    gpus: int
    in_use: bool  # Something on it is awake or awaited, or its GPUs are not ours to use.
    may_go: bool = True  # It is owned, has its launcher, and is not the head.


class Scaling:
    def __init__(self, settings: Autoscaling) -> None:
        self.bundles: list[int] = []  # GPUs that the cluster should have, by what must be together.
        self.dormant: set[str] = set()  # Nodes that should have no launcher.
        self.note: str | None = None
        self._settings = settings
        self._late: dict[
            str, tuple[ResourceDemand, float, float]
        ] = {}  # When first and last seen so.
        self._used_at_s: dict[str, float] = {}
        self._grew_at_s = self._short_at_s = -math.inf

    def step(
        self, wants: Mapping[str, ResourceDemand], nodes: Sequence[GpuNode], now_s: float
    ) -> None:
        cooldown_s, ids = self._settings.cooldown, {node.id for node in nodes}
        if self.bundles and ids - self._used_at_s.keys():
            self._grew_at_s, self._late = now_s, {}  # The new ones first get their chance.
        self.dormant &= ids
        self._used_at_s = {
            node.id: now_s if node.in_use else self._used_at_s.get(node.id, now_s) for node in nodes
        }
        short = self._lasting(wants, now_s)
        self.note = self._describe(short, sum(_bundles(list(short.values()))))
        if not self._settings.enabled:
            return
        # What a node that stands free does not serve, another would not. That ends any runaway.
        kept = [node for node in nodes if node.id not in self.dormant]
        free = max((node.gpus for node in kept if not node.in_use), default=0)
        extra = _bundles([want for want in short.values() if want.devices > free])
        if extra:
            self._short_at_s = now_s
            if not self._revive(nodes, extra, now_s) and now_s >= self._grew_at_s + cooldown_s:
                # Ray takes this as a least size for the whole cluster.
                self.bundles = sorted([node.gpus for node in kept] + extra)
        elif now_s >= self._short_at_s + cooldown_s:
            self.bundles = []
        else:
            return
        unused_since_s = now_s - self._settings.idle_time
        idle = (node for node in kept if node.may_go and not node.in_use)
        self.dormant |= {node.id for node in idle if self._used_at_s[node.id] <= unused_since_s}

    def _lasting(
        self, wants: Mapping[str, ResourceDemand], now_s: float
    ) -> dict[str, ResourceDemand]:
        """Waits come and go with the turns, so lateness is remembered for a cool-down."""
        recent_s = now_s - max(self._settings.cooldown, LATE_FOR_S)
        self._late = {name: seen for name, seen in self._late.items() if seen[2] >= recent_s}
        for name, want in wants.items():
            if want.only_late:
                self._late[name] = (want, self._late.get(name, (want, now_s))[1], now_s)
        late = {
            name: w for name, (w, first, last) in self._late.items() if last - first >= LATE_FOR_S
        }
        return late | {name: want for name, want in wants.items() if not want.only_late}

    def _revive(self, nodes: Sequence[GpuNode], extra: list[int], now_s: float) -> bool:
        """A node that the autoscaler has not taken yet is the quickest to have."""
        lacking = sum(extra)
        for node in nodes:
            if lacking > 0 and node.id in self.dormant and node.gpus >= min(extra):
                self.dormant.remove(node.id)
                self._used_at_s[node.id], lacking = now_s, lacking - node.gpus
                self._grew_at_s, self._late = now_s, {}
        return lacking < sum(extra)

    def _describe(self, short: Mapping[str, ResourceDemand], gpus: int) -> str | None:
        if not gpus:
            return None
        names = ", ".join(list(short)[:_NAMED]) + " and others" * (len(short) > _NAMED)
        missing = f"{gpus} more GPU{'s are' if gpus > 1 else ' is'} needed, for {names}."
        if self._settings.enabled:
            return f"{missing} They are asked of Ray's autoscaler, unless a node stands free."
        return f"{missing} Add a node; or run Ray's autoscaler, and set autoscaling.enabled."


def _bundles(wants: list[ResourceDemand]) -> list[int]:
    """An engine's GPUs have to be on one node."""
    each = [want for want in wants for _ in range(want.engines)]
    singles = gpus_needed((want.part, 1) for want in each if want.devices == 1)
    return [1] * singles + [want.devices for want in each if want.devices > 1]
