"""Random histories, checked against hosts that keep their own books from the actions alone."""

import random

import pytest

from fma_ray.errors import FmaError
from fma_ray.scheduling import actions, events
from fma_ray.scheduling.lifecycle import Phase
from fma_ray.scheduling.scheduler import Scheduler

HOSTS = {
    "pair": ("n1", (events.Hold("g0", 1, 10), events.Hold("g1", 1, 10))),
    "left": ("n2", (events.Hold("g2", 0.5, 5),)),
    "right": ("n2", (events.Hold("g2", 0.5, 5),)),
}
FAULT = FmaError("engine_failed", "injected")


class Cluster:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.limit = seed % 4
        self.core = Scheduler(self.limit)
        self.now_s = 0.0
        self.up, self.waiting, self.fetched = set(), set(), set()
        self.running = []  # Operations under way.
        self.engines = {}  # To its host, device and model.
        self.asleep, self.routes = set(), {}

    def send(self, event):
        self.now_s += self.random.random()
        for action in self.core.handle(event, self.now_s):
            self.take(action)
        for device in ("g0", "g1", "g2"):
            here = {e: host for e, (host, on, _) in self.engines.items() if on == device}
            hosts = [host for engine, host in here.items() if engine not in self.asleep]
            assert len(hosts) == len(set(hosts)), "two engines hold one share"
            sleepers = len(here) - len(hosts)
            assert sleepers <= self.limit or not any(map(self.has_memory, here))
            busy = {getattr(op, "engine", None) for op in self.running} & here.keys()
            assert len(busy) <= 1, "two operations on one device"

    def has_memory(self, engine):
        leaving = [op.engine for op in self.running if isinstance(op, actions.Stop)]
        return engine not in self.asleep and engine not in leaving

    def take(self, action):
        match action:
            case actions.Publish(model, engine):
                self.routes[model] = engine
            case actions.Grant(waiter, engine):
                assert self.routes[self.engines[engine][2]] == engine
                assert engine not in self.asleep
                self.waiting.remove(waiter)
            case actions.Confirm(waiter) | actions.Refuse(waiter):
                self.waiting.remove(waiter)
            case actions.Start(host, engine, model, device):
                assert (host, model) in self.fetched
                assert model not in [known for _, _, known in self.engines.values()]
                self.engines[engine] = (host, device, model)
            case actions.Wake(_, engine):
                self.asleep.remove(engine)
            case actions.Sleep(_, engine) | actions.Stop(_, engine):
                assert engine not in self.routes.values()
        if isinstance(action, actions.Operation):
            assert action.host in self.up
            self.running.append(action)

    def finish(self, fail=False):
        op = self.running.pop(self.random.randrange(len(self.running)))
        if isinstance(op, actions.Fetch):
            self.fetched.add((op.host, op.model))
            self.send(events.Fetched(op.host, op.model, FAULT if fail else None))
        elif fail or isinstance(op, actions.Stop) or op.engine not in self.engines:
            self.end(op.engine, FAULT if fail else None)
        elif isinstance(op, actions.Sleep):
            self.asleep.add(op.engine)
            self.send(events.Slept(op.engine, self.random.randrange(6)))
        else:
            self.send(events.Awoke(op.engine, "warm"))

    def end(self, engine, error):
        self.engines.pop(engine, None)
        self.send(events.Ended(engine, error))

    def toggle(self, host):
        self.up ^= {host}
        if host in self.up:
            return self.send(events.HostJoined(host, *HOSTS[host]))
        self.running = [op for op in self.running if op.host != host]
        self.engines = {e: where for e, where in self.engines.items() if where[0] != host}
        return self.send(events.HostLost(host))

    def step(self, waiter):
        roll, model = self.random.random(), self.random.choice("abcdefghij")
        if roll < 0.3:
            self.waiting.add(waiter)
            self.send(events.Requested(waiter, model))
        elif roll < 0.36:
            self.waiting.add(f"order {waiter}")
            goal = self.random.choice([Phase.ASLEEP, Phase.ASLEEP, Phase.STOPPING])
            self.send(events.Ordered(f"order {waiter}", model, goal))
        elif roll < 0.39 and (requests := sorted(w for w in self.waiting if w.isdigit())):
            self.waiting.remove(leaver := self.random.choice(requests))
            self.send(events.Cancelled(leaver))
        elif 0.39 <= roll < 0.4:
            self.toggle(self.random.choice(list(HOSTS)))
        elif 0.4 <= roll < 0.41 and self.engines:
            self.end(self.random.choice(list(self.engines)), FAULT)
        elif self.running:
            self.finish(fail=roll > 0.97)


@pytest.mark.parametrize("seed", range(60))
def test_the_invariants_hold_and_every_waiter_is_answered_exactly_once(seed):
    cluster = Cluster(seed)
    for host in HOSTS:
        cluster.toggle(host)
    for number in range(800):
        cluster.step(str(number))
    for _ in range(200):
        if cluster.running:
            cluster.finish()
    assert cluster.running == []
    assert cluster.waiting == set()
    assert cluster.core.engines.keys() == cluster.engines.keys()
