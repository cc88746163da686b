"""Kubernetes' quantities."""

import re
from collections.abc import Iterable
from contextlib import suppress
from fractions import Fraction

MIB = 2**20
_SCALES = {
    "": Fraction(1),
    "m": Fraction(1, 1000),
    "u": Fraction(1, 10**6),
    "n": Fraction(1, 10**9),
}
_SCALES |= {prefix: Fraction(1000**power) for power, prefix in enumerate("kMGTPE", 1)}
_SCALES |= {f"{prefix}i": Fraction(1024**power) for power, prefix in enumerate("KMGTPE", 1)}
_FORM = re.compile(
    r"([+-]?(?:\d{1,30}\.?\d{0,30}|\.\d{1,30})(?:[eE][+-]?\d{1,3})?)([a-zA-Z]*)", re.A
)


def parse(value: object) -> Fraction:
    parts = _FORM.fullmatch(str(value))
    if not parts or parts[2] not in _SCALES:
        raise ValueError(f"{str(value)[:40]!r} is not a quantity")
    return Fraction(parts[1]) * _SCALES[parts[2]]


def total(values: Iterable[object]) -> Fraction:
    """Of values that the API server has checked. One too outlandish to read counts as nothing."""
    found = Fraction(0)
    for value in values:
        with suppress(ValueError):
            found += parse(value)
    return found


def render_bytes(count: int) -> str:
    """In the largest binary unit that divides it."""
    for unit in ("Ei", "Pi", "Ti", "Gi", "Mi", "Ki"):
        if count and count % _SCALES[unit] == 0:
            return f"{count // _SCALES[unit]}{unit}"
    return str(count)
