"""One measurement and its target."""

from dataclasses import dataclass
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
