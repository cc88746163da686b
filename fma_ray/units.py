"""Parses and formats durations, sizes, percentages and counts.

A parser's ValueError has a message that continues a sentence about the value: "should be ...".
"""

import re
from collections.abc import Sequence
from fractions import Fraction

_NUMBER = r"\d+(?:\.\d+)?"
_DURATION_TERM = rf"({_NUMBER})\s*(ms|s|m|h|d)\s*"
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_BYTES_PER_UNIT = {"m": 2**20, "g": 2**30, "t": 2**40}
_MAX_DURATION_LENGTH = 40

# The factor for each suffix of a Kubernetes quantity.
QUANTITY_SCALES = {
    "": Fraction(1),
    "m": Fraction(1, 1000),
    "u": Fraction(1, 10**6),
    "n": Fraction(1, 10**9),
    **{prefix: Fraction(1000**power) for power, prefix in enumerate("kMGTPE", 1)},
    **{f"{prefix}i": Fraction(1024**power) for power, prefix in enumerate("KMGTPE", 1)},
}
_QUANTITY = re.compile(
    r"(?P<number>[+-]?(?:\d{1,30}\.?\d{0,30}|\.\d{1,30})(?:[eE][+-]?\d{1,3})?)"
    r"(?P<suffix>[a-zA-Z]*)",
    re.ASCII,
)


def parse_seconds(value: object) -> float:
    """Parse a duration such as `90`, `90s`, `1.5m`, `1h30m` or `7d`."""
    text = str(value).strip().lower()
    if len(text) > _MAX_DURATION_LENGTH:
        raise ValueError("is too long for a duration")
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if not re.fullmatch(f"(?:{_DURATION_TERM})+", text):
        raise ValueError("should be a duration such as 500ms, 30s, 5m or 1h30m")
    terms = re.findall(_DURATION_TERM, text)
    return sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in terms)


def parse_percent(value: object) -> float:
    """Parse `10%` as 0.1. A bare number is refused, because 0.1 could mean 10% or 0.1%."""
    match = re.fullmatch(rf"({_NUMBER})\s*%", str(value).strip())
    if not match or float(match[1]) >= 100:
        raise ValueError("should be a percentage under 100, such as 10%")
    return float(match[1]) / 100


def parse_bytes(value: object) -> int:
    """Parse a size in a config or an option, such as `20GiB`, `20Gi`, `20GB` or `20G`.

    All four count in 1024s, as the sizes printed on GPUs and memory do. For a size in a Kubernetes
    object, use `parse_quantity`.
    """
    match = re.fullmatch(rf"({_NUMBER})\s*([mgt])i?b?", str(value).strip().lower())
    if not match or not 0 < float(match[1]) < 1e9:
        raise ValueError("should be a size such as 20GiB or 512MiB")
    return max(1, int(Fraction(match[1]) * _BYTES_PER_UNIT[match[2]]))


def parse_quantity(value: object) -> Fraction:
    """Parse a Kubernetes quantity, in which `20G` counts in 1000s and `500m` is a half."""
    match = _QUANTITY.fullmatch(str(value))
    if not match or match["suffix"] not in QUANTITY_SCALES:
        raise ValueError(f"{str(value)[:40]!r} is not a quantity")
    return Fraction(match["number"]) * QUANTITY_SCALES[match["suffix"]]


def format_bytes(count: float) -> str:
    """Return text such as `1.5 GiB` or `300 MiB`."""
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def format_seconds(seconds: float) -> str:
    """Return text such as `1.5 s` or `300 ms`."""
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"


def format_names(names: Sequence[str], limit: int) -> str:
    """Return text such as `a, b and 3 more`, which spells out at most `limit` names."""
    text = ", ".join(names[:limit])
    return f"{text} and {len(names) - limit} more" if len(names) > limit else text


def plural(count: int, noun: str) -> str:
    """Return text such as `1 model` or `2 models`, for a noun whose plural adds an s."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
