"""One measurement and its target, and how it is printed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal

COLUMNS = ("Measure", "fma-ray", "Baseline", "Result", "Target", "")
_VERDICTS = {True: "met", False: "MISSED"}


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

    def __str__(self) -> str:
        result = f"{self.value:,.0f}" if self.value >= 100 else f"{self.value:.3g}"
        judged = (result + self.unit, f"{self.bound} {self.target:,g}{self.unit}")
        return _row([self.measure, self.ours, self.baseline, *judged, _VERDICTS[self.met]])


def median_ratio(above: Sequence[float], below: Sequence[float]) -> float:
    """Of rounds taken in turn, so that a machine whose speed drifts favours neither side."""
    return median(a / b for a, b in zip(above, below, strict=True))


def table(columns: Sequence[str], rows: Iterable[Sequence[str]] = ()) -> str:
    return "\n".join([_row(columns), "|" + "-|" * len(columns), *map(_row, rows)])


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"
