"""This module is the launcher's API: every call that the controller can make to it.

The launcher is the source of truth about its engines. They go on serving while the controller is
down, and a new controller adopts them from `inventory`.
"""

import asyncio
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from fma_ray.config import Config, ModelConfig
from fma_ray.launcher.engine_load import load_of
from fma_ray.launcher.engine_reports import EngineSummary, as_discovered, details_of, summary_of
from fma_ray.launcher.exits import blamed_request_if_ending
from fma_ray.launcher.model_checks import run_checks
from fma_ray.launcher.parts import LauncherParts
from fma_ray.launcher.profiler import profile_of
from fma_ray.protocol.adapters import AdapterCheck, AdapterInspection, PinsByRevision
from fma_ray.protocol.engine import (
    Drain,
    DrainIncomplete,
    EngineSlept,
    EngineStats,
    WakeDeferred,
)
from fma_ray.protocol.engine_load import EngineLoad
from fma_ray.protocol.launcher import (
    EngineExit,
    EngineStarted,
    EngineSwapped,
    FetchResult,
    FileInspection,
    LauncherDetails,
    LauncherInventory,
    LogChunk,
    ModelCheck,
    ModelCheckResult,
    NodeInfo,
    SwapRefused,
)
from fma_ray.protocol.memory import SleeperMemory, Tier
from fma_ray.protocol.profile import ModelProfile, ShareTooSmall
from fma_ray.protocol.revision import Revision, RevisionKey, WeightsId
from fma_ray.protocol.shares import Device, Share
from fma_ray.protocol.swap import SwapOptions

_ADAPTERS_WAIT_S = 2.0  # An engine that takes longer gets its table after `configure` has returned.


class Launcher:
    """Runs engines on some of a node's devices, as the controller says. It is a `LauncherApi`.

    Create it inside a running event loop. Its engines listen on `address`, inherit `env`, and find
    relative paths from `directory`. `notes` are problems to show in the status.

    An operation on an engine raises FmaError if it fails. The engine's processes are gone by then,
    unless the error's code is STORE_FAILED.
    """

    def __init__(
        self,
        config: Config,
        devices: list[Device],
        *,
        address: str,
        env: Mapping[str, str],
        log_directory: Path,
        directory: Path | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        self._devices = {device.id: device for device in devices}
        self._notes = notes
        self._node_info = NodeInfo.from_env(env)
        self._parts = LauncherParts(
            config,
            devices,
            address=address,
            env=env,
            log_directory=log_directory,
            directory=directory,
        )

    # Preparing models

    async def configure(
        self, revisions: Sequence[Revision], adapters: PinsByRevision | None = None
    ) -> None:
        """Take the full list of revisions that may run here. No engine is started or stopped.

        This begins to load their zygotes, gives running engines their new `hang_timeout` and
        adapters, and drops the zygotes, fetches and logs that only other revisions needed.
        """
        configs = {revision.key: revision.config for revision in revisions}
        self._parts.zygotes.keep_only(self._parts.runtimes.needed_by(list(configs.values())))
        self._parts.fetcher.configure(revisions)
        self._parts.adapter_tables.configure(revisions, adapters or {})
        self._parts.sizer.keep_only(configs)
        models = {revision.name for revision in revisions}
        for engine in self._parts.engines.all():
            models.add(engine.model)
            revision = engine.revision
            engine.health.hang_timeout_s = configs.get(revision.key, revision.config).hang_timeout
        self._parts.logs.keep_only(models)
        if updates := self._parts.engines.update_adapters():
            await asyncio.wait(updates, timeout=_ADAPTERS_WAIT_S)

    async def inspect(self, models: Mapping[str, ModelConfig]) -> dict[str, FileInspection]:
        """Describe these models' files as they are on this node, without downloading any."""

        def inspect_all() -> dict[str, FileInspection]:
            return {
                name: self._parts.files.inspect(model, self._parts.runtimes.driver(model))
                for name, model in models.items()
            }

        return await asyncio.to_thread(inspect_all)

    async def profile(self, models: Mapping[str, ModelConfig]) -> dict[str, ModelProfile]:
        """Return each model's kind and memory on this launcher's devices, without downloading it.

        This never fails, and waits only a few seconds for the hub. A model that cannot be read in
        that time gets the empty profile.
        """
        parts = self._parts
        summaries = await parts.summaries.read(models)

        def profile_one(name: str, model: ModelConfig) -> ModelProfile:
            driver = parts.runtimes.driver(model)
            return profile_of(name, driver, summaries[name], model.args, parts.hardware)

        return await asyncio.to_thread(
            lambda: {name: profile_one(name, model) for name, model in models.items()}
        )

    async def inspect_adapters(
        self, checks: Mapping[str, AdapterCheck], on_hub: bool
    ) -> dict[str, AdapterInspection]:
        """Find which weights models' adapters have at present, on this node or else on the hub."""
        return await self._parts.adapter_finder.inspect(checks, on_hub)

    async def check(self, checks: Mapping[str, ModelCheck]) -> dict[str, ModelCheckResult]:
        """Check models' flags with their engines, and look up their commits on the hub."""
        return await run_checks(checks, self._parts.runtimes.for_any_device, self._parts.zygotes)

    async def fetch(self, revision: Revision, wanted: WeightsId | None) -> FetchResult:
        """Get the weights that `wanted` identifies, or the model's latest if it is None."""
        fetched = await self._parts.fetcher.fetch(revision, wanted)
        return FetchResult(
            weights=fetched.weights,
            weight_bytes=fetched.weight_bytes,
            group=fetched.group,
            profile=fetched.profile,
        )

    async def cancel_fetch(self, key: RevisionKey) -> None:
        """End the revision's download if one is under way. Its `fetch` call then fails."""
        self._parts.fetcher.cancel(key)

    # Operations on engines

    async def start(
        self,
        engine_id: str,
        revision: Revision,
        device_ids: Sequence[str],
        share: Share,
        planned: ModelProfile | None = None,
    ) -> EngineStarted | ShareTooSmall:
        """Start an engine of a revision that has been fetched, and wait until it serves.

        `planned` is the profile by which an automatic share was planned, with its corrections. If
        the start fails in a way that a larger such share could mend, return ShareTooSmall.

        Meanwhile its stats show `profiled` once other engines on its devices may switch.
        """
        devices = [self._devices[device_id] for device_id in device_ids]
        return await self._parts.starter.start(engine_id, revision, devices, share, planned)

    async def close_gate(self, engine_id: str, tickets: int) -> None:
        """Begin a drain, and return at once. The engine's stats show when it has become idle.

        `tickets` is the number of requests that the controller has admitted since the gate opened.
        The gate still lets in those of them that have not arrived yet, and refuses all others.
        """
        await self._parts.switcher.close_gate(engine_id, tickets)

    async def reopen(self, engine_id: str) -> None:
        """Cancel a drain, by opening the engine's gate again."""
        await self._parts.switcher.reopen(engine_id)

    async def sleep(
        self, engine_id: str, drain: Drain, tier: Tier, swap_follows: bool = False
    ) -> EngineSlept | DrainIncomplete:
        """Drain an engine and put it to sleep, unless it sleeps already.

        If the engine has yet to make its weight image, it makes it in `tier`. After
        DrainIncomplete or STORE_FAILED, its requests go on behind the closed gate.

        With `swap_follows`, the engine only drains, and pauses nothing. It keeps its device memory,
        so that the swap need not map that again.
        """
        return await self._parts.switcher.sleep(engine_id, drain, tier, swap_follows)

    async def move_image(self, engine_id: str, tier: Tier) -> SleeperMemory:
        """Move a sleeper's weight image to `tier`, and return what the sleeper then holds.

        The move touches no GPU memory, so other engines can switch on its devices meanwhile.
        """
        return await self._parts.switcher.move_image(engine_id, tier)

    async def wake(self, engine_id: str) -> WakeDeferred | None:
        """Wake a sleeper, resume its paused requests, and return None once its gate is open.

        Return WakeDeferred instead, and leave it asleep, if too little GPU memory is free or if the
        residue of another sleeper on its GPUs has changed.
        """
        return await self._parts.switcher.wake(engine_id)

    async def swap(
        self, engine_id: str, revision: Revision, options: SwapOptions
    ) -> EngineSwapped | SwapRefused | WakeDeferred:
        """Have an engine that has no requests serve another revision of its group.

        It sleeps, or has drained for this swap. Unless it keeps the revision's image, the revision
        must have been fetched. After SwapRefused or WakeDeferred, it is exactly as it was.
        """
        return await self._parts.swapper.swap(engine_id, revision, options)

    async def drop_image(self, engine_id: str, key: RevisionKey) -> None:
        """Free the image that an engine keeps for a revision, if it keeps one."""
        await self._parts.swapper.drop_image(engine_id, key)

    async def stop(self, engine_id: str, drain: Drain) -> DrainIncomplete | None:
        """End an engine, if it exists, and return None once its processes are gone.

        One that serves is first drained, as in `sleep`, but a stop pauses nothing. A sleeper's
        paused requests are cut off, whatever `drain` says.
        """
        return await self._parts.switcher.stop(engine_id, drain)

    async def monotonic_s(self) -> float:
        """Return the time on the clock that `borrow_until` goes by."""
        return time.monotonic()

    async def borrow_until(self, deadline_s: float) -> bool:
        """Have every engine ended at this time, unless another call puts that off.

        Return False, and do nothing, if this launcher's GPUs are not borrowed.
        """
        if self._node_info.borrowed:
            self._parts.borrowing.extend(deadline_s)
        return self._node_info.borrowed

    async def close(self) -> None:
        """End every engine and zygote at once, without draining."""
        self._parts.summaries.close()
        await self._parts.engines.end_all()
        await self._parts.zygotes.close()
        await self._parts.tasks.cancel()
        await self._parts.session.close()

    # Reports

    async def inventory(self) -> LauncherInventory:
        """List the devices and the engines, once the operations under way have finished."""
        await self._parts.locks.wait_idle()
        engines = self._parts.engines.all()
        weights: dict[RevisionKey, WeightsId] = {}
        for engine in engines:
            weights |= {**engine.kept.weights(), engine.revision.key: engine.served.weights}
        return LauncherInventory(
            devices=list(self._devices.values()),
            engines=[(engine.route, as_discovered(engine)) for engine in engines],
            exits_so_far=self._parts.exits.count,
            host_memory_bytes=self._parts.hardware.memory_bytes,
            node_info=self._node_info,
            free_disk_bytes=self._parts.free_disk_bytes,
            weights=weights,
            measurements={engine.id: engine.measurement for engine in engines},
        )

    async def stats(self, after: int) -> tuple[int, list[EngineStats]]:
        """Long-poll for the stats that have changed since version `after`, which is 0 at first.

        Return the version to pass next time, and those stats. If none change, the call still
        returns within a few seconds, which is the launcher's heartbeat.
        """
        return await self._parts.stats.poll(after)

    async def exits(self, after: int) -> list[EngineExit]:
        """Long-poll for engines that have ended unexpectedly since the exit numbered `after`."""
        return await self._parts.exits.poll(after)

    async def crashing_request(self, engine_id: str) -> str | None:
        """Return the id of the request that is blamed for an engine's end, or None if none is."""
        if engine := self._parts.engines.get(engine_id):
            return await blamed_request_if_ending(engine)
        return self._parts.exits.blamed_request(engine_id)

    async def details(self) -> LauncherDetails:
        """Return what only this launcher knows of the status: engines, downloads and notes."""
        engines = self._parts.engines.all()
        details = await asyncio.gather(*map(details_of, engines))
        engine_notes = dict.fromkeys(note for engine in engines for note in engine.notes)
        return LauncherDetails(
            engines={engine.id: each for engine, each in zip(engines, details, strict=True)},
            downloads=self._parts.downloader.progress_by_model(),
            notes=[*self._notes, *self._parts.zygotes.notes, *engine_notes],
        )

    async def loads(self) -> dict[str, EngineLoad]:
        """Return the own figures of the awake engines that have some, by id. This wakes none."""
        engines = self._parts.engines.all()
        loads = await asyncio.gather(*map(load_of, engines))
        return {engine.id: load for engine, load in zip(engines, loads, strict=True) if load}

    def engine_summaries(self) -> list[EngineSummary]:
        """List the engines as they are at this moment, without asking them anything."""
        return [summary_of(engine) for engine in self._parts.engines.all()]

    async def logs(self, name: str, offsets: Mapping[str, int]) -> list[LogChunk]:
        """Return the text that each log of the model `name` has after its entry in `offsets`."""
        return self._parts.logs.read(name, offsets)
