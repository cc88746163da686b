"""Random histories, checked against hosts that keep their own books from the actions alone."""

import random
from dataclasses import dataclass, replace
from fractions import Fraction

import pytest

from fma_ray.config import Config
from fma_ray.errors import FmaError
from fma_ray.protocol.bridge import ReservationRequested
from fma_ray.protocol.engine import EngineState, EngineStats
from fma_ray.protocol.memory import SleeperMemory, Tier, WeightImage
from fma_ray.protocol.shares import DeviceCapacity
from fma_ray.scheduling import Scheduler, SleeperLimits, actions, events
from fma_ray.simulation.simulator import Hardware, Simulator
from fma_ray.simulation.workload import synthetic
from tests.scheduling.world import GIB, policy

LARGE, SMALL = DeviceCapacity(80 * GIB, 1, 0.1, "large"), DeviceCapacity(40 * GIB, 1, 0.1, "small")
HOSTS = {
    "trio": ("n1", dict.fromkeys(["g0", "g1", "g2"], LARGE)),
    "mixed": ("n2", {"g3": LARGE, "g4": SMALL}),
    "left": ("n3", {"g5": replace(LARGE, portion=0.5)}),
    "right": ("n3", {"g5": replace(LARGE, portion=0.5)}),
    "lent": ("n4", dict.fromkeys(["g6", "g7"], LARGE)),
}
MODELS = "abcdefghij"
SHARES = ["1", "1", "1", "0.5", "0.3", "0.1", "1/3", "20GiB", "50GiB", "2", "2", "3"]
HOST_BUDGET, DISK_BUDGET = 100, 120
IMAGE_BYTES = {"a": 20, "b": 30, "c": 40, "d": 50, "e": 60, "f": 90, "g": 110}
FAULT = FmaError("engine_failed", "injected")


@dataclass
class Engine:
    launcher: str
    devices: tuple
    model: str
    policy: object
    host_bytes: int
    image_bytes: int
    tier: Tier = Tier.DEVICE
    next_tier: Tier = Tier.DEVICE  # While its image is being made or moved.
    asleep: bool = False
    open: bool = False
    has_slept: bool = False
    residue_bytes: int = 0
    in_flight: int = 0
    tickets: int = 0
    direct: int = 0

    def image(self, tier):
        """Engines of one model that are of one size have equal weights."""
        return WeightImage(size_bytes=self.image_bytes, tier=tier, id=f"{self.model}'s")

    @property
    def memory(self):
        image = self.image(self.tier) if self.image_bytes else None
        return SleeperMemory(self.residue_bytes, self.host_bytes, image=image)

    def part(self, device):
        """Of the whole card's usable memory, worked out here without the core's arithmetic."""
        capacity, share = HOSTS[self.launcher][1][device], self.policy.share
        if share.size_bytes:
            return Fraction(share.size_bytes) / (Fraction(capacity.memory_bytes) * 9 / 10)
        return share.fraction or Fraction(capacity.portion)


class Cluster:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.limit = seed % 4
        self.core = Scheduler(SleeperLimits(sleepers_per_device=self.limit))
        self.now_s = 0.0
        self.up, self.fetched = set(), set()
        self.waiting = {}  # To its model and since when.
        self.running = []  # Operations under way.
        self.engines, self.routes, self.policies, self.reservations = {}, {}, {}, {}
        self.configure(MODELS)
        for launcher in HOSTS:
            self.toggle(launcher)
        self.send(events.InitialSyncDone())
        self.send(events.ReservationsListed(frozenset()))

    def send(self, event):
        for _ in range(1000):
            for action in self.core.handle(event, self.now_s):
                self.take(action)
            self.check_devices()
            if self.core.next_tick_s > self.now_s:
                return self.check_waiters()
            event = events.Tick()
        raise AssertionError("A tick is always due.")

    def under_way(self, *kinds):
        return {op.engine for op in self.running if isinstance(op, kinds)}

    def check_devices(self):
        stopping = self.under_way(actions.Stop)
        changing = stopping | self.under_way(actions.Start, actions.Sleep, actions.Wake)
        for device in sorted({device for e in self.engines.values() for device in e.devices}):
            here = {key: e for key, e in self.engines.items() if device in e.devices}
            holders = {key: e for key, e in here.items() if not e.asleep}
            for launcher, (_, capacities) in HOSTS.items():
                held = sum(e.part(device) for e in holders.values() if e.launcher == launcher)
                assert not held or held <= capacities[device].portion, "shares do not fit"
            assert len(changing & here.keys()) <= 1, "two operations on one device"
            sleepers = len(here) - len(holders)
            assert sleepers <= self.limit + (not holders.keys() - stopping), "too many sleepers"

    def check_waiters(self):
        """An overdue request waits only for work that is already under way."""
        for model, since_s in self.waiting.values():
            if model and self.now_s > since_s + self.policies[model].max_wait_s:
                draining = (e for e in self.engines.values() if e.in_flight and not e.open)
                assert self.running or any(draining), f"{model} is overdue, and nothing moves"

    def check_residue(self, devices):
        for device in devices:
            capacities = (HOSTS[launcher][1].get(device) for launcher in self.up)
            reserve = sum(capacity.reserve_bytes for capacity in capacities if capacity)
            sleepers = (e for e in self.engines.values() if device in e.devices and e.asleep)
            assert sum(e.residue_bytes for e in sleepers) <= reserve, "residue beyond the reserve"

    def check_node(self, launcher):
        here = [e for e in self.engines.values() if HOSTS[e.launcher][0] == HOSTS[launcher][0]]
        images = {e.image(tier) for e in here for tier in (e.tier, e.next_tier)}
        sizes = {tier: sum(i.size_bytes for i in images if i.tier is tier) for tier in Tier}
        processes = sum(e.host_bytes for e in here if e.has_slept)
        assert processes + sizes[Tier.HOST] <= HOST_BUDGET, "over the host's budget"
        assert sizes[Tier.DISK] <= DISK_BUDGET, "over the disk's budget"

    def is_claimed(self, engine):
        return any(
            reservation.engine_id == engine for reservation in self.core.books.reservations.values()
        )

    def take(self, action):
        engine = self.engines.get(getattr(action, "engine", None))
        if isinstance(action, actions.Start | actions.Wake) and action.launcher == "lent":
            bound = [reservation.engine for reservation in self.reservations.values()]
            assert action.engine in bound, "awake on a GPU that no requester holds"
        match action:
            case actions.PublishRoutes(model, engines):
                self.routes[model] = engines
                loose = [key for key in engines if not self.is_claimed(key)]
                assert len(loose) <= self.policies.get(model, policy()).max_replicas
                assert all(self.engines[key].open for key in engines)
            case actions.Admit(waiter):
                model, _ = self.waiting.pop(waiter)
                assert (engine.model, engine.open) == (model, True)
                current = engine.policy.revision == self.policies[model].revision
                assert current or self.is_claimed(action.engine)
                engine.tickets += 1
                engine.in_flight += 1
            case actions.ConfirmCommand(waiter) | actions.Reject(waiter):
                del self.waiting[waiter]
            case actions.Start(launcher, key, model, devices):
                chosen = self.policies[model]
                assert (launcher, model, chosen.revision) in self.fetched
                assert len({HOSTS[launcher][1][device] for device in devices}) == 1
                assert len(set(devices)) == chosen.share.devices
                image_bytes = IMAGE_BYTES.get(model, 0)
                host_bytes = self.random.randrange(15 if image_bytes else 60)
                self.engines[key] = Engine(
                    launcher, devices, model, chosen, host_bytes, image_bytes
                )
                self.check_residue(devices)
            case actions.Wake():
                assert engine.asleep
                assert action.engine not in self.under_way(actions.MoveImage)
                engine.asleep = False
                self.check_residue(engine.devices)
            case actions.MoveImage(_, _, tier):
                assert (engine.asleep, engine.tier != tier) == (True, True)
                engine.next_tier = tier
                self.check_node(engine.launcher)
            case actions.CloseGate() | actions.Sleep() | actions.Stop():
                engine.open = False
        if isinstance(action, actions.Sleep) and not engine.has_slept:
            engine.has_slept, engine.next_tier = True, action.tier
            self.check_node(engine.launcher)
        if isinstance(action, actions.Fetch):
            self.fetched.add((action.launcher, action.model, self.policies[action.model].revision))
        if isinstance(action, actions.Operation) and not isinstance(action, actions.CloseGate):
            assert action.launcher in self.up
            self.running.append(action)

    def finish(self, fail=False):
        op = self.running.pop(self.random.randrange(len(self.running)))
        if isinstance(op, actions.Fetch):
            return self.send(events.FetchFinished(op.launcher, op.model, FAULT if fail else None))
        if fail or isinstance(op, actions.Stop) or not (engine := self.engines.get(op.engine)):
            return self.end(op.engine, FAULT if fail else None)
        if engine.next_tier is Tier.DISK and self.random.random() < 0.1:
            engine.next_tier, engine.has_slept = Tier.DEVICE, engine.asleep
            return self.send(events.ImageStoreFailed(op.engine, "injected"))
        if engine.next_tier is not Tier.DEVICE:
            engine.tier, engine.next_tier = engine.next_tier, Tier.DEVICE
        if isinstance(op, actions.MoveImage):
            return self.send(events.ImageMoved(op.engine, engine.memory))
        if isinstance(op, actions.Sleep):
            engine.asleep, engine.residue_bytes = True, self.random.randrange(3 * GIB)
            self.change_load(op.engine, -engine.in_flight)
            return self.send(events.EngineSlept(op.engine, engine.memory))
        engine.open, engine.tickets = op.engine not in self.under_way(actions.Stop), 0
        return self.send(events.EngineReady(op.engine, "warm", engine.memory))

    def change_load(self, key, by):
        engine = self.engines[key]
        engine.in_flight, engine.direct = engine.in_flight + by, engine.direct + max(0, by)
        reading = EngineStats(key, engine.in_flight, engine.tickets, engine.direct)
        if engine.asleep:  # Its outcome follows at once.
            return [self.take(action) for action in self.core.handle(reading, self.now_s)]
        return self.send(reading)

    def end(self, engine, error):
        self.engines.pop(engine, None)
        if self.is_claimed(engine):  # Its id may be used again.
            self.running = [op for op in self.running if getattr(op, "engine", None) != engine]
        self.send(events.EngineExited(engine, error))

    def toggle(self, launcher):
        self.up ^= {launcher}
        if launcher in self.up:
            joined = events.LauncherJoined(
                launcher, *HOSTS[launcher], (), HOST_BUDGET, launcher == "lent"
            )
            return self.send(replace(joined, disk_budget_bytes=DISK_BUDGET))
        self.running = [op for op in self.running if op.launcher != launcher]
        self.engines = {key: e for key, e in self.engines.items() if e.launcher != launcher}
        return self.send(events.LauncherLost(launcher))

    def configure(self, models):
        choose = self.random.choice
        for model in models:
            gpu, least = choose(SHARES), choose([0] * 12 + [1, 2])
            self.policies[model] = policy(
                gpu,
                revision=gpu + choose("xy"),
                min_replicas=least,
                max_replicas=max(least, choose([1, 1, 3])),
                requests_per_replica=2,
                preload=choose([False, True]),
                idle_sleep_s=choose([None, 10]),
                max_wait_s=choose([0, 5, 30]),
                max_queue=5,
                drain_timeout_s=choose([5, 120]),
                priority=choose([0, 0, 1]),
                sleeps_on_disk=choose([False, False, True]),
                strict_lru=choose([False, True]),
            )
        self.send(events.ModelsConfigured(self.policies))

    def step(self, waiter):
        choose, model = self.random.choice, self.random.choice(MODELS)
        self.now_s += self.random.random()
        self.send(events.Tick())
        busy = [key for key, engine in self.engines.items() if engine.in_flight]
        requests = [key for key, (wanted, _) in self.waiting.items() if wanted]
        weights = {"ask": 20, "order": 2, "host": 0.5, "change": 1, "remove": 0.3}
        weights |= {"claim": 1.5, "bind": 5, "release": 1.5}
        weights |= {
            "cancel": 2 * bool(requests),
            "crash": bool(self.engines),
            "done": 20 * bool(busy),
        }
        weights |= {"finish": 45 * bool(self.running), "fail": bool(self.running)}
        match self.random.choices(list(weights), list(weights.values()))[0]:
            case "ask" if self.routes.get(model):
                self.change_load(choose(self.routes[model]), choose([1, 4]))
            case "ask":
                self.waiting[waiter] = (model, self.now_s)
                self.send(events.ModelRequested(waiter, model))
            case "order":
                self.waiting[waiter] = (None, self.now_s)
                self.send(
                    events.AdminCommand(
                        waiter, model, choose([EngineState.ASLEEP, EngineState.STOPPING])
                    )
                )
            case "cancel":
                del self.waiting[leaver := choose(requests)]
                self.send(events.RequestCancelled(leaver))
            case "claim" if model in self.policies:
                several = self.policies[model].share.devices > 1
                devices = choose([(), ("g6", "g7")] if several else [(), ("g6",), ("g7",)])
                self.reservations[waiter] = ReservationRequested(waiter, model, devices)
                self.send(self.reservations[waiter])
            case "bind" if self.reservations:
                known = self.core.books.reservations[key := choose(list(self.reservations))]
                if known.demand and not known.bound:
                    self.reservations[key] = replace(self.reservations[key], engine=known.engine_id)
                    self.send(self.reservations[key])
            case "release" if self.reservations:
                del self.reservations[choose(list(self.reservations))]
                self.send(events.ReservationsListed(frozenset(self.reservations)))
            case "claim" | "bind" | "release":
                pass
            case "host":
                self.toggle(choose(list(HOSTS)))
            case "change":
                self.configure(model)
            case "remove":
                self.policies.pop(model, None)
                self.configure("")
            case "crash":
                self.end(choose(list(self.engines)), FAULT)
            case "done":
                key = choose(busy)
                self.change_load(key, -choose([1, self.engines[key].in_flight]))
            case outcome:
                self.finish(fail=outcome == "fail")

    def settle(self):
        self.reservations = {}
        self.send(events.ReservationsListed(frozenset()))
        for _ in range(2000):
            if busy := [key for key, engine in self.engines.items() if engine.in_flight]:
                self.change_load(busy[0], -self.engines[busy[0]].in_flight)
            elif self.running:
                self.finish()
            else:
                return


def run_history(seed, steps=500):
    cluster = Cluster(seed)
    for number in range(steps):
        cluster.step(str(number))
    cluster.settle()
    assert (cluster.running, cluster.waiting) == ([], {})
    assert cluster.core.books.engines.keys() == cluster.engines.keys()
    assert all(engine.open or engine.asleep for engine in cluster.engines.values())
    assert not any(e.open for e in cluster.engines.values() if e.launcher == "lent")
    assert cluster.core.books.reservations == {}
    for node in cluster.core.launchers.nodes.values():
        charged = [cluster.engines[e.id] for e in node.engines if e.has_slept]
        assert set(node.images) == {e.memory.image for e in charged if e.image_bytes}
    cluster.check_residue(f"g{index}" for index in range(8))


@pytest.mark.parametrize("seed", range(16))
def test_the_invariants_hold_and_every_waiter_is_answered_exactly_once(seed):
    run_history(seed)


@pytest.mark.slow
def test_the_same_over_many_more_histories():
    for seed in range(16, 100):
        run_history(seed)


@pytest.mark.parametrize("seed", range(8))
def test_under_any_load_a_wait_is_at_most_max_wait_and_a_turn_for_each_model(seed):
    choose, names = random.Random(seed).choice, list("abcde")
    models = {
        name: {"model": name, "preload": True, "max_wait": choose([5, 30])}
        | {"gpu": choose(["0.3", "0.5", "1", "2"]), "priority": choose([0, 1])}
        for name in names
    }
    config = Config.model_validate({"models": models, "budgets": {"spare_copies": False}})
    requests = synthetic(names, [100, 100, 10, 1, 1], 4, 300, seed)
    record = Simulator(config, Hardware(gpus=2, start_s=1)).run(
        [r._replace(duration_s=3) for r in requests]
    )
    assert len(record.served) == len(requests)
    # The operation under way; then a drain, up to three sleeps and a wake for each.
    assert all(s.wait_s <= models[s.model]["max_wait"] + 1 + 5 * (3 + 4) for s in record.served)
