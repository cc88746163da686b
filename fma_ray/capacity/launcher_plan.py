"""Which launchers a cluster should have."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from fma_ray.config.schema import Launchers
from fma_ray.config.shares import parse_share
from fma_ray.errors import FmaError
from fma_ray.protocol.shares import Share
from fma_ray.units import parse_quantity

_PORTION_VARIABLES = ("FMA_GPU_SHARE", "GPU_PORTION")  # KAI's binder sets the second.
_LEAST_BYTES = 2**24  # No share is smaller, and no GPU has that many MiB.


@dataclass(frozen=True)
class ClusterNode:
    id: str
    name: str
    cpus: float
    gpus: float
    is_head: bool = False


@dataclass(frozen=True)
class LauncherPlan:
    id: str
    node: str
    gpus: float = 0
    cpu_slots: int = 0


def worker_portion(env: Mapping[str, str], memory_bytes: int) -> float:
    """The part of each GPU that a Ray worker holds, where it shares them with other Pods."""
    name = next((name for name in _PORTION_VARIABLES if env.get(name, "").strip()), None)
    if name is None or not memory_bytes:
        return 1.0
    text = env[name].strip()
    try:
        share = _annotated_share(text) if name == _PORTION_VARIABLES[0] else parse_share(text)
    except ValueError as error:
        raise FmaError("no_device", f"{name} {error} (found {text[:40]!r}).") from None
    part = Fraction(share.size_bytes, memory_bytes) if share.size_bytes else share.fraction or 1
    return math.floor(min(1, part) * 10**6) / 10**6


def _annotated_share(text: str) -> Share:
    """Read what the downward API copies from a Pod's annotation, as Kubernetes and KAI mean it."""
    try:
        amount = parse_quantity(text)
    except ValueError:  # Such as 20GiB or 1/3, which only a person writes.
        return parse_share(text)
    if amount >= _LEAST_BYTES:
        return Share(size_bytes=math.ceil(amount))
    if text.isdecimal() and amount > 1:  # KAI's gpu-memory is a bare number of MiB.
        return Share(size_bytes=int(amount) * 2**20)
    if not 0 < amount <= 1:
        raise ValueError("should be a fraction of a GPU (0.5), a size (20Gi), or a number of MiB")
    return Share(fraction=amount if amount < 1 else None)


def default_cpu_slots(nodes: Sequence[ClusterNode]) -> int:
    """Where there are GPUs, no model should land on a CPU unasked."""
    return 0 if any(node.gpus for node in nodes) else 1


def plan_launchers(node: ClusterNode, settings: Launchers, cpu_slots: int) -> list[LauncherPlan]:
    def launcher_id(index: int) -> str:
        return f"{node.name}-{node.id[-6:]}-{index}"

    if not node.gpus:
        usable = cpu_slots and node.cpus
        return [LauncherPlan(launcher_id(0), node.id, cpu_slots=cpu_slots)] if usable else []
    each = node.gpus if settings.gpus == "all" else min(settings.gpus, node.gpus)
    # A fraction never spans cards.
    room = node.gpus // each if each >= 1 else node.gpus * math.floor(round(1 / each, 6))
    count = min(settings.per_node, int(room))
    return [LauncherPlan(launcher_id(index), node.id, gpus=each) for index in range(count)]
