"""The controller holds the named keys' digests, has them stored, and publishes them to gateways.

It also passes each gateway's counts for the rate limits on to the others.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence, Set
from dataclasses import dataclass, replace
from typing import Protocol

from fma_ray.errors import FmaError
from fma_ray.keys import (
    LIMIT_WINDOW_S,
    NO_KEYS,
    KeyInfo,
    KeySet,
    KeyUpdate,
    KeyUsage,
    StoredKey,
)
from fma_ray.tasks import Tasks, Version

logger = logging.getLogger(__name__)

_RETRY_INTERVAL_S = 1.0


class KeyStore(Protocol):
    """A place for the keys that outlives the controller. Each method may raise FmaError."""

    notes: Sequence[str]  # What is wrong with the stored keys, for the status.

    def watch(self) -> AsyncIterator[KeySet]:
        """Yield the keys, and again after each change that `add` and `remove` did not make."""

    async def add(self, key: StoredKey) -> None: ...
    async def remove(self, name: str) -> None: ...


class _NoStore:
    """The KeyStore of a server that has nowhere to keep keys."""

    notes: Sequence[str] = ()

    async def watch(self) -> AsyncIterator[KeySet]:
        yield NO_KEYS

    async def add(self, key: StoredKey) -> None:
        message = (
            "This server has no state directory in which to keep keys. Under the Helm chart, make "
            "a file of keys with `fma keys create NAME --file keys.yaml`, and put it in a Secret."
        )
        raise FmaError("forbidden", message)

    async def remove(self, name: str) -> None:
        raise AssertionError("There are no keys to remove.")


class KeyService:
    """The named keys. Every call waits until they are loaded, so none ever sees too few."""

    def __init__(self, store: KeyStore | None, tasks: Tasks) -> None:
        self.names: Set[str] = frozenset()
        self.usage = UsageExchange()
        self._store = store or _NoStore()
        self._keys = self._previous_keys = NO_KEYS
        self._version = Version.random()
        self._loaded = asyncio.Event()
        self._changing = asyncio.Lock()
        tasks.spawn(self._follow_store())

    @property
    def notes(self) -> Sequence[str]:
        return self._store.notes

    async def wait_for_update(self, seen: int | None) -> KeyUpdate:
        """Return the keys once their version differs from `seen`."""
        await self._loaded.wait()
        await self._version.wait_changed(seen)
        version = self._version.current
        known = self._previous_keys if seen == version - 1 else None
        return KeyUpdate.between(known, self._keys, version)

    async def listing(self) -> list[KeyInfo]:
        await self._loaded.wait()
        return self._keys.listing()

    async def add(self, key: StoredKey) -> bool:
        """Store and publish a key. Return whether the server required none before."""
        # A caller that leaves must not leave a change stored but unpublished.
        return await asyncio.shield(self._add(key))

    async def revoke(self, name: str) -> None:
        await asyncio.shield(self._revoke(name))

    async def _add(self, key: StoredKey) -> bool:
        await self._loaded.wait()
        async with self._changing:
            is_first = not self._keys.required
            keys = self._keys.with_key(key)
            await self._store.add(key)
            self._publish(keys)
        logger.info("The key %r was created.", key.name)
        return is_first

    async def _revoke(self, name: str) -> None:
        await self._loaded.wait()
        async with self._changing:
            keys = self._keys.without(name)
            await self._store.remove(name)
            self._publish(keys)
        logger.info("The key %r was revoked.", name)

    async def _follow_store(self) -> None:
        while True:
            try:
                async for keys in self._store.watch():
                    self._publish(keys)
                return
            except FmaError as error:
                logger.warning("The keys cannot be read, so gateways keep theirs: %s", error)
                await asyncio.sleep(_RETRY_INTERVAL_S)

    def _publish(self, keys: KeySet) -> None:
        self._previous_keys, self._keys = self._keys, keys
        self.names = keys.names
        self._version.increment()
        self._loaded.set()


@dataclass(frozen=True, kw_only=True)
class _Report:
    usage: KeyUsage
    received_s: float
    seen_by: set[str]  # The gateways that have counted it.


class UsageExchange:
    """The last minute of every gateway's counts. A gateway that starts gets all of them."""

    def __init__(self) -> None:
        self._reports: deque[_Report] = deque()

    def exchange(self, gateway: str, usage: KeyUsage) -> list[KeyUsage]:
        """Take a gateway's new counts. Return those that it has not seen, oldest first."""
        now_s = time.monotonic()
        while self._reports and self._reports[0].received_s + LIMIT_WINDOW_S <= now_s:
            self._reports.popleft()
        unseen = [report for report in self._reports if gateway not in report.seen_by]
        for report in unseen:
            report.seen_by.add(gateway)
        if usage.requests or usage.tokens:
            self._reports.append(_Report(usage=usage, received_s=now_s, seen_by={gateway}))
        return [replace(report.usage, age_s=now_s - report.received_s) for report in unseen]
