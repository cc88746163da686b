"""This module saves the controller's record, so that a restarted controller can carry on."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from fma_ray.controller.record import ControllerRecord
from fma_ray.tasks import Tasks

SAVE_DELAY_S = 0.2


class RecordStore(Protocol):
    """A place for the record that outlives the controller. `actors/store.py` implements it."""

    async def save(self, record: ControllerRecord) -> None: ...


class RecordWriter:
    """Writes records one at a time, so that an older one never overwrites a newer one.

    It is given functions that make a record, and calls each only when the previous write has ended.
    """

    def __init__(
        self, store: RecordStore | None, make_current: Callable[[], ControllerRecord], tasks: Tasks
    ) -> None:
        self._store = store
        self._make_current = make_current
        self._tasks = tasks
        self._writing = asyncio.Lock()
        self._save_scheduled = False

    async def save_now(self, make_record: Callable[[], ControllerRecord]) -> None:
        """Save a change before it takes effect, or raise if that fails.

        Make the change before the next `await`, or a later save could write the old state again.
        """
        async with self._writing:
            if self._store:
                await self._store.save(make_record())

    def save_soon(self) -> None:
        """Save the current state in the background, together with any changes that follow shortly.

        This keeps the write off the path of a requester's wake. The bridge repeats whatever a
        restart loses in the meantime.
        """
        if not self._save_scheduled:
            self._save_scheduled = True
            self._tasks.spawn(self._save_after_delay())

    async def _save_after_delay(self) -> None:
        await asyncio.sleep(SAVE_DELAY_S)
        async with self._writing:
            self._save_scheduled = False
            if self._store:
                await self._store.save(self._make_current())
