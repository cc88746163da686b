"""Carrying out the scheduler's operations on hosts, and turning each outcome into an event."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple
from typing import assert_never

from fma_ray.config import ModelConfig
from fma_ray.controller.hosts import LauncherHandle
from fma_ray.controller.weights import RevisionWeights
from fma_ray.errors import FmaError, UnreachableError
from fma_ray.protocol.engine import StartKind
from fma_ray.protocol.engine_http import STORE_FAILED
from fma_ray.protocol.launcher import LauncherApi
from fma_ray.protocol.revision import Revision, RevisionKey
from fma_ray.protocol.routing import Route
from fma_ray.scheduling import actions, events
from fma_ray.tasks import Tasks

logger = logging.getLogger(__name__)

# A host enforces each operation's deadline itself. This long after, the host is what has hung.
_LAUNCHER_SLACK_S = 60.0


class Operations:
    def __init__(
        self, handle: Callable[[events.Event], None], weights: RevisionWeights, tasks: Tasks
    ) -> None:
        self.routes: dict[str, Route] = {}  # By engine.
        self._closing: dict[str, asyncio.Event] = {}
        self._fetches: dict[tuple[str, str], RevisionKey] = {}  # By host and model.
        self._handle, self._weights, self._tasks = handle, weights, tasks

    def begin(self, member: LauncherHandle, action: actions.Operation, revision: Revision) -> None:
        if isinstance(action, actions.Fetch):
            self._fetches[action.launcher, action.model] = revision.key

        async def operate() -> None:
            event = await self._outcome(member, action, revision)
            if isinstance(action, actions.Fetch):
                self._fetches.pop((action.launcher, action.model), None)
            if event and not member.lost.is_set():
                self._handle(event)

        self._tasks.spawn(operate())

    def abandon(self, member: LauncherHandle, model: str) -> None:
        async def tell() -> None:
            with suppress(FmaError):
                if key := self._fetches.get((member.id, model)):
                    await member.launcher.cancel_fetch(key)

        self._tasks.spawn(tell())

    async def _outcome(
        self, member: LauncherHandle, action: actions.Operation, revision: Revision
    ) -> events.Event | None:
        try:
            async with asyncio.timeout(_patience_s(action, revision.config)):
                return await self._perform(member.launcher, action, revision)
        except (UnreachableError, TimeoutError):
            logger.error("%s got no answer, so its host is given up.", action)
            member.lost.set()
            return None
        except Exception as cause:  # Whatever went wrong, the core must hear, or waiters hang.
            message = f"An operation on {revision.name} met an internal error."
            unforeseen = FmaError("internal_error", message, detail=repr(cause))
            error = cause if isinstance(cause, FmaError) else unforeseen
            logger.error("%s failed: %s", action, error.message, exc_info=error is not cause)
        if isinstance(action, actions.Fetch):
            return events.FetchFinished(action.launcher, action.model, error)
        if error.code == STORE_FAILED:
            return events.ImageStoreFailed(action.engine, error.message)
        with suppress(FmaError):  # So that "ended" is true, however it failed.
            await member.launcher.stop(action.engine, 0, 0, 0)
        return events.EngineExited(action.engine, error)

    async def _perform(
        self, launcher: LauncherApi, action: actions.Operation, revision: Revision
    ) -> events.Event | None:
        if isinstance(action, actions.Fetch):
            weight_bytes = await self._weights.fetch(launcher, revision)
            return events.FetchFinished(action.launcher, action.model, None, weight_bytes)
        # The core does not wait for a Close, so what follows one must not overtake it.
        if closing := self._closing.get(action.engine):
            await closing.wait()
        match action:
            case actions.Start(_, engine, _, devices, share):
                started = await launcher.start(engine, revision, devices, share)
                self.routes[engine], start, memory = started
                if weights := self._weights.get(revision):
                    self._weights.started(revision, weights)
                return events.EngineReady(engine, start, memory)
            case actions.Wake(_, engine):
                return await launcher.wake(engine) or events.EngineReady(engine, StartKind.HOT)
            case actions.CloseGate(_, engine, tickets):
                self._closing[engine] = asyncio.Event()
                try:
                    await launcher.close_gate(engine, tickets)
                finally:
                    self._closing.pop(engine).set()
                return None
            case actions.ReopenGate(_, engine):
                await launcher.reopen(engine)
                return events.EngineReady(engine, StartKind.AWAKE)
            case actions.Sleep(_, engine, drain, tier):
                limits = (drain.tickets, drain.grace_s, drain.timeout_s)
                return events.EngineSlept(engine, await launcher.sleep(engine, *limits, tier))
            case actions.MoveImage(_, engine, tier):
                return events.ImageMoved(engine, await launcher.move_image(engine, tier))
            case actions.Stop(_, engine, drain):
                await launcher.stop(engine, *astuple(drain))
                return events.EngineExited(engine)
            case _:
                assert_never(action)


def _patience_s(action: actions.Operation, model: ModelConfig) -> float | None:
    # A download may take any time while it makes progress, and holds no device.
    if isinstance(action, actions.Fetch):
        return None
    drain_s = action.drain.timeout_s if isinstance(action, actions.Sleep | actions.Stop) else 0
    # A start may be repeated. An image may wait for that of its model's other engine.
    steps = 3 if isinstance(action, actions.Start | actions.Sleep | actions.MoveImage) else 1
    return steps * model.start_timeout + drain_s + _LAUNCHER_SLACK_S
