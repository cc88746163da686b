"""A collection that stays sorted, so that no event has to look through all of its items."""

from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator
from itertools import count
from typing import Any, Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class SortedIndex(Generic[T]):
    """Items in the order of their keys, lowest first. Ties keep the order in which they came."""

    def __init__(self) -> None:
        # An entry is a key, a serial number that breaks ties, and the item.
        self._entries: list[tuple[Any, int, T]] = []
        self._entry_of: dict[T, tuple[Any, int, T]] = {}
        self._serials = count()

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[T]:
        return (entry[2] for entry in self._entries)

    def starting_at(self, key: Any) -> Iterator[T]:
        """Iterate over the items whose keys are `key` or higher."""
        first = bisect_left(self._entries, (key,))
        return (self._entries[index][2] for index in range(first, len(self._entries)))

    def first_key(self, default: Any) -> Any:
        return self._entries[0][0] if self._entries else default

    def key_of(self, item: T) -> Any:
        """Return the item's key, or None if it is not in the index."""
        entry = self._entry_of.get(item)
        return entry[0] if entry else None

    def set(self, item: T, key: Any) -> None:
        """Add the item, or change its key."""
        old = self._entry_of.get(item)
        if old and old[0] == key:
            return
        self.discard(item)
        serial = old[1] if old else next(self._serials)
        entry = self._entry_of[item] = (key, serial, item)
        insort(self._entries, entry)

    def discard(self, item: T) -> None:
        if entry := self._entry_of.pop(item, None):
            del self._entries[bisect_left(self._entries, entry[:2])]
