"""One task for each item that has work, so that an item that is stuck delays no other."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

from fma_ray.tasks import Tasks, until
from k8s_bridge.rules import steps
from k8s_bridge.rules.steps import Decision, Step

logger = logging.getLogger(__name__)

_FIRST_PAUSE_S = 0.05
_MAX_PAUSE_S = 20.0

K = TypeVar("K", bound=Hashable)


class Workers(Generic[K]):
    """An item rests for `coalesce_s` after its steps. What fails is retried on news, or later."""

    def __init__(
        self,
        decide: Callable[[K], Decision],
        perform: Callable[[K, Step], Coroutine[Any, Any, None]],
        coalesce_s: float = 0.0,
    ) -> None:
        self._decide, self._perform, self._coalesce_s = decide, perform, coalesce_s
        self._news: dict[K, asyncio.Event] = {}
        self._tasks = Tasks()

    def poke(self, key: K) -> None:
        if key not in self._news:
            self._news[key] = asyncio.Event()
            self._tasks.spawn(self._work(key, self._news[key]))
        self._news[key].set()

    async def cancel(self) -> None:
        await self._tasks.cancel()
        self._news.clear()

    async def _work(self, key: K, news: asyncio.Event) -> None:
        pause_s = _FIRST_PAUSE_S
        while True:
            try:
                decision = await self._converge(key, news)
            except Exception:
                logger.exception("The bridge failed on %s.", key)
                decision = Decision(again_in_s=_MAX_PAUSE_S)
            if decision.steps:
                wait_s, pause_s = pause_s, min(_MAX_PAUSE_S, 2 * pause_s)
            elif decision.again_in_s is not None:
                wait_s, pause_s = decision.again_in_s, _FIRST_PAUSE_S
            elif news.is_set():  # It came while the last steps' tasks were being collected.
                continue
            else:
                del self._news[key]
                return
            await until(news, news.is_set, wait_s)

    async def _converge(self, key: K, news: asyncio.Event) -> Decision:
        """Until only steps are left that have just been tried, whether they failed or not.

        The rule is asked again while steps run, so that no wake waits for a label to be written.
        """
        tried: list[Step] = []
        running: dict[object, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                news.clear()
                running = {lane: task for lane, task in running.items() if not task.done()}
                decision = self._decide(key)
                tried = [step for step in tried if step in decision.steps]
                for step in decision.steps:
                    if step not in tried and (lane := steps.lane(step)) not in running:
                        tried.append(step)
                        running[lane] = group.create_task(self._perform(key, step))
                        running[lane].add_done_callback(lambda _: news.set())
                if not running:
                    return decision
                await news.wait()
                await asyncio.sleep(self._coalesce_s)
