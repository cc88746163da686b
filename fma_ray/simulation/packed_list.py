"""A packed list holds millions of named tuples in little memory.

As Python objects, a trace's requests would take thirty times the size of its file. A packed list
keeps each field in an array, and builds a tuple only when it is read.
"""

import heapq
from array import array
from collections.abc import Iterable, Iterator, MutableSequence, Sequence
from itertools import islice
from typing import Any, Self, TypeVar

_SORTED_AT_ONCE = 4096

T = TypeVar("T", bound=tuple[Any, ...])


class PackedList(Sequence[T]):
    """An append-only list of named tuples of one type.

    Only float fields are packed. The others should be objects that many items share.
    """

    def __init__(self, item_type: type[T], items: Iterable[T] = ()) -> None:
        self._item_type: Any = item_type
        self._fields: list[MutableSequence[Any]] = [
            array("d") if field is float else [] for field in item_type.__annotations__.values()
        ]
        for item in items:
            self.append(item)

    @classmethod
    def sorted(cls, item_type: type[T], items: Iterable[T]) -> Self:
        """Return `items` in order. It merges sorted runs, so that few are unpacked at a time."""
        remaining = iter(items)
        runs = []
        while run := sorted(islice(remaining, _SORTED_AT_ONCE)):
            runs.append(cls(item_type, run))
        return cls(item_type, heapq.merge(*runs))

    def append(self, item: T) -> None:
        for field, value in zip(self._fields, item, strict=True):
            field.append(value)

    def column(self, name: str) -> Sequence[Any]:
        """Return one field of every item. That is much faster than building the items."""
        values: Sequence[Any] = self._fields[self._item_type._fields.index(name)]
        return values

    def __len__(self) -> int:
        return len(self._fields[0])

    def __getitem__(self, index: Any) -> Any:
        values = [field[index] for field in self._fields]
        if isinstance(index, slice):
            return list(map(self._item_type, *values))
        return self._item_type(*values)

    def __iter__(self) -> Iterator[T]:
        return map(self._item_type, *self._fields)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)
