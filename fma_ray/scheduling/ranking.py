"""Items kept in order, so that no event has to look through them all."""

from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator
from itertools import count
from typing import Any, Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class Ranking(Generic[T]):
    """Lowest key first. Ties keep the order in which the items came."""

    def __init__(self) -> None:
        self._entries: list[tuple[Any, int, T]] = []
        self._entry_of: dict[T, tuple[Any, int, T]] = {}
        self._serials = count()

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[T]:
        return (entry[2] for entry in self._entries)

    def starting_at(self, key: Any) -> Iterator[T]:
        first = bisect_left(self._entries, (key,))
        return (self._entries[index][2] for index in range(first, len(self._entries)))

    def key_of(self, item: T) -> Any:
        entry = self._entry_of.get(item)
        return entry and entry[0]

    def set(self, item: T, key: Any) -> None:
        old = self._entry_of.get(item)
        if old and old[0] == key:
            return
        self.discard(item)
        entry = self._entry_of[item] = (key, old[1] if old else next(self._serials), item)
        insort(self._entries, entry)

    def discard(self, item: T) -> None:
        if entry := self._entry_of.pop(item, None):
            del self._entries[bisect_left(self._entries, entry[:2])]
