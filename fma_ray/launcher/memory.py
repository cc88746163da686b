"""How much of a GPU's memory a new engine may take."""

from fma_ray.config.schema import Budgets
from fma_ray.devices import Device
from fma_ray.errors import FmaError
from fma_ray.scheduling.shares import Card, Share
from fma_ray.units import format_bytes


def card_of(device: Device, budgets: Budgets) -> Card:
    reserve = budgets.reserve(device.memory_bytes)
    return Card(device.memory_bytes, device.portion, reserve, device.name)


def memory_fraction(device: Device, card: Card, share: Share, free_bytes: int) -> float:
    """The part of the whole card that a new engine may allocate."""
    share_bytes = card.need(share)
    if min(share_bytes, free_bytes) < share.least_bytes:
        raise FmaError(
            "engine_start_failed",
            f"too little memory on GPU {device.index}: {format_bytes(free_bytes)} is free, the "
            f"share is {format_bytes(share_bytes)}, and an engine needs "
            f"{format_bytes(share.least_bytes)} at the least",
        )
    return (min(share_bytes, free_bytes) - share.context_bytes) / device.memory_bytes
