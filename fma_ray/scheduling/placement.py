"""Where a model that has no engine should start."""

from collections.abc import Collection, Iterable

from fma_ray.scheduling.state import Slot


def best_slot(slots: Iterable[Slot], failed_on: Collection[Slot]) -> Slot | None:
    # A device on which starts fail stays empty, and so would always look the best.
    return min(slots, key=lambda slot: (slot in failed_on, _cost(slot)), default=None)


def _cost(slot: Slot) -> tuple[float, ...]:
    occupant = slot.occupant
    demands = slot.demands
    return (
        len(demands),  # Each is a switch to wait for.
        occupant is not None,  # An idle device needs no drain.
        len(slot.engines),  # Spread the sleepers, so that fewer are evicted.
        occupant.since_s if occupant else 0.0,  # Displace the one that has had the longest turn.
    )
