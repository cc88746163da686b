"""Crash attribution finds which of the requests on a crashed engine caused the crash.

The launcher blames the newest request, which is a guess if there were several. So the gateway
resends the others first, one after another. If one of them crashes the next engine too, the guess
was wrong, and the blamed request is resent as well. Otherwise the blamed request fails, so that it
cannot crash a second engine.
"""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Self
from weakref import WeakValueDictionary

# A request's *isolation* is the time for which it has the new engine to itself after it is resent.
# It lasts this long, unless the request ends sooner.
_ISOLATION_S = 2.0
# When there are many requests, their isolations are shortened to fit in this time.
_ALL_ISOLATIONS_S = 5.0


@dataclass(kw_only=True)
class _Crash:
    # The engine that crashed, and any that crashed when one of its requests was resent.
    dead_engines: set[str]
    # One event for each interrupted request, in order. It is set when the request's isolation is
    # over.
    isolations_over: list[asyncio.Event] = field(default_factory=list)


class InterruptedRequest:
    """A request that was in flight when its engine died.

    Its isolation is the time for which it has the next engine to itself. Leaving the `with` block
    ends the isolation, so that the requests behind it never wait for one that is over.
    """

    def __init__(self, crash: _Crash) -> None:
        self._crash = crash
        self._earlier_isolations = list(crash.isolations_over)
        self._isolation_over = asyncio.Event()
        crash.isolations_over.append(self._isolation_over)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._isolation_over.set()

    async def wait_for_earlier_requests(self) -> None:
        """Wait until each request that was interrupted before this one has run in isolation."""
        for isolation_over in self._earlier_isolations:
            await isolation_over.wait()

    async def wait_for_another_cause(self) -> bool:
        """Wait for all other isolations, and return whether one of them crashed an engine.

        The blamed request calls this in place of having an isolation of its own.
        """
        self._isolation_over.set()
        for isolation_over in self._crash.isolations_over:
            await isolation_over.wait()
        return len(self._crash.dead_engines) > 1

    @property
    def dead_engines(self) -> Collection[str]:
        return self._crash.dead_engines

    def mark_resent(self) -> None:
        """Start the timer that ends this request's isolation."""
        isolation_s = min(_ISOLATION_S, _ALL_ISOLATIONS_S / len(self._crash.isolations_over))
        asyncio.get_running_loop().call_later(isolation_s, self._isolation_over.set)

    def record_crash(self, engine: str) -> None:
        """Record that the engine to which this request was resent has died too."""
        self._crash.dead_engines.add(engine)


class CrashAttribution:
    """Groups one gateway's interrupted requests by the engine that died under them."""

    def __init__(self) -> None:
        # The references are weak, so a crash is forgotten when its last request ends.
        self._crashes = WeakValueDictionary[str, _Crash]()

    def add_request(self, dead_engine: str) -> InterruptedRequest:
        crash = self._crashes.setdefault(dead_engine, _Crash(dead_engines={dead_engine}))
        return InterruptedRequest(crash)
