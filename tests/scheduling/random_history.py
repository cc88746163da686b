"""Drives a scheduler with random events, and checks its actions against a model of the cluster.

The model keeps its own records from the actions alone, and does its own arithmetic. So a fault in
the scheduler's state cannot hide itself.
"""

import math
import random
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import NamedTuple

from fma_ray.errors import FmaError
from fma_ray.protocol.bridge import ReservationRequested
from fma_ray.protocol.engine import (
    AfterDrain,
    DrainIncomplete,
    EngineSlept,
    EngineState,
    EngineStats,
    StartKind,
)
from fma_ray.protocol.memory import SleeperMemory, Tier, WeightImage
from fma_ray.protocol.shares import DeviceCapacity, Share
from fma_ray.scheduling import ModelPolicy, Scheduler, SleeperLimits, actions, events
from tests.scheduling.world import GIB, policy


class Hardware(NamedTuple):
    node: str
    capacities: dict[str, DeviceCapacity]


LARGE = DeviceCapacity(80 * GIB, reserve=0.1, name="large")
SMALL = DeviceCapacity(40 * GIB, reserve=0.1, name="small")
LAUNCHERS = {
    "trio": Hardware("n1", dict.fromkeys(["g0", "g1", "g2"], LARGE)),
    "mixed": Hardware("n2", {"g3": LARGE, "g4": SMALL}),
    "left": Hardware("n3", {"g5": replace(LARGE, portion=0.5)}),
    "right": Hardware("n3", {"g5": replace(LARGE, portion=0.5)}),
    "borrowed": Hardware("n4", dict.fromkeys(["g6", "g7"], LARGE)),
}
DEVICES = [f"g{index}" for index in range(8)]
MODELS = "abcdefghij"
SHARES = ["1", "1", "1", "0.5", "0.3", "0.1", "1/3", "20GiB", "50GiB", "2", "2", "3"]
HOST_BUDGET_BYTES = 100
DISK_BUDGET_BYTES = 120
IMAGE_BYTES = {"a": 20, "b": 30, "c": 40, "d": 50, "e": 60, "f": 90, "g": 110}
FAULT = FmaError("engine_failed", "injected")


@dataclass(kw_only=True)
class ModelledEngine:
    launcher: str
    devices: tuple[str, ...]
    model: str
    policy: ModelPolicy
    share: Share
    host_bytes: int
    image_bytes: int
    tier: Tier = Tier.DEVICE
    next_tier: Tier = Tier.DEVICE  # It is another while its image is being made or moved.
    asleep: bool = False
    open: bool = False  # Its gate.
    has_slept: bool = False
    residue_bytes: int = 0
    in_flight: int = 0
    tickets: int = 0
    unticketed: int = 0
    profiled: bool = False
    has_started: bool = False  # It stays False if its start is cancelled.
    stats_version: int = 0
    kept: dict = field(default_factory=dict)  # Other models' images, by name and revision.

    @property
    def pausable(self):
        """The engines of i and j cannot pause, and those of h can pause only some requests."""
        return min(self.in_flight, {"h": 3, "i": 0, "j": 0}.get(self.model, self.in_flight))

    def stats(self, key):
        self.stats_version += 1
        return EngineStats(
            key,
            self.in_flight,
            self.tickets,
            self.unticketed,
            pausable=self.pausable,
            profiled=self.profiled,
            version=self.stats_version,
        )

    def image(self, tier):
        """Return its image in `tier`. One model's engines have equal weights, and share that."""
        return WeightImage(size_bytes=self.image_bytes, tier=tier, id=f"{self.model}'s")

    @property
    def images(self):
        own = {self.image(tier) for tier in (self.tier, self.next_tier) if tier is not Tier.DEVICE}
        return {*(own if self.image_bytes else ()), *self.kept.values()}

    @property
    def memory(self):
        image = self.image(self.tier) if self.image_bytes else None
        return SleeperMemory(self.residue_bytes, self.host_bytes, image=image)

    def fraction_of(self, device):
        """Return its share as a fraction of the whole device's usable memory."""
        capacity, share = LAUNCHERS[self.launcher].capacities[device], self.share
        if share.size_bytes:
            return Fraction(share.size_bytes) / (Fraction(capacity.memory_bytes) * 9 / 10)
        return share.fraction or Fraction(capacity.portion)


class ModelledWaiter(NamedTuple):
    model: str | None  # None for a command.
    since_s: float
    device_wait_s: float = 0


class CheckedCluster:
    """Sends events to a scheduler, applies its actions, and asserts that each one is safe."""

    shares = SHARES
    image_bytes = IMAGE_BYTES

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.max_sleepers = seed % 4
        self.scheduler = Scheduler(SleeperLimits(sleepers_per_device=self.max_sleepers))
        self.now_s = 0.0
        self.launchers = set()
        self.fetched = set()
        self.operations = []  # Those that are under way.
        self.waiters = {}
        self.engines = {}
        self.routes = {}
        self.policies = {}
        self.reservations = {}
        self.draining = {}  # As in the last `NodesDraining`.
        self.closing = False
        self.ever_limited = set()  # The models that have had a drain_timeout or lost a requester.

    def send(self, event):
        """Send an event, and the ticks that are then due."""
        for _ in range(1000):
            self.handle(event)
            self.check_devices()
            if self.scheduler.next_tick_s > self.now_s:
                self.check_draining_nodes()
                return self.check_waiters()
            event = events.Tick()
        raise AssertionError("A tick is always due.")

    def handle(self, event):
        for action in self.scheduler.handle(event, self.now_s):
            if isinstance(action, actions.Start | actions.Wake | actions.Swap):
                self.check_placement(action)
            self.apply(action)

    def under_way(self, *kinds):
        """Return the engines that have an operation of one of these kinds."""
        return {operation.engine for operation in self.operations if isinstance(operation, kinds)}

    def is_reserved(self, engine_id):
        # The view leaves out the id of an engine that has ended, and this has to know it.
        reservations = self.scheduler._state.reservations
        return any(reservation.engine_id == engine_id for reservation in reservations)

    def is_draining(self, launcher):
        return LAUNCHERS[launcher].node in self.draining

    # Invariants

    def check_devices(self):
        stopping = self.under_way(actions.Stop)
        starting = {key for key, engine in self.engines.items() if not engine.has_started}
        profiling = {key for key in starting if not self.engines[key].profiled}
        switching = self.under_way(actions.Sleep, actions.Wake, actions.Swap) | (
            stopping - starting
        )
        for device in DEVICES:
            here = {key: e for key, e in self.engines.items() if device in e.devices}
            residents = {key: e for key, e in here.items() if not e.asleep}
            for launcher in {engine.launcher for engine in residents.values()}:
                taken = sum(
                    e.fraction_of(device) for e in residents.values() if e.launcher == launcher
                )
                assert taken <= LAUNCHERS[launcher].capacities[device].portion, "shares do not fit"
            assert len((switching | profiling) & here.keys()) <= 1, "two operations on one device"
            assert len(starting & here.keys()) <= 1, "two starts on one device"
            allowed = self.max_sleepers if residents.keys() - stopping else self.max_sleepers + 1
            assert len(here) - len(residents) <= allowed, "too many sleepers"

    def check_draining_nodes(self):
        """Only a pinned model serves on a draining node, and only for the time that it has."""
        for model, keys in self.routes.items():
            for launcher in (self.engines[key].launcher for key in keys):
                if self.is_draining(launcher):
                    assert self.policies[model].min_replicas, "it serves on a draining node"
                    assert self.now_s < self.draining[LAUNCHERS[launcher].node]
                    assert not self.closing
                    assert launcher != "borrowed"

    def check_placement(self, action):
        """A draining node only finishes requests. A closing cluster starts none but for them."""
        if self.is_draining(action.launcher):
            assert isinstance(action, actions.Wake), "placed on a draining node"
            assert self.engines[action.engine].in_flight, "woken on a draining node"
        elif self.closing and isinstance(action, actions.Start):
            is_awaited = any(waiter.model == action.model for waiter in self.waiters.values())
            assert is_awaited or self.is_reserved(action.engine), "started in a closing cluster"

    def check_waiters(self):
        """An overdue request waits only for work that is already under way."""
        for waiter in self.waiters.values():
            if waiter.model and self.now_s > self.may_wait_until_s(waiter):
                draining = (e for e in self.engines.values() if e.in_flight and not e.open)
                assert self.operations or any(draining) or self.has_just_woken(), (
                    f"{waiter.model} is overdue, and nothing moves"
                )

    def may_wait_until_s(self, waiter):
        return waiter.since_s + waiter.device_wait_s + self.policies[waiter.model].max_wait_s

    def has_just_woken(self):
        """Return whether a busy engine may be in its shortest time slice."""
        return self.scheduler.next_tick_s < math.inf and any(
            e.in_flight and e.open for e in self.engines.values()
        )

    def check_residue(self, devices):
        for device in devices:
            capacities = (LAUNCHERS[name].capacities.get(device) for name in self.launchers)
            reserve = sum(capacity.reserve_bytes for capacity in capacities if capacity)
            sleepers = (e for e in self.engines.values() if device in e.devices and e.asleep)
            evictable = [e for e in sleepers if not e.in_flight]
            assert sum(e.residue_bytes for e in evictable) <= reserve, "residue beyond the reserve"

    def check_node_of(self, launcher):
        node = LAUNCHERS[launcher].node
        here = [e for e in self.engines.values() if LAUNCHERS[e.launcher].node == node]
        images = {image for engine in here for image in engine.images}
        sizes = {tier: sum(i.size_bytes for i in images if i.tier is tier) for tier in Tier}
        process_bytes = sum(engine.host_bytes for engine in here if engine.has_slept)
        assert process_bytes + sizes[Tier.HOST] <= HOST_BUDGET_BYTES, "over host_memory"
        assert sizes[Tier.DISK] <= DISK_BUDGET_BYTES, "over the disk's budget"

    # Actions

    def apply(self, action):
        match action:
            case actions.PublishRoutes(model=model, engines=engines):
                self.routes[model] = engines
                unreserved = [key for key in engines if not self.is_reserved(key)]
                assert len(unreserved) <= self.policies.get(model, policy()).max_replicas
                assert all(self.engines[key].open for key in engines)
            case actions.Admit():
                self.apply_admit(action)
            case actions.ConfirmCommand(waiter=waiter) | actions.Reject(waiter=waiter):
                del self.waiters[waiter]
            case actions.CloseGate():  # It has no outcome.
                self.engines[action.engine].open = False
            case _ if isinstance(action, actions.Operation):
                assert action.launcher in self.launchers
                self.apply_operation(action)
                self.operations.append(action)

    def apply_admit(self, action):
        engine, model = self.engines[action.engine], self.waiters.pop(action.waiter).model
        assert (engine.model, engine.open) == (model, True)
        is_current = engine.policy.revision == self.policies[model].revision
        assert is_current or self.is_reserved(action.engine)
        engine.tickets += 1
        engine.in_flight += 1

    def apply_operation(self, action):
        if isinstance(action, actions.Fetch):
            self.fetched.add((action.launcher, action.model, self.policies[action.model].revision))
            return
        if isinstance(action, actions.Start | actions.Wake) and action.launcher == "borrowed":
            bound = [reservation.engine for reservation in self.reservations.values()]
            assert action.engine in bound, "awake on a GPU that no requester holds"
        engine = self.engines.get(action.engine)
        match action:
            case actions.Start():
                self.apply_start(action)
            case actions.Wake():
                assert engine.asleep
                assert action.engine not in self.under_way(actions.MoveImage)
                engine.asleep = False
                self.check_residue(engine.devices)
            case actions.MoveImage():
                assert engine.asleep
                assert engine.tier != action.tier
                engine.next_tier = action.tier
                self.check_node_of(engine.launcher)
            case actions.Sleep():
                engine.open = False
                if not engine.has_slept:
                    engine.has_slept = True
                    engine.next_tier = action.tier
                    self.check_node_of(engine.launcher)
            case actions.Stop():
                assert not (engine.asleep and engine.in_flight), "paused requests are lost"
                engine.open = False
        if isinstance(action, actions.Sleep | actions.Stop) and engine.in_flight:
            then = action.drain.then
            may_cut = engine.model in self.ever_limited or action.launcher == "borrowed"
            assert then is not AfterDrain.CUT_OFF or may_cut, "cut off without a drain_timeout"
            assert then is not AfterDrain.PAUSE or action.launcher != "borrowed"

    def apply_start(self, action):
        current = self.policies[action.model]
        assert (action.launcher, action.model, current.revision) in self.fetched
        capacities = LAUNCHERS[action.launcher].capacities
        assert len({capacities[device] for device in action.devices}) == 1
        assert action.share == current.share_on(capacities[action.devices[0]])
        assert len(set(action.devices)) == action.share.devices
        image_bytes = self.image_bytes.get(action.model, 0)
        self.engines[action.engine] = ModelledEngine(
            launcher=action.launcher,
            devices=action.devices,
            model=action.model,
            policy=current,
            share=action.share,
            host_bytes=self.random.randrange(15 if image_bytes else 60),
            image_bytes=image_bytes,
        )
        self.check_residue(action.devices)


class RandomHistory(CheckedCluster):
    """Makes up what clients, administrators, requester Pods and launchers do."""

    def __init__(self, seed):
        super().__init__(seed)
        self.steps = 0
        self.configure(MODELS)
        for launcher in LAUNCHERS:
            self.add_or_remove(launcher)
        self.send(events.InitialSyncDone())
        self.send(events.ReservationsListed(frozenset()))

    def step(self):
        """Let up to a second pass, and have one thing happen."""
        self.steps += 1
        self.now_s += self.random.random()
        self.send(events.Tick())
        steps = self.possible_steps()
        weights = {step: weight for step, weight, is_possible in steps if is_possible}
        [step] = self.random.choices(list(weights), list(weights.values()))
        step()

    def possible_steps(self):
        """Return each step with its weight, and what it needs to be possible."""
        return [
            (self.request, 20, True),
            (self.command, 2, True),
            (self.cancel_request, 2, self.waiting_requests()),
            (self.end_requests, 20, self.busy_engines()),
            (self.leave_while_paused, 1, self.paused_engines()),
            (self.end_profiling, 10, self.under_way(actions.Start) & self.engines.keys()),
            (self.finish_operation, 45, self.operations),
            (self.fail_operation, 1, self.operations),
            (self.crash_engine, 1, self.engines),
            (self.toggle_launcher, 0.5, True),
            (self.drain_node, 0.7, True),
            (self.undrain_nodes, 2, self.draining or self.closing),
            (self.cordon, 0.5, True),
            (self.change_model, 1, True),
            (self.remove_model, 0.3, True),
            (self.reserve, 1.5, self.reservable_models()),
            (self.bind, 5, self.reservations),
            (self.release, 1.5, self.reservations),
        ]

    def settle(self):
        """Release every reservation, and let all requests, operations and waits come to an end."""
        self.ever_limited |= {reservation.model for reservation in self.reservations.values()}
        self.reservations = {}
        self.send(events.ReservationsListed(frozenset()))
        for _ in range(2000):
            if busy := self.busy_engines():
                self.change_load(busy[0], -self.engines[busy[0]].in_flight)
            elif self.operations:
                self.finish_operation()
            elif deadlines_s := self.device_deadlines_s():
                self.now_s = min(deadlines_s)
                self.send(events.Tick())
            elif any(self.is_draining(engine.launcher) for engine in self.engines.values()):
                self.now_s += 1
                self.send(events.Tick())
            else:
                return

    def busy_engines(self):
        return [
            key for key, engine in self.engines.items() if engine.in_flight and not engine.asleep
        ]

    def paused_engines(self):
        return [key for key, engine in self.engines.items() if engine.in_flight and engine.asleep]

    def waiting_requests(self):
        return [key for key, waiter in self.waiters.items() if waiter.model]

    def device_deadlines_s(self):
        deadlines_s = (waiter.since_s + waiter.device_wait_s for waiter in self.waiters.values())
        return [deadline_s for deadline_s in deadlines_s if deadline_s > self.now_s]

    # Clients and administrators

    def request(self):
        choose = self.random.choice
        model, waiter = choose(MODELS), str(self.steps)
        if self.routes.get(model):  # The gateway sends it straight to an engine.
            return self.change_load(choose(self.routes[model]), choose([1, 4]))
        device_wait_s = choose([0, 0, 10])
        self.waiters[waiter] = ModelledWaiter(model, self.now_s, device_wait_s)
        return self.send(events.ModelRequested(waiter, model, device_wait_s=device_wait_s))

    def cancel_request(self):
        waiter = self.random.choice(self.waiting_requests())
        del self.waiters[waiter]
        self.send(events.RequestCancelled(waiter))

    def end_requests(self):
        key = self.random.choice(self.busy_engines())
        self.change_load(key, -self.random.choice([1, self.engines[key].in_flight]))

    def leave_while_paused(self):
        self.change_load(self.random.choice(self.paused_engines()), -1)

    def command(self):
        waiter = str(self.steps)
        target = self.random.choice([EngineState.ASLEEP, EngineState.STOPPING])
        self.waiters[waiter] = ModelledWaiter(None, self.now_s)
        self.send(events.AdminCommand(waiter, self.random.choice(MODELS), target))

    def change_model(self):
        self.configure([self.random.choice(MODELS)])

    def remove_model(self):
        self.policies.pop(self.random.choice(MODELS), None)
        self.configure([])

    def configure(self, changed_models):
        for model in changed_models:
            self.policies[model] = self.new_policy(model)
            if self.policies[model].drain_timeout_s:
                self.ever_limited.add(model)
        self.send(events.ModelsConfigured(self.policies))

    def new_policy(self, model):
        choose = self.random.choice
        gpu = choose(self.shares)
        [min_replicas] = self.random.choices([0, 1, 2], weights=[12, 1, 1])
        return policy(
            gpu,
            revision=gpu + choose("xy"),
            min_replicas=min_replicas,
            max_replicas=max(min_replicas, choose([1, 1, 3])),
            requests_per_replica=2,
            preload=choose([False, True]),
            idle_sleep_s=choose([None, 10]),
            max_wait_s=choose([0, 5, 30]),
            max_queue=5,
            drain_timeout_s=choose([5, None, None, None]),
            priority=choose([0, 0, 1]),
            sleeps_on_disk=choose([False, False, True]),
            strict_lru=choose([False, True]),
            shares_engine=True,
        )

    # Requester Pods

    def reservable_models(self):
        return list(self.policies)

    def reserve(self):
        key, model = str(self.steps), self.random.choice(self.reservable_models())
        needs_several = self.policies[model].share.devices > 1
        choices = [(), ("g6", "g7")] if needs_several else [(), ("g6",), ("g7",)]
        self.reservations[key] = ReservationRequested(key, model, self.random.choice(choices))
        self.send(self.reservations[key])

    def cordon(self):
        cordoned = frozenset(self.random.sample(list(LAUNCHERS), self.random.choice([0, 2])))
        self.send(events.LaunchersCordoned(cordoned))
        for view in self.scheduler.queries.reservations():
            wanted = self.reservations.get(view.id)
            if wanted and not (wanted.engine or wanted.devices):
                assert view.launcher not in cordoned

    def bind(self):
        """Accept the engine that the scheduler has proposed for a reservation, if it has."""
        key = self.random.choice(list(self.reservations))
        [view] = [view for view in self.scheduler.queries.reservations() if view.id == key]
        if view.engine and not self.reservations[key].engine:
            self.reservations[key] = replace(self.reservations[key], engine=view.engine)
            self.send(self.reservations[key])

    def release(self):
        released = self.reservations.pop(self.random.choice(list(self.reservations)))
        self.ever_limited.add(released.model)
        self.send(events.ReservationsListed(frozenset(self.reservations)))

    # Launchers

    def toggle_launcher(self):
        self.add_or_remove(self.random.choice(list(LAUNCHERS)))

    def drain_node(self):
        node = self.random.choice(list(LAUNCHERS.values())).node
        self.draining.setdefault(node, self.now_s + self.random.choice([5, 60]))
        self.closing |= self.random.random() < 0.2
        self.send(events.NodesDraining(self.draining, self.closing))

    def undrain_nodes(self):
        self.draining, self.closing = {}, False
        self.send(events.NodesDraining({}))

    def add_or_remove(self, launcher):
        if launcher in self.launchers:
            self.launchers.remove(launcher)
            self.operations = [op for op in self.operations if op.launcher != launcher]
            self.engines = {key: e for key, e in self.engines.items() if e.launcher != launcher}
            return self.send(events.LauncherLost(launcher))
        self.launchers.add(launcher)
        return self.send(
            events.LauncherJoined(
                launcher=launcher,
                node=LAUNCHERS[launcher].node,
                capacities=LAUNCHERS[launcher].capacities,
                host_budget_bytes=HOST_BUDGET_BYTES,
                disk_budget_bytes=DISK_BUDGET_BYTES,
                borrowed=launcher == "borrowed",
            )
        )

    def end_profiling(self):
        key = self.random.choice(sorted(self.under_way(actions.Start) & self.engines.keys()))
        self.engines[key].profiled = True
        self.change_load(key, 0)

    def take_operation(self):
        return self.operations.pop(self.random.randrange(len(self.operations)))

    def fail_operation(self):
        operation = self.take_operation()
        if isinstance(operation, actions.Fetch):
            return self.send(events.FetchFinished(operation.launcher, operation.model, FAULT))
        return self.end_engine(operation.engine, FAULT)

    def finish_operation(self):
        self.finish(self.take_operation())

    def finish(self, operation):
        if isinstance(operation, actions.Fetch):
            group = self.group_of(operation.model, self.policies.get(operation.model))
            return self.send(events.FetchFinished(operation.launcher, operation.model, group=group))
        key, engine = operation.engine, self.engines.get(operation.engine)
        if engine and self.is_drain_incomplete(operation, engine):
            engine.has_slept = engine.tier is not Tier.DEVICE or engine.residue_bytes > 0
            engine.next_tier = Tier.DEVICE
            return self.send(DrainIncomplete(key, engine.stats(key)))
        if engine is None or isinstance(operation, actions.Stop):
            return self.end_engine(key, None)
        if engine.next_tier is Tier.DISK and self.random.random() < 0.1:
            engine.next_tier = Tier.DEVICE
            engine.has_slept = engine.asleep
            return self.send(events.ImageStoreFailed(key, "injected"))
        if engine.next_tier is not Tier.DEVICE:
            engine.tier = engine.next_tier
            engine.next_tier = Tier.DEVICE
        if isinstance(operation, actions.MoveImage):
            return self.send(events.ImageMoved(key, engine.memory))
        if isinstance(operation, actions.Sleep):
            engine.asleep = True
            engine.residue_bytes = self.random.randrange(3 * GIB)
            if operation.drain.then is not AfterDrain.PAUSE:
                engine.in_flight = 0
            return self.send(EngineSlept(key, engine.memory, engine.stats(key)))
        engine.open = key not in self.under_way(actions.Stop)
        engine.has_started |= engine.open
        engine.tickets = 0
        group = self.group_of(engine.model, engine.policy)
        return self.send(events.EngineReady(key, StartKind.WARM, engine.memory, group))

    def group_of(self, model, policy):
        return None

    def is_drain_incomplete(self, operation, engine):
        """Return whether a sleep or a stop meets a request that it may neither pause nor end."""
        if not isinstance(operation, actions.Sleep | actions.Stop):
            return False
        if operation.drain.then is AfterDrain.CUT_OFF:
            return False
        if self.random.random() < 0.05:  # A request has just arrived.
            engine.in_flight += 1
            engine.unticketed += 1
        pausable = engine.pausable if operation.drain.then is AfterDrain.PAUSE else 0
        return engine.in_flight > pausable

    def crash_engine(self):
        self.end_engine(self.random.choice(list(self.engines)), FAULT)

    def end_engine(self, key, error):
        self.engines.pop(key, None)
        if self.is_reserved(key):  # Its id may be used again, so no late outcome may follow.
            self.operations = [op for op in self.operations if getattr(op, "engine", None) != key]
        self.send(events.EngineExited(key, error))

    def change_load(self, key, by):
        engine = self.engines[key]
        engine.in_flight += by
        engine.unticketed += max(0, by)
        self.send(engine.stats(key))
