"""A model's `gpu`, as people write it."""

import re
from contextlib import suppress
from fractions import Fraction

from fma_ray.engines.driver import RequestedShare
from fma_ray.protocol.shares import Share
from fma_ray.units import parse_bytes

_FORMS = "should be a fraction of a GPU (0.5 or 1/3), a size (20GiB), or a whole number of GPUs"
_NUMBER = r"[0-9]{0,4}\.[0-9]{1,20}|[0-9]{1,4}(\.|/[1-9][0-9]{0,3})?"


def parse_share(text: str) -> Share:
    with suppress(ValueError):
        return Share(size_bytes=parse_bytes(text))
    digits = text.strip().removesuffix("%").rstrip()
    if not re.fullmatch(_NUMBER, digits):
        raise ValueError(_FORMS)
    number = Fraction(digits) / (100 if "%" in text else 1)
    if Fraction(1, 1000) <= number < 1:
        return Share(fraction=number)
    if number < 1 or number.denominator != 1:
        raise ValueError(_FORMS)
    return Share(devices=int(number))


def share_of(gpu: str | None, requested: RequestedShare) -> Share:
    """Without `gpu`, the engine's own flags say how much the model wants."""
    named = requested.devices
    if gpu is not None:
        share = parse_share(gpu)
        if named not in (None, share.devices):
            raise ValueError(f"is {share}, but the parallel sizes in args come to {named}")
        return share
    if named and named > 1:
        return Share(devices=named)
    return Share(fraction=requested.fraction)
