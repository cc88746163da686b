"""This module makes the operations on one engine reach its launcher in the scheduler's order.

The scheduler does not wait for an operation that reports no outcome, such as a CloseGate or a
DropImage. So several operations on one engine can be outstanding, and none may overtake another.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fma_ray.scheduling import actions

# A Stop does not wait for these. They may take minutes, and it cuts them short.
_Interruptible = actions.Start | actions.MoveImage


class OperationOrder:
    """The outstanding operations of each engine."""

    def __init__(self) -> None:
        # By engine. Each operation is under the event that is set when it has ended.
        self._outstanding: dict[str, dict[asyncio.Event, actions.Operation]] = {}

    @asynccontextmanager
    async def turn_of(self, operation: actions.Operation) -> AsyncIterator[None]:
        """Run the block once the operations that came here earlier for its engine have ended."""
        if isinstance(operation, actions.Fetch):  # It has no engine.
            yield
            return
        outstanding = self._outstanding.setdefault(operation.engine, {})
        is_stop = isinstance(operation, actions.Stop)
        earlier_ends = [
            earlier_end
            for earlier_end, earlier in outstanding.items()
            if not (is_stop and isinstance(earlier, _Interruptible))
        ]
        end = asyncio.Event()
        outstanding[end] = operation
        try:
            for earlier_end in earlier_ends:
                await earlier_end.wait()
            yield
        finally:
            end.set()
            del outstanding[end]
            if not outstanding:
                del self._outstanding[operation.engine]
