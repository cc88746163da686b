"""Sequences for millions of rows.

As Python objects, a trace's rows would take thirty times the size of its file. These keep each
field in an array, and make a row's objects only when it is read.
"""

import heapq
from array import array
from collections.abc import Iterable, Iterator, MutableSequence, Sequence
from itertools import islice, pairwise
from typing import Any, Generic, TypeVar

_SORTED_AT_ONCE = 4096

Row = TypeVar("Row", bound=tuple[Any, ...])


class Table(Sequence[Row], Generic[Row]):
    """Named tuples of one kind. Fields other than floats should be objects that rows share."""

    def __init__(self, kind: type[Row], rows: Iterable[Row] = ()) -> None:
        self._kind: Any = kind
        self._columns: list[MutableSequence[Any]] = [
            array("d") if field is float else [] for field in kind.__annotations__.values()
        ]
        for row in rows:
            self.append(row)

    @classmethod
    def sorted(cls, kind: type[Row], rows: Iterable[Row]) -> "Table[Row]":
        rest, runs = iter(rows), []
        while run := sorted(islice(rest, _SORTED_AT_ONCE)):
            runs.append(cls(kind, run))
        return cls(kind, heapq.merge(*runs))

    def append(self, row: Row) -> None:
        for column, value in zip(self._columns, row, strict=True):
            column.append(value)

    def __len__(self) -> int:
        return len(self._columns[0])

    def __getitem__(self, index: Any) -> Any:
        fields = [column[index] for column in self._columns]
        return list(map(self._kind, *fields)) if isinstance(index, slice) else self._kind(*fields)

    def __iter__(self) -> Iterator[Row]:
        return map(self._kind, *self._columns)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)


class Cells:
    """The text of one column, in one buffer."""

    def __init__(self, cells: Iterable[str] = ()) -> None:
        self._text, self._offsets = bytearray(), array("I", [0])
        for cell in cells:
            self.append(cell)

    def append(self, cell: str) -> None:
        self._text += cell.encode()
        self._offsets.append(len(self._text))

    def __getitem__(self, row: int) -> str:
        return self._text[self._offsets[row] : self._offsets[row + 1]].decode()

    def __iter__(self) -> Iterator[str]:
        return (self._text[start:end].decode() for start, end in pairwise(self._offsets))
