"""This module reports the engines that end unexpectedly, and which request, if any, is to blame.

The controller follows the exits by long polling. A gateway whose requests have lost their engine
asks which one is blamed, and holds that one back so that it does not crash the next engine too.
"""

import asyncio
from collections import deque

import aiohttp

from fma_ray.errors import FmaError
from fma_ray.launcher.engine import EngineHandle
from fma_ray.protocol.launcher import EngineExit
from fma_ray.tasks import Version

_MAX_REMEMBERED = 1000


class ExitFeed:
    """The latest exits of a launcher's engines, numbered from 1."""

    def __init__(self) -> None:
        self._last_number = Version()
        self._exits: deque[EngineExit] = deque(maxlen=_MAX_REMEMBERED)
        # Each entry is an engine's id, and the id of the request that is blamed for its end.
        self._blamed: deque[tuple[str, str]] = deque(maxlen=_MAX_REMEMBERED)

    @property
    def count(self) -> int:
        """How many unexpected exits there have ever been."""
        return self._last_number.current

    def record(self, engine: EngineHandle, how_it_ended: str) -> None:
        """Record that an engine's processes are gone, and report that unless it was expected."""
        request_id = _request_to_blame(engine)
        if request_id:
            self._blamed.append((engine.id, request_id))
        if engine.is_exit_expected:
            return
        what_happened = engine.health.unhealthy_reason or how_it_ended
        sentence = f"The engine of model '{engine.model}' {what_happened}."
        error = engine.record_failure("engine_failed", sentence)
        self._exits.append(
            EngineExit(
                number=self._last_number.increment(),
                engine=engine.id,
                error=error,
                by_request=bool(request_id),
            )
        )

    async def poll(self, seen_number: int) -> list[EngineExit]:
        """Wait until there are exits after the one numbered `seen_number`, and return them."""
        await self._last_number.wait_changed(seen_number)
        return [engine_exit for engine_exit in self._exits if engine_exit.number > seen_number]

    def blamed_request(self, engine_id: str) -> str | None:
        """Return the id of the request that is blamed for the recorded end of an engine."""
        return dict(self._blamed).get(engine_id)


async def blamed_request_if_ending(engine: EngineHandle) -> str | None:
    """Return the id of the request to blame, if an engine with no recorded end is in fact dying.

    A gateway sees its connection break before the launcher learns of the exit. So this asks the
    engine's gate, and if the gate does not answer, it waits until the processes are gone.
    """
    try:
        await engine.client.read_counts()
    except (aiohttp.ClientError, FmaError):
        if engine.process:
            await asyncio.shield(engine.process.ended)
    if engine.process and engine.process.ended.done():
        return _request_to_blame(engine)
    return None


def _request_to_blame(engine: EngineHandle) -> str | None:
    """Return the id of the request that is taken to have ended an engine, which must be gone.

    After a crash, that is the newest request in flight. Requests pile up on an engine that hangs,
    so there a request is blamed only if it was alone. None is blamed for a kill from outside.
    """
    in_flight = engine.in_flight.close()
    is_blamed = in_flight.requests == 1 if engine.health.has_hung else _has_crashed(engine)
    return in_flight.newest if is_blamed and in_flight.newest else None


def _has_crashed(engine: EngineHandle) -> bool:
    if engine.process is None or engine.process.exit_code is None:
        return False
    return engine.plan.driver.has_crashed(engine.process.exit_code, engine.log.text())
