"""One measurement and its target, and how it is printed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal, Self

COLUMNS = ("Measure", "fma-ray", "Baseline", "Result", "Target", "")


@dataclass(frozen=True)
class Target:
    """The limit that a figure should keep to."""

    bound: Literal["at least", "at most"]
    limit: float
    unit: str

    @classmethod
    def at_least(cls, limit: float, unit: str = "") -> Self:
        return cls("at least", limit, unit)

    @classmethod
    def at_most(cls, limit: float, unit: str = "") -> Self:
        return cls("at most", limit, unit)

    def is_met_by(self, value: float) -> bool:
        return value >= self.limit if self.bound == "at least" else value <= self.limit

    def __str__(self) -> str:
        return f"{self.bound} {self.limit:,g}{self.unit}"


@dataclass(frozen=True, kw_only=True)
class Figure:
    """One row of the results: what both sides measured, and the value that is judged."""

    measure: str
    ours: str
    baseline: str = "none"
    value: float  # In the target's unit. It is usually a ratio or a difference of the two sides.
    target: Target

    @property
    def met(self) -> bool:
        return self.target.is_met_by(self.value)

    def __str__(self) -> str:
        number = f"{self.value:,.0f}" if self.value >= 100 else f"{self.value:.3g}"
        result, verdict = number + self.target.unit, "met" if self.met else "MISSED"
        return _row([self.measure, self.ours, self.baseline, result, str(self.target), verdict])


def median_ratio(above: Sequence[float], below: Sequence[float]) -> float:
    """Return the median of each round's ratio.

    The two sides alternate, so a machine whose speed drifts favours neither.
    """
    return median(a / b for a, b in zip(above, below, strict=True))


def table(columns: Sequence[str], rows: Iterable[Sequence[str]] = ()) -> str:
    """Return a Markdown table."""
    return "\n".join([_row(columns), "|" + "-|" * len(columns), *map(_row, rows)])


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"
