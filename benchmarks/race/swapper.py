"""A process swapper at its best: no proxy, no pause, and a whole queue served at each switch."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager

Start = Callable[[str], AbstractAsyncContextManager[str]]


class Swapper:
    """For one device. Its model keeps it until idle; then the oldest waiter's model has it."""

    def __init__(self, start: Start) -> None:
        self._start, self._server = start, AsyncExitStack()
        self._model = self._url = ""
        self._open: Counter[str] = Counter()  # Waiting or running, with the oldest model first.
        self._changed = asyncio.Condition()

    @asynccontextmanager
    async def reach(self, model: str) -> AsyncIterator[str]:
        self._open[model] += 1
        async with self._changed:
            await self._changed.wait_for(lambda: self._next() == model)
            if self._model != model:
                self._model = model
                await self.close()
                self._url = await self._server.enter_async_context(self._start(model))
        try:
            yield self._url
        finally:
            self._open -= Counter([model])
            async with self._changed:
                self._changed.notify_all()

    async def close(self) -> None:
        await self._server.aclose()

    def _next(self) -> str:
        return self._model if self._open[self._model] else next(iter(self._open))
