"""Converts a request for a fraction of a GPU into bytes, as KAI's binder does.

KAI rounds twice: the fraction to two decimals, and then the size down to whole MiB. So 0.335 of a
1000 MiB GPU is 340 MiB. The result goes on a Pod as `nvidia.com/container.*` annotations, from
which a hook on the node enforces the limit.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from k8s_bridge.kube import objects
from k8s_bridge.kube.objects import Object
from k8s_bridge.sharing import fractions, quantities
from k8s_bridge.sharing.fractions import FractionRequest, InvalidError
from k8s_bridge.sharing.quantities import MIB

MEMORY_LABEL = "nvidia.com/gpu.memory"  # A node's label with the size of each GPU, in MiB.
_CDI_PREFIX = "k8s.device-plugin.nvidia.com/gpu="


@dataclass(frozen=True, kw_only=True)
class GpuPortion:
    """What a Pod holds of each of its GPUs."""

    request_bytes: int
    limit_bytes: int | None
    gpu_bytes: int  # The size of the whole GPU.

    @property
    def fraction(self) -> Fraction:
        """The portion as a fraction of the whole GPU.

        The scheduler applies it to what is left after the sleepers' reserve. So requests that
        exactly fill a GPU become shares that also fit, each paying its part of the reserve.
        """
        return Fraction(self.request_bytes, self.gpu_bytes)


def gpu_memory_mib(node: Object | None) -> Fraction:
    """Return the size of the node's GPUs. Raise ValueError if its label is missing or invalid."""
    if node is None:
        raise ValueError("its node is not known")
    if MEMORY_LABEL not in objects.labels(node):
        raise ValueError(f"the node {objects.name(node)} lacks the label {MEMORY_LABEL}")
    description = f"the label {MEMORY_LABEL} of the node {objects.name(node)}"
    return fractions.parse_positive_number(description, objects.labels(node)[MEMORY_LABEL])


def round_like_kai(fraction: Fraction) -> Fraction:
    """Round to two decimals with halves going up, as KAI's scheduler does for its binder."""
    return Fraction(math.floor(fraction * 100 + Fraction(1, 2)), 100)


def resolve(request: FractionRequest, gpu_mib: Fraction) -> GpuPortion:
    """Return what a request comes to on a GPU. Raise InvalidError if it is nothing or too much."""
    request_bytes = request.request_bytes
    if request_bytes is None:
        assert request.fraction is not None
        request_bytes = _whole_mib_in_bytes(gpu_mib, round_like_kai(request.fraction))
        if not request_bytes:
            raise _too_small(fractions.FRACTION, request.fraction, gpu_mib)
    limit_bytes = request.limit_bytes
    if limit_bytes is None and request.portion_limit:
        limit_bytes = _whole_mib_in_bytes(gpu_mib, request.portion_limit)
        if not limit_bytes:
            raise _too_small("gpu-memory.portion.limit", request.portion_limit, gpu_mib)
        # Only the request is rounded to two decimals, which may have lifted it above the limit.
        limit_bytes = max(request_bytes, limit_bytes)
    gpu_bytes = math.ceil(gpu_mib * MIB)
    if request_bytes > gpu_bytes:
        problem = f"is more than a GPU's {quantities.render_bytes(gpu_bytes)}"
        raise InvalidError(request.size_key, request.size_text, problem)
    return GpuPortion(request_bytes=request_bytes, limit_bytes=limit_bytes, gpu_bytes=gpu_bytes)


def annotations(
    portion: GpuPortion,
    *,
    container: str,
    gpu_ids: Sequence[str],
    existing: Mapping[str, str],
    cdi: bool,
) -> dict[str, str]:
    """Return the `nvidia.com/container.*` annotations that give a container its portion.

    A request or a limit among the `existing` ones is kept. The list of devices is always replaced.
    """
    prefix = fractions.NVIDIA + container
    sizes = {fractions.REQUEST: portion.request_bytes, fractions.LIMIT: portion.limit_bytes}
    result = {
        prefix + suffix: quantities.render_bytes(size)
        for suffix, size in sizes.items()
        if size and prefix + suffix not in existing
    }
    # On a cluster with CDI, a bare id would bypass the hook that enforces the limit.
    devices = [_CDI_PREFIX + gpu_id for gpu_id in gpu_ids] if cdi else gpu_ids
    result[prefix + fractions.DEVICES] = ",".join(devices)
    return result


def _whole_mib_in_bytes(gpu_mib: Fraction, fraction: Fraction) -> int:
    # KAI multiplies in floating point, where 0.29 of 100 truncates to 28. This has to agree.
    return int(float(gpu_mib) * float(fraction)) * MIB


def _too_small(key: str, fraction: Fraction, gpu_mib: Fraction) -> InvalidError:
    problem = f"of {float(gpu_mib):g} MiB rounds down to 0 MiB; ask for more"
    return InvalidError(key, f"{float(fraction):g}", problem)
