"""Parses a model's `gpu` key, and combines it with the engine's flags into the model's share."""

import re
from contextlib import suppress
from fractions import Fraction

from fma_ray.engines.driver import RequestedShare
from fma_ray.protocol.shares import Share
from fma_ray.units import parse_bytes

_EXPECTED = (
    "should be auto, a fraction of a GPU (0.5 or 1/3), a size (20GiB), or a whole number of GPUs"
)
_DECIMAL_OR_RATIO = r"[0-9]{0,4}\.[0-9]{1,20}|[0-9]{1,4}(\.|/[1-9][0-9]{0,3})?"
_MIN_FRACTION = Fraction(1, 1000)


def parse_share(text: str) -> Share:
    """Parse a share such as `0.5`, `1/3`, `50%`, `20GiB` or `2`, or raise ValueError."""
    with suppress(ValueError):
        return Share(size_bytes=parse_bytes(text))
    digits = text.strip().removesuffix("%").rstrip()
    if not re.fullmatch(_DECIMAL_OR_RATIO, digits):
        raise ValueError(_EXPECTED)
    gpus = Fraction(digits) / (100 if "%" in text else 1)
    if _MIN_FRACTION <= gpus < 1:
        return Share(fraction=gpus)
    if gpus < 1 or gpus.denominator != 1:
        raise ValueError(_EXPECTED)
    return Share(devices=int(gpus))


def share_of(gpu: str | None, requested: RequestedShare) -> Share:
    """Return the share that `gpu` gives or, without it, the one that the engine's flags request.

    Raise ValueError if the two disagree on the number of GPUs.
    """
    if gpu is not None:
        share = parse_share(gpu)
        if requested.devices not in (None, share.devices):
            raise ValueError(
                f"is {share}, but the parallel sizes in args come to {requested.devices}"
            )
        return share
    if requested.devices and requested.devices > 1:
        return Share(devices=requested.devices)
    return Share(fraction=requested.fraction)
