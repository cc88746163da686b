"""Prints rows in aligned columns, one line for each however narrow the terminal is.

Unlike a table of rich's, more rows can follow later, and no id is ever cut or wrapped.
"""

from collections.abc import Collection, Iterable, Sequence

from rich.cells import cell_len

UNKNOWN = "-"
_MAX_PADDED = 40  # A longer cell shifts the rest of its own row, and no other.


class Columns:
    """Formats rows under `titles`. The columns in `numeric` are aligned on the right."""

    def __init__(self, titles: Sequence[str], numeric: Collection[str]) -> None:
        self._titles = titles
        self._numeric = numeric
        self._widths = [0] * len(titles)

    def lines(self, rows: Iterable[Sequence[str | None]]) -> list[str]:
        """Return a line for each row. The titles come first, and again if a column has grown."""
        table = [self._titles, *([_one_line(cell or UNKNOWN) for cell in row] for row in rows)]
        widths = [
            max(width, min(_MAX_PADDED, max(map(cell_len, column))))
            for width, column in zip(self._widths, zip(*table, strict=True), strict=True)
        ]
        needs_titles = widths[:-1] != self._widths[:-1]
        self._widths = widths
        return [self._line(row) for row in (table if needs_titles else table[1:])]

    def _line(self, row: Sequence[str]) -> str:
        cells = []
        for title, width, cell in zip(self._titles, self._widths, row, strict=True):
            padding = " " * (width - cell_len(cell))
            cells.append(padding + cell if title in self._numeric else cell + padding)
        return "  ".join(cells).rstrip()


def count(value: int | None) -> str | None:
    return None if value is None else f"{value:,}"


def _one_line(text: str) -> str:
    """Spell out line breaks and control codes, with which a client's text could forge a row."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
