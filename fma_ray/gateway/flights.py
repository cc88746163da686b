"""The requests that this gateway has out, by whom they wait on, so that they can be called back."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager

CONTROLLER = ""  # Any other peer is an engine's id.


class Flights:
    def __init__(self) -> None:
        self._by_peer: dict[str, set[asyncio.Timeout]] = {}

    @property
    def engines(self) -> list[str]:
        return [peer for peer in self._by_peer if peer != CONTROLLER]

    def count(self, peer: str) -> int:
        return len(self._by_peer.get(peer, ()))

    @asynccontextmanager
    async def to(self, peer: str) -> AsyncIterator[None]:
        """Raise TimeoutError if the peer is given up meanwhile."""
        async with asyncio.timeout(None) as flight:
            flights = self._by_peer.setdefault(peer, set())
            flights.add(flight)
            try:
                yield
            finally:
                flights.remove(flight)
                if not flights:
                    del self._by_peer[peer]

    def give_up(self, peers: Collection[str]) -> None:
        for peer in peers:
            for flight in self._by_peer.get(peer, ()):
                if not flight.expired():
                    flight.reschedule(0)
