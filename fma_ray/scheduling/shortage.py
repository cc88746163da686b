"""The demand that more GPUs would meet."""

from fractions import Fraction
from typing import NamedTuple

from fma_ray.protocol.shares import DeviceCapacity
from fma_ray.scheduling import replicas
from fma_ray.scheduling.books import Books
from fma_ray.scheduling.state import Model, Purpose

REFUSAL_MEMORY_S = 60.0
_UNSEEN_CARD = DeviceCapacity(80 * 2**30, reserve=0.1)


class ResourceDemand(NamedTuple):
    part: Fraction  # Of each GPU.
    devices: int
    engines: int
    only_late: bool  # It has a place, but waits there beyond its bound, or is overloaded.


def wants(books: Books, now_s: float) -> dict[str, ResourceDemand]:
    """It looks at every model."""
    found = {}
    for model in books.models.values():
        if model.failure and model.failure.failed_starts:  # A new GPU would only fail too.
            continue
        unplaced = _unplaced(books, model, now_s)
        if (unplaced or _is_late(model, now_s)) and (part := part_on_a_new_gpu(books, model)):
            devices = model.policy.share.devices
            found[model.name] = ResourceDemand(part, devices, unplaced or 1, only_late=not unplaced)
    return found


def part_on_a_new_gpu(books: Books, model: Model) -> Fraction | None:
    """None if more GPUs of the kinds seen so far would not help, or there would be no end."""
    share, capacities = model.policy.share, books.placement.cards_ever_seen
    if model.removed or (
        not capacities and any(books.placement.by_launcher.values())
    ):  # All are borrowed.
        return None
    fitting = [
        capacity
        for capacity in capacities or [_UNSEEN_CARD]
        if capacity.holds(share, model.weight_bytes)
    ]
    return max(
        (Fraction(capacity.share_bytes(share), capacity.usable_bytes) for capacity in fitting),
        default=None,
    )


def _unplaced(books: Books, model: Model, now_s: float) -> int:
    count = 0 if model.demand else max(0, model.policy.min_replicas - len(model.kept_replicas))
    count += sum(
        reservation in books.unplaced and reservation.lacks_room
        for reservation in model.reservations.values()
    )
    served = model.demand or any(engine.active for engine in model.engines)
    refused = now_s < model.refused_at_s + REFUSAL_MEMORY_S and not served
    return count or int(refused and not books.placement.best(model, Purpose.REQUEST, now_s))


def _is_late(model: Model, now_s: float) -> bool:
    if (demand := model.demand) is None:
        return replicas.should_grow(model, now_s)
    return (
        demand.purpose is Purpose.REQUEST and not demand.downloading and now_s > demand.deadline_s
    )
