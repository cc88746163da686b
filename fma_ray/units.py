"""Durations and sizes, as people write and read them."""

import re
from fractions import Fraction

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"\d+(?:\.\d+)?"
_PART = rf"({_NUMBER})\s*(ms|s|m|h)\s*"
QUANTITY_SCALES = {
    "": Fraction(1),
    "m": Fraction(1, 1000),
    "u": Fraction(1, 10**6),
    "n": Fraction(1, 10**9),
}
QUANTITY_SCALES |= {prefix: Fraction(1000**power) for power, prefix in enumerate("kMGTPE", 1)}
QUANTITY_SCALES |= {f"{prefix}i": Fraction(1024**power) for power, prefix in enumerate("KMGTPE", 1)}
_QUANTITY = re.compile(
    r"([+-]?(?:\d{1,30}\.?\d{0,30}|\.\d{1,30})(?:[eE][+-]?\d{1,3})?)([a-zA-Z]*)", re.A
)


def parse_seconds(value: object) -> float:
    """Read `90`, `90s`, `1.5m` or `1h30m`."""
    text = str(value).strip().lower()
    if len(text) > 40:
        raise ValueError("is too long for a duration")
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if not re.fullmatch(f"(?:{_PART})+", text):
        raise ValueError("should be a duration such as 500ms, 30s, 5m or 1h30m")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_PART, text))


def parse_percent(value: object) -> float:
    """Read `10%` as 0.1. A bare number is refused: 10 and 0.1 could each mean two things."""
    match = re.fullmatch(rf"({_NUMBER})\s*%", str(value).strip())
    if not match or float(match[1]) >= 100:
        raise ValueError("should be a percentage under 100, such as 10%")
    return float(match[1]) / 100


def parse_bytes(value: object) -> int:
    """Read `20GiB`, `20Gi`, `20GB` or `20G`. All count in 1024s, as makers of memory do."""
    match = re.fullmatch(rf"({_NUMBER})\s*([mgt])i?b?", str(value).strip().lower())
    if not match or not 0 < float(match[1]) < 1e9:
        raise ValueError("should be a size such as 20GiB or 512MiB")
    return max(1, int(Fraction(match[1]) * 1024 ** (2 + "mgt".index(match[2]))))


def parse_quantity(value: object) -> Fraction:
    """Read a quantity of Kubernetes, in which `20G` counts in 1000s and `500m` is a half."""
    parts = _QUANTITY.fullmatch(str(value))
    if not parts or parts[2] not in QUANTITY_SCALES:
        raise ValueError(f"{str(value)[:40]!r} is not a quantity")
    return Fraction(parts[1]) * QUANTITY_SCALES[parts[2]]


def format_bytes(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def format_seconds(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"
