"""The registry holds the current models and their weights, and is the one place that changes them.

It also saves them, with the bridge's reservations, because a restarted controller could not learn
them from the launchers.
"""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace

from fma_ray.config import Config
from fma_ray.controller import adapter_pins
from fma_ray.controller.launchers.handle import LauncherHandle
from fma_ray.controller.launchers.pool import LauncherPool
from fma_ray.controller.model_set import ModelSet
from fma_ray.controller.record import ControllerRecord, StoredReservation
from fma_ray.controller.revision_weights import RevisionWeights
from fma_ray.controller.sizing.profiles import RevisionProfiles
from fma_ray.controller.store import RecordStore, RecordWriter
from fma_ray.protocol.adapters import PinsByModel, PinsByRevision
from fma_ray.protocol.bridge import DesiredState, ReservationRequested
from fma_ray.protocol.launcher import LauncherApi
from fma_ray.protocol.revision import Revision, RevisionKey, WeightsId
from fma_ray.tasks import Tasks, Version


class ModelRegistry:
    """Replaces `current` when an apply or the bridge changes the models, and tells the launchers.

    After each change it calls `on_change` with a mapping from the name of each promoted trial
    to the model that takes over its engines.
    """

    def __init__(
        self,
        record: ControllerRecord,
        store: RecordStore | None,
        launchers: LauncherPool,
        on_change: Callable[[Mapping[str, str]], None],
        tasks: Tasks,
    ) -> None:
        self._launchers = launchers
        self._on_change = on_change
        self._tasks = tasks
        self._writer = RecordWriter(store, lambda: self._record(self.current, self.adapters), tasks)
        self._reservations = record.reservations()
        self.expected_workers = record.expected_workers
        self.draining_nodes = record.draining_nodes
        self.current = ModelSet(
            config=record.config, declared=record.declared, apply_ids=record.apply_ids
        )
        # Every adapter of every model has a pin here, though it may be one without weights.
        self.adapters = adapter_pins.complete(self.current.models, record.adapters)
        self._staged_adapters: PinsByRevision = {}
        # It rises when a launcher joins, with each commit, and when the declared models change.
        self.changes = Version()
        self.weights = RevisionWeights(on_final=self._writer.save_soon)
        for name, weights in record.weights.items():
            self.weights.set_final(self.current.revisions[name], weights)
        self.profiles = RevisionProfiles(on_corrected=self._writer.save_soon)
        for name, corrections in record.corrections.items():
            self.profiles.restore(self.current.keys[name], corrections)

    async def configure(self, launcher: LauncherApi) -> None:
        """Tell a launcher which revisions there are, and which weights their adapters have."""
        revisions = self.current.revisions
        adapters = {self.current.keys[model]: pins for model, pins in self.adapters.items()}
        for key, staged in self._staged_adapters.items():
            adapters[key] = {**staged, **adapters.get(key, {})}
        await launcher.configure(list(revisions.values()), adapters)

    def adopt(self, launcher: LauncherHandle, served: Mapping[RevisionKey, WeightsId]) -> None:
        """Learn which weights the engines of a newly attached launcher serve."""
        for name, key in self.current.keys.items():
            if weights := served.get(key):
                self.weights.record_start(self.current.revisions[name], weights)
        # Its inventory may have taken long, and it has heard of no change in that time.
        self._tasks.spawn(self._configure_again(launcher))
        self.changes.increment()

    async def pin_adapters(self, found: PinsByModel) -> None:
        """Take what was found out about adapters. None that is pinned gets other weights."""
        adapters = adapter_pins.updated(self.adapters, found)
        if adapters != self.adapters:
            self.adapters = adapters
            self._writer.save_soon()
            await self._configure_launchers()

    @asynccontextmanager
    async def staging_adapters(self, staged: PinsByRevision) -> AsyncIterator[None]:
        """Give the launchers the adapters that an apply adds, before any client can ask for them.

        An adapter that is served already keeps its weights until the commit.
        """
        self._staged_adapters = staged
        try:
            if staged:
                await self._configure_launchers()
            yield
        finally:
            if self._staged_adapters:  # There was no commit.
                self._staged_adapters = {}
                self._tasks.spawn(self._configure_launchers())

    def set_trials(
        self,
        trials: Mapping[str, Revision],
        upcoming: Mapping[str, Revision],
        lowered_min: Mapping[str, int],
    ) -> None:
        """Say which revisions an apply is trying. Trials are not saved, so a restart ends them."""
        models = replace(self.current, trials=trials, upcoming=upcoming, lowered_min=lowered_min)
        self._switch_to(models)
        self._tasks.spawn(self._configure_launchers())

    async def commit(
        self, config: Config, apply_ids: Mapping[str, str], adapters: PinsByModel
    ) -> None:
        """Save an applied config, and then serve it with the engines of the trials."""

        def committed() -> ModelSet:
            return replace(
                self.current,
                config=config,
                apply_ids=apply_ids,
                trials={},
                upcoming={},
                lowered_min={},
            )

        def committed_adapters() -> PinsByModel:
            return adapter_pins.complete(committed().models, adapters, self.adapters)

        await self._writer.save_now(lambda: self._record(committed(), committed_adapters()))
        promoted = {trial: revision.name for trial, revision in self.current.trials.items()}
        self.adapters = committed_adapters()
        self._staged_adapters = {}
        self._switch_to(committed(), promoted)
        self.changes.increment()
        await self._configure_launchers()

    async def follow_bridge(self, desired: DesiredState) -> None:
        """Take on the bridge's declared models, and the models of its external engines."""
        declared = desired.models
        if declared is not None and declared != self.current.declared:
            # They are saved before any has an engine, because a restarted controller stops the
            # engines of models that it does not know.
            await self._writer.save_now(
                lambda: self._record(replace(self.current, declared=declared), self.adapters)
            )
        models = self.current.with_desired_state(desired)
        if models.declared != self.current.declared:
            self.adapters = adapter_pins.complete(models.models, self.adapters)
            self._tasks.spawn(self._configure_launchers())
            self.changes.increment()
        if models != self.current:
            self._switch_to(models)

    def save_reservations(self, reservations: Iterable[ReservationRequested]) -> None:
        """Save those of `reservations` that are bound to a launcher's engine, in the background."""
        self._reservations = [each for each in reservations if each.engine and not each.external]
        self._writer.save_soon()

    def save_expected_workers(self, workers: Mapping[str, int]) -> None:
        """Save the chart's number of workers in each group, which Serve gives only once."""
        self.expected_workers = dict(workers)
        self._writer.save_soon()

    def save_draining_nodes(self, nodes: Iterable[str]) -> None:
        self.draining_nodes = list(nodes)
        self._writer.save_soon()

    def _switch_to(self, models: ModelSet, promoted: Mapping[str, str] = {}) -> None:
        self.current = models
        self.weights.keep_only(set(models.keys.values()))
        self.profiles.keep_only(models.all_revisions)
        self._on_change(promoted)

    async def _configure_again(self, launcher: LauncherHandle) -> None:
        await launcher.unless_lost(self.configure(launcher.api))

    async def _configure_launchers(self) -> None:
        await self._launchers.ask_all(self.configure)

    def _record(self, models: ModelSet, adapters: PinsByModel) -> ControllerRecord:
        final = {name: self.weights.final(models.revisions[name]) for name in models.config.models}
        corrected = {name: self.profiles.corrections(models.keys[name]) for name in final}
        return ControllerRecord(
            config=models.config,
            declared=models.declared,
            claims=[StoredReservation.of(reservation) for reservation in self._reservations],
            apply_ids=dict(models.apply_ids),
            weights={name: weights for name, weights in final.items() if weights},
            adapters=adapter_pins.with_weights(adapters),
            corrections={name: dict(each) for name, each in corrected.items() if each},
            expected_workers=self.expected_workers,
            draining_nodes=self.draining_nodes,
        )
