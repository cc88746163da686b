"""How many whole GPUs some parts of GPUs need."""

from bisect import bisect_left, insort
from collections.abc import Iterable
from fractions import Fraction


def gpus_needed(wants: Iterable[tuple[Fraction, int]]) -> int:
    """Each want is a part, on that many different GPUs. Best fit, largest first, and exact."""
    free: list[Fraction] = []  # In order.
    for part, devices in sorted(wants, reverse=True):
        first = bisect_left(free, part)
        chosen = free[first : first + devices]
        del free[first : first + devices]
        for room in chosen + [Fraction(1)] * (devices - len(chosen)):
            insort(free, room - part)
    return len(free)
