"""The read-only side that the tables of models, engines and reservations have in common."""

from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class KeyedRecords(Generic[T]):
    """Records that are looked up by id. Iteration yields the records, oldest first."""

    def __init__(self) -> None:
        self._records: dict[str, T] = {}

    def __iter__(self) -> Iterator[T]:
        return iter(self._records.values())

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, key: str) -> T:
        return self._records[key]

    def get(self, key: str) -> T | None:
        return self._records.get(key)
