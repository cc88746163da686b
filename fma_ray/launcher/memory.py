"""How much of a GPU's memory a new engine may take."""

from fma_ray.errors import FmaError
from fma_ray.protocol.shares import Device, DeviceCapacity, Share
from fma_ray.units import format_bytes


def memory_fraction(device: Device, card: DeviceCapacity, share: Share, free_bytes: int) -> float:
    """The part of the whole card that a new engine may allocate."""
    share_bytes = card.share_bytes(share)
    if min(share_bytes, free_bytes) < share.least_bytes:
        raise FmaError(
            "engine_start_failed",
            f"too little memory on GPU {device.index}: {format_bytes(free_bytes)} is free, the "
            f"share is {format_bytes(share_bytes)}, and an engine needs "
            f"{format_bytes(share.least_bytes)} at the least",
        )
    return (min(share_bytes, free_bytes) - share.context_bytes) / device.memory_bytes
