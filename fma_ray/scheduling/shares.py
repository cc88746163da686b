"""How much of a device a model takes. All sums are in whole bytes, so they are exact."""

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

from fma_ray.units import format_bytes

# Allowance for a CUDA context, which neither vLLM's memory flag nor torch's limit counts.
CONTEXT_BYTES = 2**30
_PARALLEL_CONTEXT_BYTES = 5 * 2**29  # With the buffers of NCCL and of the all-reduce kernels.
_CPU_SLOT_UNITS = 10**12


@dataclass(frozen=True)
class Share:
    """A fraction of one device, a size on one, or all that a host holds of `devices`."""

    devices: int = 1
    fraction: Fraction | None = None
    size_bytes: int | None = None

    @property
    def context_bytes(self) -> int:
        """What an engine takes of each GPU before it allocates anything."""
        return CONTEXT_BYTES if self.devices == 1 else _PARALLEL_CONTEXT_BYTES

    @property
    def least_bytes(self) -> int:
        return self.context_bytes + 2**28

    def __str__(self) -> str:
        if self.size_bytes:
            return format_bytes(self.size_bytes)
        if self.fraction:
            return f"{float(self.fraction):.4g} of a GPU"
        return f"{self.devices} GPUs" if self.devices > 1 else "a whole GPU"


@dataclass(frozen=True)
class Card:
    """A host's hold on one device. A CPU slot has no memory; a size takes all of it."""

    memory_bytes: int = 0
    portion: float = 1.0
    reserve: float = 0.0
    name: str = ""

    @cached_property
    def capacity(self) -> int:
        """What awake engines may hold between them."""
        return self._part(Fraction(str(self.portion)))

    @cached_property
    def reserve_bytes(self) -> int:
        return int(self.memory_bytes * self.portion * self.reserve)

    def need(self, share: Share) -> int:
        if share.fraction:
            return self._part(share.fraction)
        return share.size_bytes if share.size_bytes and self.memory_bytes else self.capacity

    def holds(self, share: Share, weight_bytes: int = 0) -> bool:
        """Whether an engine could run here, with the device to itself."""
        need = self.need(share)
        least = max(share.least_bytes, share.context_bytes + weight_bytes // share.devices)
        return need <= self.capacity and (need >= least or not self.memory_bytes)

    def _part(self, fraction: Fraction) -> int:
        # Rounded down, so that parts whose fractions sum to the whole always fit it.
        whole = self.memory_bytes - int(self.memory_bytes * self.reserve) or _CPU_SLOT_UNITS
        return whole * fraction.numerator // fraction.denominator


@dataclass(frozen=True)
class Shape:
    """`count` devices of one kind in one host: the most that a single engine can have."""

    card: Card
    count: int

    def holds(self, share: Share, weight_bytes: int = 0) -> bool:
        return share.devices <= self.count and self.card.holds(share, weight_bytes)


def why_it_never_fits(share: Share, weight_bytes: int, shapes: list[Shape]) -> str | None:
    """Return the sizes that stand in the way, or None if one of `shapes` holds it."""
    if any(shape.holds(share, weight_bytes) for shape in shapes):
        return None
    if not (wide := [shape for shape in shapes if shape.count >= share.devices]):
        most = max((shape.count for shape in shapes), default=0)
        return f"it needs {share} of one kind in one launcher, and the most that one has is {most}"
    card = max((shape.card for shape in wide), key=lambda card: card.capacity)
    if card.need(share) > card.capacity:
        room = f"{card.portion:g} of one"
        if share.size_bytes:
            room = f"{format_bytes(card.capacity)} of a {format_bytes(card.memory_bytes)} GPU"
            room += ", after the sleepers' reserve"
        return f"it needs {share}, and the most that a launcher has is {room}"
    has = f"its share is at most {format_bytes(card.need(share))} a GPU"
    if card.need(share) < share.least_bytes:
        return f"{has}, and any engine needs {format_bytes(share.least_bytes)}"
    weights = f"{format_bytes(weight_bytes // share.devices)} of weights"
    return f"{has}, and it needs {weights} and {format_bytes(share.context_bytes)} for CUDA on each"
