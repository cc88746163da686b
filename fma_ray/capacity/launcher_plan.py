"""Decides which launchers each node of a cluster gets, and how much of a GPU a Ray worker holds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from fma_ray.config.schema import Launchers
from fma_ray.config.shares import parse_share
from fma_ray.errors import FmaError
from fma_ray.protocol.shares import Share
from fma_ray.units import parse_quantity

_ANNOTATION_VARIABLE = "FMA_GPU_SHARE"  # The downward API fills it from the Pod's annotation.
_KAI_VARIABLE = "GPU_PORTION"  # KAI's binder sets it.
# A bare number from this one up counts bytes: no share is smaller, and no GPU has that many MiB.
_LEAST_BYTES = 2**24


@dataclass(frozen=True)
class ClusterNode:
    """A live Ray node, with the resources that it offers."""

    id: str
    name: str
    cpus: float
    gpus: float
    is_head: bool = False
    group: str = ""  # Its worker group, under KubeRay.
    gateway_port: str | None = None  # The value of the label by which it asks for a gateway.


@dataclass(frozen=True, kw_only=True)
class LauncherPlan:
    """A launcher that should be running, and what it is to be given."""

    id: str
    node: str  # Ray's id of the node.
    node_name: str  # The node as people see it, in the launcher's id and in metrics' labels.
    gpus: float = 0
    cpu_slots: int = 0


def default_cpu_slots(nodes: Sequence[ClusterNode]) -> int:
    """Return how many CPU slots a node without GPUs gets, unless the config says.

    In a cluster that has GPUs it gets none, so that no model lands on a CPU unasked.
    """
    return 0 if any(node.gpus for node in nodes) else 1


def gpus_of_launchers(node_gpus: float, settings: Launchers) -> list[float]:
    """Return the number of GPUs of each launcher that a node with `node_gpus` GPUs gets.

    The running cluster, `fma check` and `fma simulate` all go by this rule.
    """
    gpus = node_gpus if settings.gpus == "all" else min(settings.gpus, node_gpus)
    # A fraction of a GPU never spans two of them.
    room = node_gpus // gpus if gpus >= 1 else node_gpus * launchers_per_gpu(gpus)
    return [gpus] * min(settings.per_node, int(room))


def launchers_per_gpu(portion: float) -> int:
    """Return how many launchers fit on one GPU if each holds `portion` of it."""
    return math.floor(round(1 / portion, 6))


def plan_launchers(node: ClusterNode, settings: Launchers, cpu_slots: int) -> list[LauncherPlan]:
    """Return the launchers that `node` should have. Only a node without GPUs gets CPU slots."""
    name = f"{node.name}-{node.id[-6:]}"
    if node.gpus:
        return [
            LauncherPlan(id=f"{name}-{index}", node=node.id, node_name=name, gpus=gpus)
            for index, gpus in enumerate(gpus_of_launchers(node.gpus, settings))
        ]
    if cpu_slots and node.cpus:
        return [LauncherPlan(id=f"{name}-0", node=node.id, node_name=name, cpu_slots=cpu_slots)]
    return []


def worker_portion(env: Mapping[str, str], memory_bytes: int) -> float:
    """Return the fraction of each GPU that a Ray worker holds, which is 1 unless Pods share it."""
    variables = (_ANNOTATION_VARIABLE, _KAI_VARIABLE)
    name = next((name for name in variables if env.get(name, "").strip()), None)
    if name is None or not memory_bytes:
        return 1.0
    text = env[name].strip()
    try:
        share = _parse_annotation(text) if name == _ANNOTATION_VARIABLE else parse_share(text)
    except ValueError as error:
        raise FmaError("no_device", f"{name} {error} (found {text[:40]!r}).") from None
    fraction = Fraction(share.size_bytes, memory_bytes) if share.size_bytes else share.fraction or 1
    return math.floor(min(1, fraction) * 10**6) / 10**6


def _parse_annotation(text: str) -> Share:
    """Read the value of a Pod's annotation as Kubernetes and KAI mean it."""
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
