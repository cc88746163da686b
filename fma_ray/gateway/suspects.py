"""Finding which of the requests that were on a crashed engine has caused that.

The launcher blames the newest, which is a guess if there were several. So the others are sent again
first, one after another. If one of them crashes the next engine too, the guess was wrong.
"""

import asyncio
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

# How long one request has the new engine to itself, unless it ends sooner; and all together.
_ALONE_S, _ALL_ALONE_S = 2.0, 5.0


@dataclass
class _Crash:
    engines: set[str]  # The one that ended, and any that ended when a suspect was sent again.
    tried: list[asyncio.Event] = field(default_factory=list)  # One for each suspect, in order.


class Suspect:
    """A request that was in flight when an engine ended. Call `end` when it is over."""

    def __init__(self, crash: _Crash) -> None:
        self._crash, self._earlier, self._tried = crash, list(crash.tried), asyncio.Event()
        crash.tried.append(self._tried)

    async def await_earlier_ones(self) -> None:
        for tried in self._earlier:
            await tried.wait()

    async def is_cleared(self) -> bool:
        """For the one that is blamed: wait for the others, and say whether it was one of them."""
        self.end()
        for tried in self._crash.tried:
            await tried.wait()
        return len(self._crash.engines) > 1

    def knows_lost(self, engine: str) -> bool:
        return engine in self._crash.engines

    def note_sent_again(self) -> None:
        alone_s = min(_ALONE_S, _ALL_ALONE_S / len(self._crash.tried))
        asyncio.get_running_loop().call_later(alone_s, self.end)

    def note_another_crash(self, engine: str) -> None:
        self._crash.engines.add(engine)

    def end(self) -> None:
        self._tried.set()


class Suspects:
    """Those of one gateway. A crash is forgotten with its last suspect."""

    def __init__(self) -> None:
        self._crashes = WeakValueDictionary[str, _Crash]()

    def add(self, engine: str) -> Suspect:
        return Suspect(self._crashes.setdefault(engine, _Crash({engine})))
