"""Adding up and writing Kubernetes' quantities."""

from collections.abc import Iterable
from contextlib import suppress
from fractions import Fraction

from fma_ray.units import QUANTITY_SCALES, parse_quantity

MIB = 2**20


def total(values: Iterable[object]) -> Fraction:
    """Of values that the API server has checked. One too outlandish to read counts as nothing."""
    found = Fraction(0)
    for value in values:
        with suppress(ValueError):
            found += parse_quantity(value)
    return found


def render_bytes(count: int) -> str:
    """In the largest binary unit that divides it."""
    for unit in ("Ei", "Pi", "Ti", "Gi", "Mi", "Ki"):
        if count and count % QUANTITY_SCALES[unit] == 0:
            return f"{count // QUANTITY_SCALES[unit]}{unit}"
    return str(count)
