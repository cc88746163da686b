"""Adds up and formats Kubernetes' resource quantities.

`fma_ray.units.parse_quantity` does all the parsing. It is used in place of the official client's
`kubernetes.utils.quantity` because portions are computed in exact fractions, and because a launcher
has to read the same annotations without the `kubernetes` extra.
"""

from collections.abc import Iterable
from contextlib import suppress
from fractions import Fraction

from fma_ray.units import QUANTITY_SCALES, parse_quantity

MIB = 2**20


def total(quantities: Iterable[object]) -> Fraction:
    """Add up quantities that the API server has validated. One that is unreadable counts as 0."""
    result = Fraction(0)
    for quantity in quantities:
        with suppress(ValueError):
            result += parse_quantity(quantity)
    return result


def render_bytes(count: int) -> str:
    """Format a size exactly, in the largest binary unit that divides it."""
    for unit in ("Ei", "Pi", "Ti", "Gi", "Mi", "Ki"):
        if count and count % QUANTITY_SCALES[unit] == 0:
            return f"{count // QUANTITY_SCALES[unit]}{unit}"
    return str(count)
