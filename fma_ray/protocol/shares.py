"""Devices, and how much of one a model takes.

A share is what a model takes of a device. A portion is what a launcher holds of it, which is less
than all where several launchers or Pods use one GPU. Sums are in whole bytes, so they are exact.
"""

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Literal

from fma_ray.units import format_bytes

# Allowance for a CUDA context, which neither vLLM's memory flag nor torch's limit counts.
CONTEXT_BYTES = 2**30
_PARALLEL_CONTEXT_BYTES = 5 * 2**29  # With the buffers of NCCL and of the all-reduce kernels.
_CPU_SLOT_UNITS = 10**12  # A CPU slot has no memory, so fractions of it are counted in these.

DeviceKind = Literal["gpu", "cpu"]


@dataclass(frozen=True)
class Device:
    """A GPU, or a CPU slot that stands in for one."""

    id: str  # For a GPU, its UUID.
    kind: DeviceKind
    index: int  # NVML's index, which is also CUDA's under CUDA_DEVICE_ORDER=PCI_BUS_ID.
    name: str
    memory_bytes: int = 0
    portion: float = 1.0


@dataclass(frozen=True)
class Share:
    """What a model takes: a fraction of one device, a size on one, or `devices` whole portions.

    Its `repr` is a part of every revision's id, so a new name or field here restarts engines.
    """

    devices: int = 1
    fraction: Fraction | None = None
    size_bytes: int | None = None

    @property
    def context_bytes(self) -> int:
        """What an engine takes of each GPU before it allocates anything."""
        return CONTEXT_BYTES if self.devices == 1 else _PARALLEL_CONTEXT_BYTES

    @property
    def least_bytes(self) -> int:
        """The least GPU memory in which any engine can run."""
        return self.context_bytes + 2**28

    def __str__(self) -> str:
        if self.size_bytes:
            return format_bytes(self.size_bytes)
        if self.fraction:
            return f"{float(self.fraction):.4g} of a GPU"
        return f"{self.devices} GPUs" if self.devices > 1 else "a whole GPU"

    def text_on(self, device: DeviceKind) -> str:
        """Return it as users read it on this kind of device. A size takes all of a CPU slot."""
        if device == "gpu":
            return str(self)
        return f"{float(self.fraction):.3g} of a slot" if self.fraction else "a whole slot"


@dataclass(frozen=True)
class PlannedShare:
    """The share that `gpu: auto` comes to on one kind of device."""

    share: Share
    # The models with the same number are meant to be awake on one device together. It is None for
    # a model that may go anywhere, because it takes turns with others.
    place: int | None = None


@dataclass(frozen=True)
class DeviceCapacity:
    """How much of one device a launcher can give to awake engines, and how much to sleepers."""

    memory_bytes: int = 0  # Of the whole device. It is 0 for a CPU slot.
    portion: float = 1.0
    reserve: float = 0.0  # The fraction of the portion that is set aside for sleepers' residue.
    name: str = ""

    @cached_property
    def usable_bytes(self) -> int:
        """What awake engines may hold between them."""
        return self._bytes_of(Fraction(str(self.portion)))

    @cached_property
    def reserve_bytes(self) -> int:
        """What sleepers may hold between them."""
        return int(self.memory_bytes * self.portion * self.reserve)

    def share_bytes(self, share: Share) -> int:
        """Return what `share` takes of this device. On a CPU slot, a size takes all of it."""
        if share.fraction:
            return self._bytes_of(share.fraction)
        return share.size_bytes if share.size_bytes and self.memory_bytes else self.usable_bytes

    def holds(self, share: Share, weight_bytes: int = 0) -> bool:
        """Return whether an engine could run here if it had the device to itself."""
        taken = self.share_bytes(share)
        least = max(share.least_bytes, share.context_bytes + weight_bytes // share.devices)
        return taken <= self.usable_bytes and (taken >= least or not self.memory_bytes)

    def _bytes_of(self, fraction: Fraction) -> int:
        # Rounded down, so that shares whose fractions sum to the whole always fit it.
        whole = self.memory_bytes - int(self.memory_bytes * self.reserve) or _CPU_SLOT_UNITS
        return whole * fraction.numerator // fraction.denominator


@dataclass(frozen=True)
class DeviceGroup:
    """A launcher's devices of one kind. An engine's devices all come from one group."""

    capacity: DeviceCapacity
    count: int

    def holds(self, share: Share, weight_bytes: int = 0) -> bool:
        """Return whether an engine could run here if it had the devices to itself."""
        return share.devices <= self.count and self.capacity.holds(share, weight_bytes)
