"""How many whole GPUs some shares need."""

from fractions import Fraction

import pytest

from fma_ray.capacity.packing import gpus_needed


@pytest.mark.parametrize(
    ("shares", "expected"),
    [
        ([("0.1", 1)] * 10, 1),
        ([("0.6", 1)] * 3, 3),
        ([("0.3", 1), ("0.3", 1), ("0.7", 1), ("0.7", 1)], 2),
        ([("0.25", 2)], 2),
    ],
)
def test_shares_are_packed_exactly_and_never_split(shares, expected):
    assert gpus_needed((Fraction(fraction), devices) for fraction, devices in shares) == expected
