"""One measurement and its target."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal


@dataclass(frozen=True)
class Figure:
    measure: str
    ours: str
    baseline: str
    value: float
    bound: Literal["at least", "at most"]
    target: float
    unit: str

    @property
    def met(self) -> bool:
        return self.value >= self.target if self.bound == "at least" else self.value <= self.target


def median_ratio(above: Sequence[float], below: Sequence[float]) -> float:
    """Of rounds taken in turn, so that a machine whose speed drifts favours neither side."""
    return median(a / b for a, b in zip(above, below, strict=True))
