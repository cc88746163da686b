"""Says why a share can never fit some devices. It needs no state, so `fma check` uses it too."""

from fma_ray.protocol.shares import DeviceCapacity, DeviceGroup, Share
from fma_ray.units import format_bytes


def why_it_never_fits(share: Share, weight_bytes: int, groups: list[DeviceGroup]) -> str | None:
    """Return why the share can never fit, with the sizes, or None if one of `groups` holds it."""
    if any(group.holds(share, weight_bytes) for group in groups):
        return None
    capacities = [group.capacity for group in groups if group.count >= share.devices]
    if not capacities:
        most = max((group.count for group in groups), default=0)
        return f"it needs {share} of one kind in one launcher, and the most that one has is {most}"
    largest = max(capacities, key=lambda capacity: capacity.usable_bytes)
    share_bytes = largest.share_bytes(share)
    if share_bytes > largest.usable_bytes:
        return f"it needs {share}, and the most that a launcher has is {_room(largest, share)}"
    at_most = f"its share is at most {format_bytes(share_bytes)} a GPU"
    if share_bytes < share.least_bytes:
        return f"{at_most}, and any engine needs {format_bytes(share.least_bytes)}"
    weights = format_bytes(weight_bytes // share.devices)
    context = format_bytes(share.context_bytes)
    return f"{at_most}, and it needs {weights} of weights and {context} for CUDA on each"


def _room(capacity: DeviceCapacity, share: Share) -> str:
    """Describe the capacity in the unit that the share is given in."""
    if not share.size_bytes:
        return f"{capacity.portion:g} of one"
    usable, whole = format_bytes(capacity.usable_bytes), format_bytes(capacity.memory_bytes)
    return f"{usable} of a {whole} GPU, after the sleepers' reserve"
