"""The executor performs the scheduler's operations on launchers, and reports each outcome."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import replace
from typing import assert_never

from fma_ray.config import ModelConfig
from fma_ray.controller.context import Context
from fma_ray.controller.launchers.handle import LauncherHandle
from fma_ray.controller.model_set import REMOVED_MODEL
from fma_ray.controller.operation_order import OperationOrder
from fma_ray.errors import FmaError, UnreachableError
from fma_ray.protocol.engine import AfterDrain, Drain, StartKind
from fma_ray.protocol.engine_http import STORE_FAILED
from fma_ray.protocol.launcher import EngineStarted, EngineSwapped, LauncherApi
from fma_ray.protocol.revision import Revision, RevisionKey
from fma_ray.protocol.routing import Route
from fma_ray.scheduling import actions, events

logger = logging.getLogger(__name__)

# A launcher enforces each operation's deadline itself. If it has not answered this long after the
# deadline, the launcher has hung.
_LAUNCHER_SLACK_S = 60.0
# How many steps an operation has, if several, that may each take up to start_timeout. A start may
# be repeated, storing an image may wait while a replica stores its own, and a sleep also pauses.
# A swap may wait in the same way, and then loads a checkpoint.
_STEPS: dict[type, int] = {
    actions.Start: 3,
    actions.MoveImage: 3,
    actions.Sleep: 4,
    actions.Swap: 3,
}

_LoadsWeights = actions.Fetch | actions.Start


class OperationExecutor:
    """Runs each operation as a task, and gives its outcome to the scheduler as an event."""

    def __init__(self, context: Context) -> None:
        self.routes: dict[str, Route] = {}  # Of every engine that has started, awake or not.
        self._context = context
        self._queries = context.queries
        self._weights = context.registry.weights
        self._order = OperationOrder()
        self._fetches: dict[tuple[str, str], RevisionKey] = {}  # By launcher and model.

    def begin(self, operation: actions.Operation) -> None:
        """Start an operation, and return without waiting for it."""
        launcher = self._context.launchers.attached[operation.launcher]
        revision = self._revision_of(operation)
        if isinstance(operation, actions.Fetch):
            self._fetches[launcher.id, operation.model] = revision.key
        if isinstance(operation, _LoadsWeights) and not self._queries.has_weights(operation.model):
            self._weights.forget_unless_final(revision)
        self._context.tasks.spawn(self._run(launcher, operation, revision))

    def cancel_fetch(self, action: actions.CancelFetch) -> None:
        """Cut a download short. Its Fetch operation reports the outcome."""
        launcher = self._context.launchers.attached[action.launcher]

        async def cancel() -> None:
            if key := self._fetches.get((launcher.id, action.model)):
                with suppress(FmaError):
                    await launcher.api.cancel_fetch(key)

        self._context.tasks.spawn(cancel())

    def add_route(self, launcher: LauncherHandle, route: Route) -> None:
        """Remember the route to one of a launcher's engines, with the launcher's node."""
        self.routes[route.engine] = replace(route, node=launcher.node)

    def forget(self, engine: str) -> None:
        """Drop the route and the size of an engine that has ended."""
        self.routes.pop(engine, None)
        self._context.sizer.on_engine_ended(engine)

    def forget_ended_engines(self) -> None:
        """Forget the engines that the scheduler no longer has."""
        for engine in list(self.routes):
            if not self._queries.has_engine(engine):
                self.forget(engine)

    def _revision_of(self, operation: actions.Operation) -> Revision:
        revisions = self._context.registry.current.revisions
        if isinstance(operation, _LoadsWeights | actions.Swap):
            return revisions[operation.model]
        model = self._queries.model_of(operation.engine) or ""
        return revisions.get(model) or Revision(name=model, config=REMOVED_MODEL)

    async def _run(
        self, launcher: LauncherHandle, operation: actions.Operation, revision: Revision
    ) -> None:
        async with self._order.turn_of(operation):
            outcome = await self._outcome_of(launcher, operation, revision)
        if isinstance(operation, actions.Fetch):
            self._fetches.pop((launcher.id, operation.model), None)
        if outcome and not launcher.lost.is_set():
            self._context.handle(outcome)

    async def _outcome_of(
        self, launcher: LauncherHandle, operation: actions.Operation, revision: Revision
    ) -> events.Event | None:
        try:
            async with asyncio.timeout(_timeout_s(operation, revision.config)):
                return await self._perform(launcher, operation, revision)
        except (UnreachableError, TimeoutError):
            logger.error("%s got no answer, so its launcher is given up.", operation)
            launcher.lost.set()
            return None
        except FmaError as error:
            logger.error("%s failed: %s", operation, error.message)
            return await _clean_up_failure(launcher.api, operation, error)
        except Exception as cause:  # The scheduler must hear of any failure, or its waiters hang.
            message = f"An operation on {revision.name} met an internal error."
            logger.exception("%s failed: %s", operation, message)
            internal = FmaError("internal_error", message, detail=repr(cause))
            return await _clean_up_failure(launcher.api, operation, internal)

    async def _perform(
        self, handle: LauncherHandle, operation: actions.Operation, revision: Revision
    ) -> events.Event | None:
        launcher = handle.api
        if isinstance(operation, actions.Fetch):
            found = await self._weights.fetch(launcher, revision)
            self._context.sizer.on_fetched(handle, revision.key, found.profile)
            return events.FetchFinished(
                operation.launcher,
                operation.model,
                weight_bytes=found.weight_bytes,
                group=found.group,
            )
        engine = operation.engine
        match operation:
            case actions.Start():
                return await self._start(handle, operation, revision)
            case actions.Wake():
                deferred = await launcher.wake(engine)
                return deferred or events.EngineReady(engine, StartKind.HOT)
            case actions.Swap(options=options):
                swapped = await launcher.swap(engine, revision, options)
                if not isinstance(swapped, EngineSwapped):
                    return swapped
                self._record_route(handle, swapped.route, revision)
                ready = events.EngineReady(engine, StartKind.HOT, swapped.memory)
                return ready if options.wake else None
            case actions.DropImage(revision=key):
                await launcher.drop_image(engine, key)
                return None
            case actions.CloseGate(tickets=tickets):
                await launcher.close_gate(engine, tickets)
                return None
            case actions.ReopenGate():
                await launcher.reopen(engine)
                return events.EngineReady(engine, StartKind.AWAKE)
            case actions.Sleep(drain=drain, tier=tier, swap_follows=swap_follows):
                return await launcher.sleep(engine, drain, tier, swap_follows)
            case actions.MoveImage(tier=tier):
                return events.ImageMoved(engine, await launcher.move_image(engine, tier))
            case actions.Stop(drain=drain):
                incomplete = await launcher.stop(engine, drain)
                return incomplete or events.EngineExited(engine)
            case _:
                assert_never(operation)

    async def _start(
        self, launcher: LauncherHandle, start: actions.Start, revision: Revision
    ) -> events.Event:
        sizer = self._context.sizer
        planned = self._context.registry.profiles.for_planning(revision.key, launcher.device_kind)
        started = await launcher.api.start(
            start.engine, revision, start.devices, start.share, planned
        )
        if isinstance(started, EngineStarted):
            self._record_route(launcher, started.route, revision)
            sizer.on_started(launcher, start, revision.key, started.measurement)
            return events.EngineReady(start.engine, started.start, started.memory, started.group)
        if sizer.on_share_too_small(launcher, start, revision.key, started):
            return started
        error, had = started.error, start.share.text_on(launcher.device_kind)
        logger.error("%s failed: %s", start, error.message)
        message = f"{error.message} It had {had}, and there is no larger share that it could use."
        return replace(started, error=FmaError(error.code, message, detail=error.detail))

    def _record_route(self, launcher: LauncherHandle, route: Route, revision: Revision) -> None:
        """Record that an engine serves a revision, whose weights thereby become final."""
        self.add_route(launcher, route)
        if weights := self._weights.get(revision):
            self._weights.record_start(revision, weights)


async def _clean_up_failure(
    launcher: LauncherApi, operation: actions.Operation, error: FmaError
) -> events.Event:
    """Return the event for a failed operation, after stopping its engine if that is unusable."""
    if isinstance(operation, actions.Fetch):
        return events.FetchFinished(operation.launcher, operation.model, error)
    if error.code == STORE_FAILED:
        return events.ImageStoreFailed(operation.engine, error.message)
    # EngineExited promises that the processes are gone, however the operation failed.
    with suppress(FmaError):
        await launcher.stop(operation.engine, Drain(then=AfterDrain.CUT_OFF))
    return events.EngineExited(operation.engine, error)


def _timeout_s(operation: actions.Operation, model: ModelConfig) -> float | None:
    """Return how long to wait for the launcher's answer, before giving the launcher up."""
    if isinstance(operation, actions.Fetch):
        return None  # A download may take any time while it makes progress, and holds no device.
    drain_s = 0.0
    if isinstance(operation, actions.Sleep | actions.Stop):
        drain_s = operation.drain.grace_s + operation.drain.timeout_s
    return _STEPS.get(type(operation), 1) * model.start_timeout + drain_s + _LAUNCHER_SLACK_S
