"""Works out how many whole GPUs some shares need, for the autoscalers."""

from bisect import bisect_left, insort
from collections.abc import Iterable
from fractions import Fraction


def gpus_needed(shares: Iterable[tuple[Fraction, int]]) -> int:
    """Return how many GPUs the shares fill. Each is a fraction, on that many different GPUs.

    The largest go first, each onto the fullest GPUs that have room. The sums are exact.
    """
    free: list[Fraction] = []  # What is left of each GPU, least first.
    for fraction, devices in sorted(shares, reverse=True):
        first = bisect_left(free, fraction)
        chosen = free[first : first + devices]
        del free[first : first + devices]
        new_gpus = [Fraction(1)] * (devices - len(chosen))
        for room in chosen + new_gpus:
            insort(free, room - fraction)
    return len(free)
