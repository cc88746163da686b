"""The table of engines. It changes an engine's state, and emits the action for its launcher."""

from collections.abc import Iterator
from typing import NamedTuple

from fma_ray.errors import FmaError
from fma_ray.protocol.engine import (
    AfterDrain,
    DiscoveredEngine,
    Drain,
    EngineState,
    EngineStats,
    StartKind,
)
from fma_ray.protocol.memory import SleeperMemory, Tier
from fma_ray.scheduling import actions
from fma_ray.scheduling.actions import Budget, EventKind
from fma_ray.scheduling.state.activation import PREWARMING, PendingActivation, Trigger
from fma_ray.scheduling.state.activation_queues import ActivationQueues
from fma_ray.scheduling.state.change_set import ChangeSet
from fma_ray.scheduling.state.engine_record import TICKET_GRACE_S, EngineRecord, TargetState
from fma_ray.scheduling.state.hardware import DevicePortion, DeviceRecord
from fma_ray.scheduling.state.keyed_records import KeyedRecords
from fma_ray.scheduling.state.lifecycle import SWITCHING, TRANSITIONS
from fma_ray.scheduling.state.load_accounts import LoadAccounts
from fma_ray.scheduling.state.memory_accounts import MemoryAccounts
from fma_ray.scheduling.state.model_record import LoadTrend, ModelRecord
from fma_ray.scheduling.state.portion_index import PortionIndex

_EVENT_KINDS = {
    EngineState.WAKING: EventKind.WAKE,
    EngineState.DRAINING: EventKind.DRAIN,
    EngineState.REOPENING: EventKind.REOPEN,
    EngineState.SLEEPING: EventKind.SLEEP,
    EngineState.STOPPING: EventKind.STOP,
}


class Transition(NamedTuple):
    """A decision to have an engine wake, drain, reopen its gate, sleep or stop."""

    engine: EngineRecord
    to: EngineState
    reason: str
    budget: Budget | None = None  # Set if the engine is evicted for this budget.
    memory: SleeperMemory | None = None  # What a first sleep is estimated to hold.
    then: AfterDrain = AfterDrain.GIVE_UP  # What a sleep or a stop does about requests in flight.
    successor: PendingActivation | None = None  # The activation for which it sleeps.
    swap_follows: bool = False  # It keeps its device memory, because `successor` swaps in at once.


class EngineRecordTable(KeyedRecords[EngineRecord]):
    """The engines, by id. `ClusterState.remove_engine` takes one out, with all that it held."""

    def __init__(
        self,
        changes: ChangeSet,
        index: PortionIndex,
        activations: ActivationQueues,
        memory: MemoryAccounts,
        load: LoadAccounts,
        engine_ids: Iterator[str],
    ) -> None:
        super().__init__()
        self._changes = changes
        self._index = index
        self._activations = activations
        self._memory = memory
        self._load = load
        self._engine_ids = engine_ids
        self.oversized: dict[EngineRecord, None] = {}  # The engines that have an excess.

    # Orders to launchers

    def activate(self, activation: PendingActivation, reason: str) -> EngineRecord:
        """Take the activation out of its queues, and wake or start the engine that is returned."""
        self._activations.dequeue(activation.owner)
        if engine := activation.engine:
            self._activations.dequeue(engine)
            self.begin(Transition(engine, EngineState.WAKING, reason))
        else:
            engine = self._start(activation, reason)
        engine.pinned = activation.trigger is Trigger.PIN
        activation.model.trend = LoadTrend.STEADY  # A further replica needs a trend of its own.
        return engine

    def begin(self, transition: Transition) -> None:
        """Put the engine into its new state, and order the operation that goes with it."""
        engine, launcher = transition.engine, transition.engine.launcher
        drain = _drain_for(transition, self._changes.now_s)
        self.enter(engine, transition.to)
        kind = EventKind.EVICT if transition.budget else _EVENT_KINDS[transition.to]
        self._changes.log(engine, kind, transition.reason, transition.budget)
        match transition.to:
            case EngineState.WAKING:
                self._changes.emit(actions.Wake(launcher, engine.id))
            case EngineState.REOPENING:
                self._changes.emit(actions.ReopenGate(launcher, engine.id))
            case EngineState.DRAINING:
                self._changes.emit(actions.CloseGate(launcher, engine.id, tickets=drain.tickets))
            case EngineState.SLEEPING:
                engine.paused_for = transition.successor
                engine.swap_for = transition.successor if transition.swap_follows else None
                engine.is_first_sleep = not engine.has_slept
                self._memory.record(engine, transition.memory or engine.memory, slept=True)
                tier = engine.memory.image.tier if engine.memory.image else Tier.HOST
                self._changes.emit(
                    actions.Sleep(launcher, engine.id, drain, tier, transition.swap_follows)
                )
            case _:
                self._changes.emit(actions.Stop(launcher, engine.id, drain=drain))

    def stop_unknown(self, launcher: str, engine_id: str, drain: Drain) -> None:
        """Order a launcher to stop an engine that has no record here. No record is made for it."""
        self._changes.emit(actions.Stop(launcher, engine_id, drain=drain))

    # What is wanted of an engine

    def set_target_state(self, engine: EngineRecord, state: EngineState, reason: str) -> None:
        """Have the engine put to sleep or stopped, once its requests have ended."""
        # A stop without a target is an eviction, which a late request may yet call off.
        if not (engine.target and engine.target.state is EngineState.STOPPING):
            engine.target = TargetState(state, reason)
            engine.pinned = False
        if state is EngineState.STOPPING and engine.state is EngineState.STARTING:
            self.begin(Transition(engine, EngineState.STOPPING, reason))
        self._changes.mark(engine)
        if engine.group:  # Other models may be waiting to swap into it.
            self._changes.mark_models_queued_on(engine.portions)

    def stop_for_bridge(self, engine: EngineRecord, reason: str) -> None:
        """Have the engine stopped within a limit, because Kubernetes takes its GPU back."""
        engine.provider_gone = True
        self.set_target_state(engine, EngineState.STOPPING, reason)

    def clear_target_state(self, engine: EngineRecord) -> None:
        engine.target = None
        self._changes.mark(engine)

    def retire(self, engine: EngineRecord, reason: str) -> None:
        """Have an engine stopped because its model has changed or gone.

        One that is bound to a requester runs on as it was started, until it is released.
        """
        engine.retired = True
        reservations = engine.model.reservations.values()
        if not any(r.bound and r.engine_id == engine.id and not r.released for r in reservations):
            self.set_target_state(engine, EngineState.STOPPING, reason)
        self._changes.mark(engine)

    def record_excess(self, engine: EngineRecord, excess_bytes: int) -> None:
        """Record what the engine holds of each of its portions beyond the present plan."""
        if excess_bytes == engine.excess_bytes:
            return
        engine.excess_bytes = excess_bytes
        if excess_bytes:
            self.oversized[engine] = None
        else:
            del self.oversized[engine]
        self._changes.mark(engine)

    def replace(self, engine: EngineRecord, reason: str) -> None:
        """Have an engine stopped for its excess, once its requests have ended."""
        engine.replaced = True
        self.set_target_state(engine, EngineState.STOPPING, reason)

    def pin(self, engine: EngineRecord) -> None:
        """Keep the engine awake for replicas.min."""
        engine.pinned = True
        self._changes.mark(engine)
        for portion in engine.portions:
            self._index.refresh(portion, self._changes.now_s)
        self._changes.mark_models_queued_on(engine.portions)

    def unpin(self, engine: EngineRecord) -> None:
        engine.pinned = False
        self._changes.mark(engine)

    def keep_awake(self, engine: EngineRecord) -> None:
        """Let the engine serve after its start, even if it was started only to be put to sleep."""
        engine.prewarm = None
        self._changes.mark(engine)

    def make_standby(self, engine: EngineRecord) -> None:
        """Have a starting engine go to sleep after its start, as nobody waits for it any more."""
        engine.prewarm = Trigger.STANDBY
        self._changes.mark(engine)

    def reassign(self, engine: EngineRecord, model: ModelRecord) -> None:
        """Make the engine one of another model's."""
        self._changes.mark(engine)
        engine.model.engines.remove(engine)
        engine.model = model
        model.engines.append(engine)
        self._changes.changed_engines[engine.id] = None
        self._changes.mark(engine)

    # What launchers report

    def adopt(
        self, found: DiscoveredEngine, model: ModelRecord, portions: tuple[DevicePortion, ...]
    ) -> EngineRecord:
        """Add a record for an engine that was already running."""
        now_s = self._changes.now_s
        engine = EngineRecord(
            id=found.engine,
            model=model,
            portions=portions,
            share=found.share,
            # The policy says nothing about an engine of another revision.
            can_sleep=model.policy.can_sleep or found.revision != model.policy.revision,
            state=found.state,
            since_s=now_s,
            used_at_s=now_s,
            counted_at_s=now_s,
            in_flight=found.paused,
            paused_since_s=now_s,
            unticketed_requests=None,
        )
        self._add(engine)
        slept = found.has_slept or found.state is EngineState.ASLEEP
        self._memory.record(engine, found.memory, slept=slept)
        return engine

    def record_ready(self, engine: EngineRecord, start: StartKind) -> None:
        """Record that the engine's gate is open, after a start, a wake or a cancelled drain."""
        now_s = self._changes.now_s
        if engine.state is not EngineState.REOPENING:
            engine.ready_at_s = now_s
            self._load.record_resume(engine)
            engine.start = start
            engine.start_s = now_s - engine.since_s
            if engine.swap and not engine.swap.kept:
                engine.model.history.record_load(engine.start_s)
            else:
                engine.model.history.record_cost(
                    engine.state, engine.start_s, is_typical=engine.can_sleep
                )
        if engine.state is EngineState.STARTING:
            engine.started_at_s = now_s
        if engine.prewarm is Trigger.STANDBY:
            engine.model.history.standby_at_s = now_s
        engine.shortfall = engine.swap = None
        engine.tickets = engine.tickets_arrived = 0
        self.enter(engine, EngineState.AWAKE)
        if engine.reservation and engine.pinned:
            engine.reservation.served = True

    def put_in_service(self, engine: EngineRecord) -> None:
        """Record that an engine which has just become ready stays awake for requests."""
        engine.used_at_s = self._changes.now_s
        self.keep_awake(engine)

    def record_asleep(self, engine: EngineRecord) -> None:
        """Record that the engine sleeps. A command still waits for its paused requests to end."""
        self.enter(engine, EngineState.ASLEEP)
        engine.prewarm = None
        engine.pinned = False
        engine.tickets = 0
        if not (engine.terminating or (engine.paused and engine.commands)):
            engine.target = None

    def record_incomplete_drain(self, engine: EngineRecord, stats: EngineStats) -> None:
        """Record that a sleep or a stop has found a request in flight, and left it running."""
        self._load.record_stats(engine, stats)
        reason = "a request has just arrived, or cannot be paused yet"
        self._changes.log(engine, EventKind.DRAIN, reason)
        if engine.state is EngineState.SLEEPING and engine.is_first_sleep:
            self._memory.revert_first_sleep(engine)
        self.enter(engine, EngineState.DRAINING)

    def record_failed_sleep(self, engine: EngineRecord) -> None:
        """Record that the engine's image could not be made. Its gate stays closed."""
        self._memory.revert_first_sleep(engine)
        self.enter(engine, EngineState.DRAINING)

    def log_failure(self, engine: EngineRecord, error: FmaError) -> None:
        self._changes.log(engine, EventKind.FAIL, error.message)

    def log_restart(self, engine: EngineRecord, reason: str) -> None:
        self._changes.log(engine, EventKind.STOP, reason)

    def detach(self, engine: EngineRecord) -> None:
        """Take the engine off its model, its node and its devices."""
        del self._records[engine.id]
        self._changes.changed_engines[engine.id] = None
        self.oversized.pop(engine, None)
        engine.model.engines.remove(engine)
        self._memory.end_move(engine)
        self._memory.uncharge(engine)
        for portion in engine.portions:
            portion.engines.remove(engine)
            portion.device.possible_sleepers -= engine.can_sleep
            portion.resident_engines = [e for e in portion.resident_engines if e is not engine]
            if portion.device.switching is engine:
                portion.device.switching = None
            if portion.device.starting is engine:
                portion.device.starting = None
            for neighbour in portion.device.engines:
                if neighbour.shortfall:  # Its wake is worth trying again at once.
                    neighbour.shortfall = neighbour.shortfall._replace(is_current=False)
        self._changes.mark(engine)

    def _start(self, activation: PendingActivation, reason: str) -> EngineRecord:
        reservation = activation.reservation
        engine = EngineRecord(
            id=reservation.engine_id if reservation else next(self._engine_ids),
            model=activation.model,
            portions=activation.portions,
            share=activation.share,
            can_sleep=activation.model.policy.can_sleep,
            state=EngineState.STARTING,
            since_s=self._changes.now_s,
            used_at_s=self._changes.now_s,
            reservation=reservation,
            prewarm=activation.trigger if activation.trigger in PREWARMING else None,
        )
        if reservation:
            reservation.engine = engine
        self._add(engine)
        self._changes.log(engine, EventKind.START, reason)
        self._changes.emit(
            actions.Start(
                launcher=engine.launcher,
                engine=engine.id,
                model=engine.model.name,
                devices=engine.devices,
                share=engine.share,
            )
        )
        return engine

    def _add(self, engine: EngineRecord) -> None:
        self._records[engine.id] = engine
        engine.model.engines.append(engine)
        for portion in engine.portions:
            portion.engines.append(engine)
            portion.device.possible_sleepers += engine.can_sleep
        self._update_devices(engine)

    def enter(self, engine: EngineRecord, state: EngineState) -> None:
        """Record the engine's new state, and order nothing."""
        assert state in TRANSITIONS[engine.state], (engine.state, state)
        self._load.count_work(engine)
        self._load.count_switch(engine)
        engine.state = state
        engine.profiled = False
        engine.swap_for = None
        engine.since_s = self._changes.now_s
        self._update_devices(engine)

    def _update_devices(self, engine: EngineRecord) -> None:
        """Make the engine's portions and devices agree with its state."""
        is_resident = engine.state is not EngineState.ASLEEP
        for portion in engine.portions:
            if (engine in portion.resident_engines) != is_resident:
                resident = [e for e in portion.engines if e.state is not EngineState.ASLEEP]
                portion.resident_engines = resident
            _update_operation(portion.device, engine)
        self._changes.changed_engines[engine.id] = None
        self._changes.mark(engine)


def _update_operation(device: DeviceRecord, engine: EngineRecord) -> None:
    if engine.state is EngineState.STARTING:
        device.starting = engine
    elif device.starting is engine:
        if engine.state is EngineState.AWAKE:  # Otherwise its start is being cancelled.
            device.starting = None
    elif engine.state in SWITCHING:
        device.switching = engine
    elif device.switching is engine:
        device.switching = None


def _drain_for(transition: Transition, now_s: float) -> Drain:
    """Return the drain of a sleep or a stop. It waits only for requests that are on their way."""
    engine = transition.engine
    if engine.state not in (EngineState.AWAKE, EngineState.DRAINING):
        return Drain()
    grace_s = max(0.0, engine.last_ticket_s + TICKET_GRACE_S - now_s) if engine.tickets else 0.0
    return Drain(tickets=engine.tickets, grace_s=grace_s, then=transition.then)
