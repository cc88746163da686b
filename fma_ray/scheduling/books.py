"""The scheduler's records. Each change queues the actions that it implies, and marks what it
touched, so that only that is looked at again."""

from dataclasses import replace
from itertools import count

from fma_ray.errors import FmaError
from fma_ray.protocol.engine import EngineState, StartKind
from fma_ray.protocol.memory import SleeperMemory, Tier
from fma_ray.protocol.shares import DeviceCapacity
from fma_ray.scheduling import actions
from fma_ray.scheduling.events import EXTERNAL
from fma_ray.scheduling.history import GUESSED_COSTS_S, History
from fma_ray.scheduling.images import Transfer
from fma_ray.scheduling.lifecycle import MOVES, OPERATIONS
from fma_ray.scheduling.placement import Placement
from fma_ray.scheduling.settings import ModelPolicy, SleeperLimits
from fma_ray.scheduling.state import (
    SPARE,
    TICKET_GRACE_S,
    Demand,
    Device,
    Engine,
    Goal,
    Model,
    Node,
    Purpose,
    Reservation,
    Slot,
)

_NOTES = {
    EngineState.WAKING: "wake",
    EngineState.DRAINING: "drain",
    EngineState.REOPENING: "reopen",
    EngineState.SLEEPING: "sleep",
    EngineState.STOPPING: "stop",
}


class Books:
    def __init__(self, limits: SleeperLimits, id_prefix: str) -> None:
        self.limits = limits
        self.placement = Placement(limits)
        self.models: dict[str, Model] = {}
        self.engines: dict[str, Engine] = {}
        self.waiting_for: dict[str, Model] = {}
        self.reservations: dict[str, Reservation] = {}
        self.unplaced: dict[Reservation, None] = {}
        self.devices: dict[str, Device] = {}
        self.surveyed = False
        self.reservations_known = False
        self._guests = Node(EXTERNAL)
        self._guest_slots: list[Slot] = []
        self._typical_costs_s = dict(GUESSED_COSTS_S)
        self._ids = (f"{id_prefix}{number}" for number in count(1))
        # For the event in hand:
        self.now_s = 0.0
        self.actions: list[actions.Action] = []
        self.touched_slots: dict[Slot, None] = {}
        self.touched_models: dict[Model, None] = {}

    def model(self, name: str) -> Model:
        """One that is not known counts as removed."""
        if name not in self.models:
            self.models[name] = Model(
                name, ModelPolicy(), History(self._typical_costs_s), removed=True
            )
        return self.models[name]

    def new_engine_id(self) -> str:
        return next(self._ids)

    def lent_slot(self, device_id: str, *, external: bool) -> Slot | None:
        """A launcher's slot on a borrowed device; or the one for guests, made when first needed."""
        device = self.devices.get(device_id) or Device(device_id)
        slot = next((s for s in device.slots if s.borrowed and s.external == external), None)
        if external and not slot:
            slot = Slot(
                self._guests, EXTERNAL, device, DeviceCapacity(), self._guest_slots, borrowed=True
            )
            self.devices.setdefault(device_id, device).slots.append(slot)
        return slot

    def touch(self, subject: Engine | Demand) -> None:
        self.touched_models[subject.model] = None
        for slot in subject.slots:
            self.touched_slots[slot] = None

    # Queues

    def enqueue(self, demand: Demand) -> None:
        self.dequeue(demand.owner)
        demand.owner.demand = demand
        for slot in demand.slots:
            slot.demands.append(demand)
            self.placement.rank(slot, self.now_s)
            self.touched_slots[slot] = None
        if demand.purpose is Purpose.RESERVATION:
            self.touch_neighbours(demand.slots)
        self.fetch_for(demand)

    def fetch_for(self, demand: Demand) -> None:
        """Have its host get the weights, unless that is done or under way."""
        model, launcher = demand.model, demand.launcher
        if demand.downloading and launcher not in model.fetching:
            model.fetching[launcher] = True
            self.actions.append(actions.Fetch(launcher, model.name))

    def dequeue(self, owner: Model | Reservation) -> None:
        if demand := owner.demand:
            owner.demand = None
            for slot in demand.slots:
                slot.demands.remove(demand)
                self.touched_slots[slot] = None

    def unplace(self, reservation: Reservation) -> None:
        """Take back its room and its engine, and forget it if it has been released."""
        had_place = reservation.demand or reservation.engine
        self.dequeue(reservation)
        if engine := reservation.engine:
            reservation.engine, engine.reservation, engine.pinned = None, None, False
            self.touch(engine)
        if reservation.released:
            del self.reservations[reservation.id], reservation.model.reservations[reservation.id]
            self.unplaced.pop(reservation, None)
        self.touched_models[reservation.model] = None
        if had_place:
            self.touched_models |= {other.model: None for other in self.unplaced}

    def touch_neighbours(self, slots: tuple[Slot, ...]) -> None:
        """A claim may have taken the room that other demands there were waiting for."""
        self.touched_models |= {demand.model: None for slot in slots for demand in slot.demands}

    def abandon_downloads(self, model: Model) -> None:
        for launcher in [launcher for launcher, wanted in model.fetching.items() if wanted]:
            model.fetching[launcher] = False
            self.actions.append(actions.CancelFetch(launcher, model.name))

    # Waiters

    def grant(self, waiter: str, engine: Engine, start: StartKind, *, ticket: bool) -> None:
        engine.used_at_s = self.now_s
        if ticket:
            engine.tickets += 1
            engine.last_ticket_s = self.now_s
        self.actions.append(actions.Admit(waiter, engine.id, start))

    def grant_all(self, engine: Engine, start: StartKind) -> None:
        waiters, engine.model.waiters = engine.model.waiters, {}
        for waiter, (_, ticket, _) in waiters.items():
            del self.waiting_for[waiter]
            self.grant(waiter, engine, start, ticket=ticket)

    def refuse_all(self, model: Model, error: FmaError) -> None:
        waiters, model.waiters = model.waiters, {}
        for waiter in waiters:
            del self.waiting_for[waiter]
            self.actions.append(actions.Reject(waiter, error))
        self.touched_models[model] = None

    def settle_orders(
        self, engine: Engine, goal: EngineState, error: FmaError | None = None
    ) -> None:
        """`engine` has reached `goal`. An order is done when all of its model's engines have."""
        for waiter in [waiter for waiter, wanted in engine.orders.items() if wanted is goal]:
            others = [other for other in engine.model.engines if other is not engine]
            del engine.orders[waiter]
            if error:
                for other in others:
                    other.orders.pop(waiter, None)
                self.actions.append(actions.Reject(waiter, error))
            elif not any(waiter in other.orders for other in others):
                self.actions.append(actions.ConfirmCommand(waiter))

    # Engines

    def add(self, engine: Engine) -> None:
        self.engines[engine.id] = engine
        engine.model.engines.append(engine)
        for slot in engine.slots:
            slot.engines.append(engine)
        self._hold_devices(engine)

    def start(self, demand: Demand, why: str) -> Engine:
        model, now_s = demand.model, self.now_s
        share = demand.share
        engine_id = demand.reservation.engine_id if demand.reservation else self.new_engine_id()
        engine = Engine(engine_id, model, demand.slots, share, EngineState.STARTING, now_s, now_s)
        if reservation := demand.reservation:
            reservation.engine, engine.reservation = engine, reservation
        engine.spare = demand.purpose if demand.purpose in SPARE else None
        self.add(engine)
        self.note(engine, "start", why)
        self.actions.append(
            actions.Start(engine.launcher, engine.id, model.name, engine.devices, share)
        )
        return engine

    def enter(self, engine: Engine, state: EngineState) -> None:
        assert state in MOVES[engine.state], (engine.state, state)
        engine.state, engine.since_s = state, self.now_s
        self._hold_devices(engine)

    def move(
        self,
        engine: Engine,
        to: EngineState,
        why: str,
        budget: str = "",
        memory: SleeperMemory | None = None,
    ) -> None:
        """`memory` is what a first sleep is foreseen to hold."""
        launcher, drain = engine.launcher, self._drain(engine)
        self.enter(engine, to)
        self.note(engine, "evict" if budget else _NOTES[to], why, budget)
        match to:
            case EngineState.WAKING:
                self.actions.append(actions.Wake(launcher, engine.id))
            case EngineState.REOPENING:
                self.actions.append(actions.ReopenGate(launcher, engine.id))
            case EngineState.DRAINING:
                self.actions.append(actions.CloseGate(launcher, engine.id, drain.tickets))
            case EngineState.SLEEPING:
                self.weigh(engine, memory or engine.memory, slept=True)
                tier = engine.memory.image.tier if engine.memory.image else Tier.HOST
                self.actions.append(actions.Sleep(launcher, engine.id, drain, tier))
            case _:
                self.actions.append(actions.Stop(launcher, engine.id, drain))

    def begin_transfer(self, transfer: Transfer) -> None:
        engine, image, why = transfer
        engine.transfer, engine.node.transferring = image, engine
        engine.node.charge(SleeperMemory(image=image))
        place = "the disk" if image.tier is Tier.DISK else "host memory"
        self.note(engine, "move", f"its weights go to {place}, because {why}")
        self.actions.append(actions.MoveImage(engine.launcher, engine.id, image.tier))

    def end_transfer(self, engine: Engine) -> None:
        if engine.transfer:
            engine.node.refund(SleeperMemory(image=engine.transfer))
            engine.transfer = engine.node.transferring = None
            engine.transferred_at_s = self.now_s
            self.touch(engine)

    def dismiss(self, engine: Engine, goal: EngineState, why: str) -> None:
        """Have it put to sleep or stopped, once its requests have ended."""
        if engine.lasting:
            engine.goal, engine.pinned = Goal(goal, why), False
        if goal is EngineState.STOPPING and engine.state is EngineState.STARTING:
            self.move(engine, EngineState.STOPPING, why)
        self.touch(engine)

    def retire(self, engine: Engine, why: str) -> None:
        """An engine that is bound keeps the config that it started with, until it is released."""
        engine.retired = True
        reservations = engine.model.reservations.values()
        if not any(c.bound and c.engine_id == engine.id and not c.released for c in reservations):
            self.dismiss(engine, EngineState.STOPPING, why)

    def weigh(self, engine: Engine, memory: SleeperMemory, *, slept: bool = False) -> None:
        charged = engine.has_slept or slept
        self.uncharge(engine)
        engine.memory, engine.has_slept = memory, charged
        if charged:
            engine.node.charge(memory)
        if memory.residue_bytes and not memory.leaking:
            engine.model.history.residue_bytes = memory.residue_bytes

    def reweigh(self, engine: Engine, memory: SleeperMemory) -> None:
        """For a measurement that may be older than the last move of its image."""
        self.weigh(engine, replace(memory, image=engine.memory.image))

    def uncharge(self, engine: Engine) -> None:
        if engine.has_slept:
            engine.node.refund(engine.memory)
            engine.has_slept = False

    def forget(self, engine: Engine, failed_sleep: FmaError | None = None) -> None:
        self.settle_orders(engine, EngineState.ASLEEP, failed_sleep)
        self.settle_orders(engine, EngineState.STOPPING)
        model = engine.model
        if model.demand and model.demand.engine is engine:
            self.dequeue(model)
        if reservation := engine.reservation:
            reservation.exit_reason = "its engine has ended" if reservation.served else None
            self.unplace(reservation)
        del self.engines[engine.id]
        model.engines.remove(engine)
        self.end_transfer(engine)
        self.uncharge(engine)
        for slot in engine.slots:
            slot.engines.remove(engine)
            slot.holders = [other for other in slot.holders if other is not engine]
            if slot.device.operating is engine:
                slot.device.operating = None
            for other in slot.device.engines:
                if other.shortfall:  # Its wake is worth trying again at once.
                    other.shortfall = other.shortfall._replace(is_current=False)
        self.touch(engine)

    def note(self, engine: Engine, kind: str, why: str, budget: str = "") -> None:
        name = engine.model.name
        known = actions.Budget(budget) if budget else None
        self.actions.append(
            actions.RecordEvent(
                name, engine.id, engine.devices, actions.EventKind(kind), why, known
            )
        )

    def publish(self, model: Model) -> None:
        serving = tuple(
            engine.id for engine in model.engines if engine.serving and not engine.external
        )
        if serving != model.published:
            model.published = serving
            self.actions.append(actions.PublishRoutes(model.name, serving))

    def _hold_devices(self, engine: Engine) -> None:
        for slot in engine.slots:
            if (engine in slot.holders) == (engine.state is EngineState.ASLEEP):
                slot.holders = [e for e in slot.engines if e.state is not EngineState.ASLEEP]
            if engine.state in OPERATIONS:
                slot.device.operating = engine
            elif slot.device.operating is engine:
                slot.device.operating = None
        self.touch(engine)

    def _drain(self, engine: Engine) -> actions.Drain:
        if engine.state not in (EngineState.AWAKE, EngineState.DRAINING):
            return actions.Drain()
        spent_s = self.now_s - engine.since_s if engine.state is EngineState.DRAINING else 0.0
        timeout_s = max(0.0, engine.model.policy.drain_timeout_s - spent_s)
        grace_s = max(0.0, engine.last_ticket_s + TICKET_GRACE_S - self.now_s)
        return actions.Drain(engine.tickets, grace_s if engine.tickets else 0.0, timeout_s)
