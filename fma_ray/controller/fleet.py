"""Which launchers a cluster should have."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fma_ray.config.schema import Launchers


@dataclass(frozen=True)
class ClusterNode:
    id: str
    name: str
    cpus: float
    gpus: float


@dataclass(frozen=True)
class LauncherPlan:
    id: str
    node: str
    gpus: float = 0
    cpu_slots: int = 0


def default_cpu_slots(nodes: Sequence[ClusterNode]) -> int:
    """Where there are GPUs, no model should land on a CPU unasked."""
    return 0 if any(node.gpus for node in nodes) else 1


def plan_launchers(node: ClusterNode, settings: Launchers, cpu_slots: int) -> list[LauncherPlan]:
    def launcher_id(index: int) -> str:
        return f"{node.name}-{node.id[:6]}-{index}"

    if not node.gpus:
        usable = cpu_slots and node.cpus
        return [LauncherPlan(launcher_id(0), node.id, cpu_slots=cpu_slots)] if usable else []
    each = node.gpus if settings.gpus == "all" else min(settings.gpus, node.gpus)
    # A fraction never spans cards.
    room = node.gpus // each if each >= 1 else node.gpus * math.floor(round(1 / each, 6))
    count = min(settings.per_node, int(room))
    return [LauncherPlan(launcher_id(index), node.id, gpus=each) for index in range(count)]
