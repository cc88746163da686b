"""The root of the scheduler's state, and the changes that span several of its tables."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from fma_ray.errors import FmaError
from fma_ray.protocol.engine import EngineState
from fma_ray.scheduling.events import LauncherJoined, NodesDraining
from fma_ray.scheduling.settings import SleeperLimits
from fma_ray.scheduling.state.activation import PREEMPTING, PendingActivation, Trigger
from fma_ray.scheduling.state.activation_queues import ActivationQueues
from fma_ray.scheduling.state.change_set import ChangeSet
from fma_ray.scheduling.state.engine_record import EngineRecord
from fma_ray.scheduling.state.engine_record_table import EngineRecordTable
from fma_ray.scheduling.state.hardware import DevicePortion
from fma_ray.scheduling.state.load_accounts import LoadAccounts
from fma_ray.scheduling.state.memory_accounts import MemoryAccounts
from fma_ray.scheduling.state.model_record import ModelRecord
from fma_ray.scheduling.state.model_record_table import ModelRecordTable
from fma_ray.scheduling.state.planned_devices import PlannedDevices
from fma_ray.scheduling.state.prewarm_queue import PrewarmQueue
from fma_ray.scheduling.state.reservation_table import ReservationTable
from fma_ray.scheduling.state.shared_engines import SharedEngines
from fma_ray.scheduling.state.timers import Timers
from fma_ray.scheduling.state.topology import Topology
from fma_ray.scheduling.state.waiter_table import WaiterTable


class ClusterState:
    """Everything that the scheduler knows, in one table for each kind of record."""

    def __init__(self, changes: ChangeSet, limits: SleeperLimits, id_prefix: str) -> None:
        engine_ids = (f"{id_prefix}{number}" for number in count(1))
        self._changes = changes
        self.limits = limits
        self.topology = Topology(changes, limits)
        self.models = ModelRecordTable(changes)
        self.waiters = WaiterTable(changes)
        self.memory = MemoryAccounts(changes)
        self.load = LoadAccounts(changes)
        self.planned = PlannedDevices()
        self.activations = ActivationQueues(changes, self.topology.index, self.planned)
        self.reservations = ReservationTable(changes, self.activations, engine_ids)
        self.engines = EngineRecordTable(
            changes, self.topology.index, self.activations, self.memory, self.load, engine_ids
        )
        self.shared = SharedEngines(
            changes,
            models=self.models,
            engines=self.engines,
            activations=self.activations,
            waiters=self.waiters,
            memory=self.memory,
        )
        self.prewarm_queue = PrewarmQueue()
        self.timers = Timers()
        # Until these two are set, an engine or a reservation that is missing may yet turn up.
        self.initial_sync_done = False
        self.reservations_listed = False
        self.workers_missing = False
        self.closing = False  # As in `NodesDraining`.

    @property
    def now_s(self) -> float:
        """The time of the event in hand, or of the last one."""
        return self._changes.now_s

    def finish_initial_sync(self) -> list[ModelRecord]:
        """Record that all launchers have reported. Return the models whose pins waited for that."""
        self.initial_sync_done = True
        waited = [m for m in self.models if m.policy.min_replicas or m.reservations]
        self._changes.mark_models(waited)
        return waited

    def set_workers_missing(self, any_missing: bool) -> None:
        self.workers_missing = any_missing
        self._changes.mark_models(self.waiters.models_awaiting_devices)

    def finish_listing_reservations(self) -> None:
        """Record that the bridge has listed all reservations, so an engine may now lack one."""
        if not self.reservations_listed:
            self.reservations_listed = True
            self._changes.mark_models(engine.model for engine in self.engines)
            self._changes.mark_models(reservation.model for reservation in self.reservations)

    @contextmanager
    def adding_launcher(self, joined: LauncherJoined) -> Iterator[dict[str, DevicePortion]]:
        """Add a launcher, and yield its portions by device so that its engines can be adopted.

        Placement sees the portions only afterwards, so it never takes an occupied one for empty.
        """
        portions = self.topology.add_portions(joined)
        yield {portion.device.id: portion for portion in portions}
        for portion in portions:
            self.topology.index.refresh(portion, self.now_s)
        self._changes.mark_portions(portions)
        self._changes.mark_models(reservation.model for reservation in self.reservations.unplaced)
        self._changes.mark_models(self.waiters.models_awaiting_devices)

    def set_draining(self, event: NodesDraining) -> list[DevicePortion]:
        """Record which nodes drain, and withdraw the activations that may no longer go ahead.

        Return the portions of the nodes that have changed.
        """
        self.closing = event.closing
        changed = self.topology.set_draining(event.nodes)
        for portion in self.topology.portions:
            for activation in list(portion.activations):
                if portion.node.draining:
                    may_stay = activation.trigger is Trigger.RESUME
                else:
                    may_stay = activation.trigger in PREEMPTING or not self.closing
                if not may_stay:
                    self.withdraw(activation)
        self._changes.mark_portions(changed)
        self._changes.mark_models(self.models)  # Any of them may have gained or lost a place.
        return changed

    def remove_launcher(self, launcher: str) -> list[ModelRecord]:
        """Remove a launcher and its engines. Return the models that ran or queued there."""
        affected = []
        for portion in self.topology.portions_by_launcher[launcher]:
            self.timers.cancel(portion)
            affected += [model for e in portion.engines for model in (e.model, *e.kept)]
            affected += [activation.model for activation in portion.activations]
            while portion.engines:
                self.remove_engine(portion.engines[0])
            while portion.activations:
                self.withdraw(portion.activations[0])
        self.topology.remove_portions(launcher)
        for model in self.models:
            model.fetching_on.pop(launcher, None)
            model.fetched_on.pop(launcher, None)
        self._changes.mark_models(affected)
        return affected

    def remove_engine(self, engine: EngineRecord, error: FmaError | None = None) -> None:
        """Forget an engine that has exited, on purpose or with `error`, and free what it held."""
        was_going_to_sleep = engine.state in (EngineState.DRAINING, EngineState.SLEEPING)
        failed_sleep = error if was_going_to_sleep else None
        self.waiters.settle_commands(engine, EngineState.ASLEEP, failed_sleep)
        self.waiters.settle_commands(engine, EngineState.STOPPING)
        for activation in list(engine.portions[0].activations):
            if activation.engine is engine and not activation.reservation:
                self.withdraw(activation)
        self.shared.forget(engine)
        if reservation := engine.reservation:
            exit_reason = str(error) if error else "its engine has ended"
            reservation.exit_reason = exit_reason if reservation.served else None
            self.reservations.unplace(reservation)
        self.engines.detach(engine)

    def undo_swap(self, engine: EngineRecord) -> None:
        """Give an engine back to its previous model, because its swap has not taken place."""
        if engine.reservation:
            self.reservations.unplace(engine.reservation)
        if engine.prewarm is Trigger.PRELOAD:
            self.prewarm_queue.request_preload(engine.model)
        self.shared.undo_swap(engine)

    def cancel_activations(self, model: ModelRecord) -> None:
        """Cancel the model's pending activations, downloads and prewarming, and clear its failure.

        The planner then makes new ones for whatever still wants the model, such as paused requests.
        """
        model.failure = None
        model.early_crashes = 0
        model.ended_engine = model.wants_restart = False
        self.prewarm_queue.cancel(model)
        for activation in model.all_activations:
            if activation.reservation and not activation.reservation.bound:
                self.reservations.unplace(activation.reservation)  # It may get another engine.
            else:
                self.activations.dequeue(activation.owner)
        self.models.cancel_fetches(model)

    def withdraw(self, activation: PendingActivation) -> None:
        """Take an activation that cannot be met out of its queues, so that it is placed again."""
        self._changes.mark_model(activation.model)
        if activation.trigger is Trigger.PRELOAD:
            self.prewarm_queue.request_preload(activation.model)
        if activation.reservation:
            self.reservations.unplace(activation.reservation)
        else:
            self.activations.dequeue(activation.owner)
