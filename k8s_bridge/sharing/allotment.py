"""KAI's binding arithmetic: the bytes that a fraction comes to on a node, and their annotations."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from k8s_bridge import objects
from k8s_bridge.objects import Object
from k8s_bridge.sharing import fractions, quantities
from k8s_bridge.sharing.fractions import InvalidError, Request
from k8s_bridge.sharing.quantities import MIB

MEMORY_LABEL = "nvidia.com/gpu.memory"
_CDI_KIND = "k8s.device-plugin.nvidia.com/gpu="


@dataclass(frozen=True)
class Allotment:
    """For each device."""

    request_bytes: int
    limit_bytes: int | None
    card_bytes: int

    @property
    def part(self) -> Fraction:
        """Requests that fill a card come to shares that do, each less its part of the reserve."""
        return Fraction(self.request_bytes, self.card_bytes)


def card_mib(node: Object | None) -> Fraction:
    if node is None:
        raise ValueError("its node is not known")
    if MEMORY_LABEL not in objects.labels(node):
        raise ValueError(f"the node {objects.name(node)} lacks the label {MEMORY_LABEL}")
    key = f"the label {MEMORY_LABEL} of the node {objects.name(node)}"
    return fractions.number(key, objects.labels(node)[MEMORY_LABEL])


def portion(fraction: Fraction) -> Fraction:
    """KAI's scheduler hands its binder two decimals, with halves rounded up."""
    return Fraction(math.floor(fraction * 100 + Fraction(1, 2)), 100)


def allot(request: Request, total_mib: Fraction) -> Allotment:
    card_bytes, size, limit = math.ceil(total_mib * MIB), request.request_bytes, request.limit_bytes
    if size is None:
        assert request.fraction is not None
        size = _truncated(
            total_mib, portion(request.fraction), fractions.FRACTION, request.fraction
        )
    if limit is None and request.portion_limit:
        given = request.portion_limit
        limit = max(size, _truncated(total_mib, given, "gpu-memory.portion.limit", given))
    if size > card_bytes:
        has = quantities.render_bytes(card_bytes)
        raise InvalidError(*request.as_written, f"is more than a GPU's {has}")
    return Allotment(size, limit, card_bytes)


def annotations(
    allotment: Allotment,
    container: str,
    ids: Sequence[str],
    present: Mapping[str, str],
    *,
    cdi: bool,
) -> dict[str, str]:
    """A request or a limit that is `present` stays. The devices are always the true ones."""
    prefix = fractions.NVIDIA + container
    sizes = {fractions.REQUEST: allotment.request_bytes, fractions.LIMIT: allotment.limit_bytes}
    found = {
        prefix + end: quantities.render_bytes(size)
        for end, size in sizes.items()
        if size and prefix + end not in present
    }
    # On a cluster with CDI, a bare id would miss the hook that enforces the limit.
    return found | {prefix + fractions.DEVICES: ",".join(_CDI_KIND * cdi + key for key in ids)}


def _truncated(total_mib: Fraction, part: Fraction, key: str, given: Fraction) -> int:
    # In floating point, as KAI has it, so that both come to the same MiB.
    if not (mib := int(float(total_mib) * float(part))):
        raise InvalidError(
            key, f"{float(given):g}", f"of {float(total_mib):g} MiB comes to nothing"
        )
    return mib * MIB
