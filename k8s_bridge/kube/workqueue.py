"""A work queue that reconciles each key in a task of its own, so that a stuck key delays no other.

Reconciling has two halves here. `decide` looks at the cached state and returns steps without doing
any I/O. `perform` carries one step out. The queue alternates between them until nothing is left.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Hashable, Sequence
from typing import Any, Generic, Protocol, TypeVar

from fma_ray.tasks import Tasks, until

logger = logging.getLogger(__name__)

_MIN_BACKOFF_S = 0.05
_MAX_BACKOFF_S = 20.0


class _Step(Protocol):
    @property
    def target(self) -> Hashable:
        """What the step acts on. Steps with the same target run one after another."""


KeyT = TypeVar("KeyT", bound=Hashable)
StepT = TypeVar("StepT", bound=_Step)
StepT_co = TypeVar("StepT_co", bound=_Step, covariant=True)


class _Decision(Protocol[StepT_co]):
    @property
    def steps(self) -> Sequence[StepT_co]: ...
    @property
    def requeue_after_s(self) -> float | None: ...


class WorkQueue(Generic[KeyT, StepT]):
    """Reconciles each enqueued key until `decide` returns no steps for it.

    A step that `decide` still returns after it has run is taken to have failed. It is retried with
    backoff, or as soon as its key is enqueued again. While a key has steps running, it waits
    `coalesce_s` before each new decision, so that a burst of changes costs few writes.
    """

    def __init__(
        self,
        decide: Callable[[KeyT], _Decision[StepT]],
        perform: Callable[[KeyT, StepT], Coroutine[Any, Any, None]],
        *,
        coalesce_s: float = 0.0,
    ) -> None:
        self._decide = decide
        self._perform = perform
        self._coalesce_s = coalesce_s
        self._wakeups: dict[KeyT, asyncio.Event] = {}  # It has an entry for each key with a task.
        self._tasks = Tasks()

    def enqueue(self, key: KeyT) -> None:
        """Have `key` decided again soon. Calls that come before then count as one."""
        if key not in self._wakeups:
            self._wakeups[key] = asyncio.Event()
            self._tasks.spawn(self._reconcile(key, self._wakeups[key]))
        self._wakeups[key].set()

    async def cancel(self) -> None:
        """Abandon all work. The queue can be used again afterwards."""
        await self._tasks.cancel()
        self._wakeups.clear()

    async def _reconcile(self, key: KeyT, wakeup: asyncio.Event) -> None:
        backoff_s = _MIN_BACKOFF_S
        while True:
            try:
                decision = await self._try_each_step_once(key, wakeup)
                has_failed_steps = bool(decision.steps)
                wait_s = decision.requeue_after_s
            except Exception:
                logger.exception("The bridge failed to reconcile %s, and will try again.", key)
                has_failed_steps = False
                wait_s = _MAX_BACKOFF_S
            if has_failed_steps:
                wait_s = backoff_s
                backoff_s = min(_MAX_BACKOFF_S, 2 * backoff_s)
            elif wait_s is not None:
                backoff_s = _MIN_BACKOFF_S
            elif wakeup.is_set():  # The key was enqueued while the last steps' tasks were ending.
                continue
            else:
                del self._wakeups[key]
                return
            await until(wakeup, wakeup.is_set, wait_s)

    async def _try_each_step_once(self, key: KeyT, wakeup: asyncio.Event) -> _Decision[StepT]:
        """Run steps until a decision holds only steps that have been tried, and return it.

        The key is decided again while steps run, so that a slow step holds up no other. For
        example, a wake does not wait for a label to be written.
        """
        tried: list[StepT] = []
        running: dict[Hashable, asyncio.Task[None]] = {}  # By target.
        async with asyncio.TaskGroup() as group:
            while True:
                wakeup.clear()
                running = {target: task for target, task in running.items() if not task.done()}
                decision = self._decide(key)
                tried = [step for step in tried if step in decision.steps]
                for step in decision.steps:
                    if step not in tried and step.target not in running:
                        tried.append(step)
                        task = group.create_task(self._perform(key, step))
                        task.add_done_callback(lambda _: wakeup.set())
                        running[step.target] = task
                if not running:
                    return decision
                await wakeup.wait()
                await asyncio.sleep(self._coalesce_s)
