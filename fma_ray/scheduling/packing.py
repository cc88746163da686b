"""How many whole GPUs some parts of GPUs need."""

from collections.abc import Iterable
from fractions import Fraction


def gpus_needed(wants: Iterable[tuple[Fraction, int]]) -> int:
    """Each want is a part, on that many different GPUs. First fit, largest first, and exact."""
    free: list[Fraction] = []
    for part, devices in sorted(wants, reverse=True):
        chosen = [index for index, room in enumerate(free) if room >= part][:devices]
        for index in chosen:
            free[index] -= part
        free += [1 - part] * (devices - len(chosen))
    return len(free)
