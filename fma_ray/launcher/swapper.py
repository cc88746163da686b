"""This module puts together the steps of a swap, which turns an engine to another model.

The *first load* of a model reads its checkpoint and makes its image. Every later swap to it copies
that kept image, and reads no file. Whatever can be checked is checked before the engine is touched,
and a fault found then only refuses the swap. After that point any failure ends the engine, because
its weights may be a mixture of two models.
"""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

from fma_ray.engines import disk_room
from fma_ray.engines.driver import SwapCommand
from fma_ray.errors import FmaError
from fma_ray.launcher.engine import EngineHandle
from fma_ray.launcher.engine_table import EngineTable
from fma_ray.launcher.fetcher import FetchedRevision, Fetcher
from fma_ray.launcher.locks import OperationLocks
from fma_ray.launcher.log_store import LogStore
from fma_ray.launcher.served_models import ServedModel
from fma_ray.launcher.sleeper_monitor import SleeperMonitor
from fma_ray.launcher.stats import StatsFeed
from fma_ray.launcher.transitions import Transition, transition
from fma_ray.launcher.warm_up import OutputCheck
from fma_ray.protocol.engine import EngineState, WakeDeferred
from fma_ray.protocol.launcher import EngineSwapped, SwapRefused
from fma_ray.protocol.memory import Tier
from fma_ray.protocol.revision import Revision, RevisionKey
from fma_ray.protocol.swap import SwapOptions


class EngineSwapper:
    """Performs swaps, and drops kept images. `Launcher` describes both operations."""

    def __init__(
        self,
        *,
        engines: EngineTable,
        locks: OperationLocks,
        sleepers: SleeperMonitor,
        stats: StatsFeed,
        fetcher: Fetcher,
        logs: LogStore,
        image_directory: Path,
    ) -> None:
        self._engines = engines
        self._locks = locks
        self._sleepers = sleepers
        self._stats = stats
        self._fetcher = fetcher
        self._logs = logs
        self._image_directory = image_directory

    async def swap(
        self, engine_id: str, revision: Revision, options: SwapOptions
    ) -> EngineSwapped | SwapRefused | WakeDeferred:
        async with self._locks.hold_engine(engine_id):
            engine = self._engines.require(engine_id)
            try:
                if not_done := await self._swap(engine, revision, options):
                    return not_done
            except BaseException:
                await self._engines.end(engine)
                raise
            memory = engine.memory.sleeper_memory
            self._stats.record_memory(engine_id, memory)
            self._stats.publish_counts(engine)
            return EngineSwapped(route=engine.route, memory=memory)

    async def drop_image(self, engine_id: str, key: RevisionKey) -> None:
        async with self._locks.hold_engine(engine_id):
            engine = self._engines.require(engine_id)
            kept = engine.kept.remove(key)
            if kept is None or engine.image_with_id(kept.image.id):
                return
            with engine.health.suspended():
                async with transition(engine, Transition.DROP_IMAGE, engine.switch_timeout_s):
                    await engine.plan.driver.drop_image(engine.client, kept.image.id)

    async def _swap(
        self, engine: EngineHandle, revision: Revision, options: SwapOptions
    ) -> SwapRefused | WakeDeferred | None:
        """Make the swap and return None, or leave the engine as it is and return why."""
        _require_ready(engine, revision, options)
        if not options.wake:  # This touches no device memory.
            await self._swap_to_kept(engine, revision, options)
            return None
        async with self._locks.hold_devices(engine.devices), AsyncExitStack() as loading:
            is_asleep = engine.state is EngineState.ASLEEP  # Otherwise it has its memory still.
            if is_asleep and (deferred := await self._sleepers.check_before_wake(engine)):
                return deferred
            if revision.key in engine.kept:
                await self._swap_to_kept(engine, revision, options)
                return None
            if options.tier is Tier.DISK and (refused := await self._check_disk(engine, revision)):
                return refused
            try:
                fetched = self._require_loadable(engine, revision)
                await loading.enter_async_context(self._locks.hold_image(revision.name))
                await loading.enter_async_context(self._fetcher.verifying_files(revision, fetched))
            except FmaError as error:
                return SwapRefused(engine.id, error)
            await self._load(engine, revision, fetched, options)
            return None

    def _require_loadable(self, engine: EngineHandle, revision: Revision) -> FetchedRevision:
        """Return the outcome of the revision's fetch, or raise FmaError if it cannot be loaded."""
        try:
            fetched = self._fetcher.get(revision)
        except KeyError:
            why_not = "its files have not been fetched"
        else:
            if engine.group and fetched.group and engine.group.admits(fetched.group):
                return fetched
            why_not = "it is not in that engine's group"
        message = f"Model '{revision.name}' cannot load into a shared engine: {why_not}."
        raise FmaError("engine_start_failed", message)

    async def _check_disk(self, engine: EngineHandle, revision: Revision) -> SwapRefused | None:
        """Refuse a first load whose image does not fit on the disk."""
        image = engine.memory.image
        assert image is not None
        try:
            await asyncio.to_thread(disk_room.require, self._image_directory, image.size_bytes)
        except OSError as error:
            message = f"Model '{revision.name}' cannot keep its weights on the disk."
            failure = FmaError("engine_start_failed", message, detail=str(error))
            return SwapRefused(engine.id, failure, is_disk_full=True)
        return None

    async def _swap_to_kept(
        self, engine: EngineHandle, revision: Revision, options: SwapOptions
    ) -> None:
        kept = engine.kept.remove(revision.key)
        assert kept is not None
        previous = engine.model
        # The revision is replaced, because an apply may have changed its timeouts meanwhile.
        served = replace(kept.served, revision=revision)
        command = replace(self._turn_to(engine, served, options), image=kept.image.id)
        engine.log.note(f"The engine turns from model '{previous}' to this one.")
        with engine.health.suspended():
            async with transition(engine, Transition.SWAP, engine.switch_timeout_s):
                if await _send(engine, command) != kept.image.id:
                    raise FmaError("engine_failed", "its engine took another image than its own")
                engine.memory.image = kept.image
                if options.wake:
                    await engine.output_check.run(after="swap")
                    await engine.open_gate()

    async def _load(
        self,
        engine: EngineHandle,
        revision: Revision,
        fetched: FetchedRevision,
        options: SwapOptions,
    ) -> None:
        """Make the first swap to a revision, and record the output that later ones must give."""
        previous = engine.served
        previous_image = engine.memory.image
        assert previous_image is not None
        output_check = OutputCheck(engine.client, revision.name)
        served = ServedModel(revision=revision, weights=fetched.weights, output_check=output_check)
        command = replace(self._turn_to(engine, served, options), model=fetched.spec.model)
        source = revision.config.model
        engine.log.note(f"Loading {source} into the engine of model '{previous.revision.name}'.")
        with engine.health.suspended():
            async with transition(engine, Transition.FIRST_LOAD, revision.config.start_timeout):
                image_id = await _send(engine, command)
                # Weights that equal those of a kept model get its image, in whichever tier that is.
                new_image = replace(previous_image, tier=options.tier, id=image_id)
                engine.memory.image = engine.kept.image_with_id(image_id) or new_image
                engine.memory.is_host_stale = True
                await output_check.warm_up_like(previous.output_check)
                await engine.open_gate()

    def _turn_to(
        self, engine: EngineHandle, served: ServedModel, options: SwapOptions
    ) -> SwapCommand:
        """Count the engine as another model's, and return a command that lacks only the weights."""
        revision = served.revision
        image = engine.memory.image
        assert image is not None
        self._engines.require(engine.id)  # Nothing would close a new log of an ended engine.
        if options.keep_previous:
            engine.kept.add(engine.served, image)
        engine.turn_to(served, self._logs.open(revision, engine.id))
        if options.wake:
            engine.state = EngineState.WAKING
        return SwapCommand(
            names=[revision.name, *revision.config.aliases],
            model="",
            tier=options.tier,
            directory=str(self._image_directory),
            keep_previous=engine.kept.image_with_id(image.id) is not None,
            wake=options.wake,
        )


def _require_ready(engine: EngineHandle, revision: Revision, options: SwapOptions) -> None:
    """Raise FmaError for a swap that the scheduler should never have ordered."""
    is_drained = engine.state is not EngineState.AWAKE and not engine.client.counts.in_flight
    is_ready = is_drained and engine.memory.has_slept  # Its first sleep has made its image.
    can_sleep_on = engine.state is EngineState.ASLEEP and revision.key in engine.kept
    if not is_ready or not (options.wake or can_sleep_on) or revision.key == engine.revision.key:
        message = f"The engine of model '{engine.model}' was in no state for a swap."
        raise FmaError("internal_error", message)


async def _send(engine: EngineHandle, command: SwapCommand) -> str:
    """Replace the engine's weights and its adapters, and return the id of its image."""
    await engine.adapters.stop_following()
    image_id = await engine.plan.driver.swap(engine.client, command)
    await engine.adapters.follow(engine.revision)
    return image_id
