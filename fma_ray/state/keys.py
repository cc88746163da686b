"""This module keeps the digests of the named keys in the state directory's database."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

from fma_ray.keys import KeySet, StoredKey
from fma_ray.state.database import transaction


def load(state_directory: Path) -> KeySet:
    with transaction(state_directory) as database:
        return database.read_keys()


def add(state_directory: Path, key: StoredKey) -> None:
    with transaction(state_directory) as database:
        database.add_key(key)


def remove(state_directory: Path, name: str) -> None:
    with transaction(state_directory) as database:
        database.remove_key(name)


class DirectoryKeyStore:
    """The controller's KeyStore under `fma serve`.

    `call` runs a function with its arguments off the event loop, on the directory's node.
    """

    notes: Sequence[str] = ()

    def __init__(
        self, state_directory: Path, call: Callable[..., Awaitable[Any]] = asyncio.to_thread
    ) -> None:
        self._state_directory = state_directory
        self._call = call

    async def watch(self) -> AsyncIterator[KeySet]:
        yield await self._call(load, self._state_directory)

    async def add(self, key: StoredKey) -> None:
        await self._call(add, self._state_directory, key)

    async def remove(self, name: str) -> None:
        await self._call(remove, self._state_directory, name)
