"""How much of a device a model takes. All sums are in whole bytes, so they are exact."""

from fma_ray.protocol.shares import DeviceGroup, Share
from fma_ray.units import format_bytes


def why_it_never_fits(share: Share, weight_bytes: int, shapes: list[DeviceGroup]) -> str | None:
    """Return the sizes that stand in the way, or None if one of `shapes` holds it."""
    if any(shape.holds(share, weight_bytes) for shape in shapes):
        return None
    if not (wide := [shape for shape in shapes if shape.count >= share.devices]):
        most = max((shape.count for shape in shapes), default=0)
        return f"it needs {share} of one kind in one launcher, and the most that one has is {most}"
    capacity = max((shape.capacity for shape in wide), key=lambda capacity: capacity.usable_bytes)
    if capacity.share_bytes(share) > capacity.usable_bytes:
        room = f"{capacity.portion:g} of one"
        if share.size_bytes:
            room = f"{format_bytes(capacity.usable_bytes)} of a {format_bytes(capacity.memory_bytes)} GPU"
            room += ", after the sleepers' reserve"
        return f"it needs {share}, and the most that a launcher has is {room}"
    has = f"its share is at most {format_bytes(capacity.share_bytes(share))} a GPU"
    if capacity.share_bytes(share) < share.least_bytes:
        return f"{has}, and any engine needs {format_bytes(share.least_bytes)}"
    weights = f"{format_bytes(weight_bytes // share.devices)} of weights"
    return f"{has}, and it needs {weights} and {format_bytes(share.context_bytes)} for CUDA on each"
