"""The scheduler: it records each event, then takes the next step on the nodes that it touched."""

from collections.abc import Iterator
from itertools import count
from typing import assert_never

from fma_ray.errors import FmaError
from fma_ray.scheduling import actions, events
from fma_ray.scheduling.failures import Failure
from fma_ray.scheduling.lifecycle import MOVES, Phase
from fma_ray.scheduling.placement import best_slot
from fma_ray.scheduling.planning import Create, Move, next_step
from fma_ray.scheduling.queues import Queues
from fma_ray.scheduling.state import Engine, Node, Slot

# How long a granted request may take to reach its engine before a drain stops waiting for it.
TICKET_GRACE_S = 2.0


class Scheduler:
    """Each model has at most one engine."""

    def __init__(self, sleeper_limit: int, id_prefix: str = "e") -> None:
        self.nodes: dict[str, Node] = {}
        self.engines: dict[str, Engine] = {}
        self.by_model: dict[str, Engine] = {}
        self.queues = Queues()
        self.failures: dict[str, Failure] = {}
        self.refused_devices: dict[tuple[str, str], str] = {}  # Host and device, to its holder.
        self._sleeper_limit = sleeper_limit
        self._ids = (f"{id_prefix}{number}" for number in count(1))
        self._hosts: dict[str, Node] = {}
        # For the event in hand:
        self._now_s = 0.0
        self._touched: dict[Node, None] = {}
        self._actions: list[actions.Action] = []

    def handle(self, event: events.Event, now_s: float) -> list[actions.Action]:
        self._now_s, self._touched, self._actions = now_s, {}, []
        self._record(event)
        for node in list(self._touched):
            self._advance(node)
        return self._actions

    def slots(self) -> Iterator[Slot]:
        return (slot for node in self.nodes.values() for slot in node.slots)

    def _record(self, event: events.Event) -> None:
        match event:
            case events.HostJoined():
                self._host_joined(event)
            case events.HostLost():
                self._host_lost(event.host)
            case events.Requested():
                self._requested(event)
            case events.Cancelled():
                self.queues.leave(event.waiter)  # A start that is under way outlives its callers.
            case events.Ordered():
                self._ordered(event)
            case events.Fetched():
                self._fetched(event)
            case events.Awoke() | events.Slept() | events.Ended():
                # An engine's exit may overtake the outcome of its last operation.
                if engine := self.engines.get(event.engine):
                    self._engine_reported(engine, event)
            case _:
                assert_never(event)

    # Hosts

    def _host_joined(self, event: events.HostJoined) -> None:
        node = self._hosts[event.host] = self.nodes.setdefault(event.node, Node(event.node))
        slots: dict[str, Slot] = {}
        for hold in event.holds:
            others = [slot for slot in self.slots() if slot.device == hold.device]
            total = round(hold.portion + sum(slot.portion for slot in others), 6)
            if total > 1 or any(slot.node is not node for slot in others):
                self.refused_devices[event.host, hold.device] = others[0].host
                continue
            slot = Slot(node, event.host, hold.device, hold.portion, hold.reserve_bytes)
            node.slots.append(slots.setdefault(hold.device, slot))
        for found in event.engines:
            if found.device in slots and found.model not in self.by_model:
                self._adopt(found, slots[found.device])
            else:
                self._actions.append(actions.Stop(event.host, found.engine))
        self._touched[node] = None

    def _adopt(self, found: events.Found, slot: Slot) -> None:
        phase = Phase.AWAKE if found.awake else Phase.ASLEEP
        engine = self._add(Engine(found.engine, found.model, slot, phase, self._now_s))
        engine.residue_bytes = found.residue_bytes
        if found.awake:
            self._actions.append(actions.Publish(engine.model, engine.id))
        self._requeue(engine.model)

    def _host_lost(self, host: str) -> None:
        if not (node := self._hosts.pop(host, None)):
            return
        lost = [slot for slot in node.slots if slot.host == host]
        node.slots = [slot for slot in node.slots if slot.host != host]
        node.fetching = {key: wanted for key, wanted in node.fetching.items() if key[0] != host}
        node.fetched = {key for key in node.fetched if key[0] != host}
        self.refused_devices = {k: v for k, v in self.refused_devices.items() if k[0] != host}
        for slot in lost:
            for engine in list(slot.engines):
                self._forget(engine)
            for demand in slot.demands:
                self._requeue(demand.model)
        if node not in self._hosts.values():
            del self.nodes[node.id]

    # Waiters

    def _requested(self, event: events.Requested) -> None:
        engine, failure = self.by_model.get(event.model), self.failures.get(event.model)
        # An engine that is about to be put away by hand takes no more.
        if engine and engine.phase is Phase.AWAKE and engine.goal is None:
            return self._grant(event.waiter, engine, "awake", ticket=not event.by_hand)
        if failure and self._now_s < failure.retry_at_s and not (event.by_hand or engine):
            return self._actions.append(actions.Refuse(event.waiter, failure.error))
        if not (demand := self.queues.demands.get(event.model)):
            failed_on = failure.failed_on if failure else ()
            if not (slot := engine.slot if engine else best_slot(self.slots(), failed_on)):
                error = FmaError("no_device", f"There is no device for {event.model} to run on.")
                return self._actions.append(actions.Refuse(event.waiter, error))
            demand = self.queues.open(event.model, slot)
            self._touched[slot.node] = None
        return self.queues.join(demand, event.waiter, ticket=not event.by_hand)

    def _ordered(self, event: events.Ordered) -> None:
        engine = self.by_model.get(event.model)
        if event.goal is Phase.STOPPING:
            self.failures.pop(event.model, None)
            if engine is None or engine.phase is Phase.STARTING:
                self._call_off_start(event.model)
        if engine is None or engine.phase is event.goal is Phase.ASLEEP:
            return self._actions.append(actions.Confirm(event.waiter))
        engine.orders[event.waiter] = event.goal
        self._touched[engine.slot.node] = None
        if engine.phase is Phase.STARTING and event.goal is Phase.STOPPING:
            self._move(engine, Phase.STOPPING)
        return None

    def _call_off_start(self, model: str) -> None:
        self._refuse_all(model, FmaError("unavailable", f"{model} was stopped."))
        for host, node in self._hosts.items():
            if node.fetching.get((host, model)):
                node.fetching[host, model] = False
                self._actions.append(actions.Abandon(host, model))

    def _requeue(self, model: str) -> None:
        for waiter, ticket in self.queues.close(model).items():
            self._requested(events.Requested(waiter, model, by_hand=not ticket))

    def _refuse_all(self, model: str, error: FmaError) -> None:
        self._actions += [actions.Refuse(waiter, error) for waiter in self.queues.close(model)]

    def _grant(self, waiter: str, engine: Engine, start: str, *, ticket: bool) -> None:
        if ticket:
            engine.tickets += 1
            engine.last_ticket_s = self._now_s
        self._actions.append(actions.Grant(waiter, engine.id, start))

    # Outcomes

    def _fetched(self, event: events.Fetched) -> None:
        node, key = self._hosts.get(event.host), (event.host, event.model)
        if node is None or key not in node.fetching:
            return
        wanted = node.fetching.pop(key)
        self._touched[node] = None
        if event.error is None:
            node.fetched.add(key)
        elif wanted and event.model not in self.by_model:
            slots = {slot for slot in node.slots if slot.host == event.host}
            self._cannot_start(event.model, event.error, slots, None)

    def _engine_reported(
        self, engine: Engine, event: events.Awoke | events.Slept | events.Ended
    ) -> None:
        self._touched[engine.slot.node] = None
        match event:
            case events.Awoke() if Phase.AWAKE in MOVES[engine.phase]:
                engine.start, engine.start_s = event.start, self._now_s - engine.since_s
                engine.tickets = 0
                self._move(engine, Phase.AWAKE)
                self.failures.pop(engine.model, None)
                for waiter, ticket in self.queues.close(engine.model).items():
                    self._grant(waiter, engine, event.start, ticket=ticket)
            case events.Slept() if Phase.ASLEEP in MOVES[engine.phase]:
                engine.residue_bytes = event.residue_bytes
                self._move(engine, Phase.ASLEEP)
                for waiter in [w for w, goal in engine.orders.items() if goal is Phase.ASLEEP]:
                    del engine.orders[waiter]
                    self._actions.append(actions.Confirm(waiter))
            case events.Ended(error=error):
                self._forget(engine, error if engine.phase is Phase.DRAINING else None)
                if error and engine.phase is Phase.STARTING:
                    # The files may be what is wrong, so the next attempt looks at them again.
                    engine.slot.node.fetched.discard((engine.slot.host, engine.model))
                    self._cannot_start(engine.model, error, {engine.slot}, engine)
                elif error and engine.phase is not Phase.STOPPING:
                    # Its waiters stay in the queue, and get a new engine.
                    self.failures[engine.model] = Failure(error, self._now_s, engine)

    def _cannot_start(
        self, model: str, error: FmaError, slots: set[Slot], engine: Engine | None
    ) -> None:
        failure = Failure(error, self._now_s, engine)
        self.failures[model] = failure.as_failed_start(slots, self.failures.get(model))
        self._refuse_all(model, error)

    # Engines

    def _advance(self, node: Node) -> None:
        for model, demand in node.queue.items():
            key = (demand.slot.host, model)
            if model not in self.by_model and key not in node.fetched and key not in node.fetching:
                node.fetching[key] = True
                self._actions.append(actions.Fetch(*key))
        steps = [(slot, next_step(slot, self._sleeper_limit)) for slot in node.slots]
        # Where hosts share a device only one step can go, and a start would hold it longest.
        taken = set()
        for slot, step in sorted(steps, key=lambda pair: isinstance(pair[1], Create)):
            if step is None or slot.device in taken:
                continue
            taken.add(slot.device)
            if isinstance(step, Move):
                self._move(step.engine, step.to)
            else:
                new = Engine(next(self._ids), step.model, slot, Phase.STARTING, self._now_s)
                self._add(new)
                self._actions.append(actions.Start(slot.host, new.id, new.model, slot.device))

    def _move(self, engine: Engine, to: Phase) -> None:
        assert to in MOVES[engine.phase], (engine.phase, to)
        host, was_awake = engine.slot.host, engine.phase is Phase.AWAKE
        engine.phase, engine.since_s = to, self._now_s
        if was_awake or to is Phase.AWAKE:
            self._actions.append(actions.Publish(engine.model, None if was_awake else engine.id))
        if to is Phase.WAKING:
            self._actions.append(actions.Wake(host, engine.id))
        elif to in (Phase.DRAINING, Phase.STOPPING):
            tickets = engine.tickets if was_awake else 0
            grace_s = max(0.0, engine.last_ticket_s + TICKET_GRACE_S - self._now_s)
            operation = actions.Sleep if to is Phase.DRAINING else actions.Stop
            self._actions.append(operation(host, engine.id, tickets, grace_s if tickets else 0.0))

    def _add(self, engine: Engine) -> Engine:
        self.engines[engine.id] = self.by_model[engine.model] = engine
        engine.slot.engines.append(engine)
        return engine

    def _forget(self, engine: Engine, failed_sleep: FmaError | None = None) -> None:
        del self.engines[engine.id], self.by_model[engine.model]
        engine.slot.engines.remove(engine)
        self._touched[engine.slot.node] = None
        if engine.phase is Phase.AWAKE:
            self._actions.append(actions.Publish(engine.model, None))
        for waiter, goal in engine.orders.items():
            error = failed_sleep if goal is Phase.ASLEEP else None
            self._actions.append(
                actions.Refuse(waiter, error) if error else actions.Confirm(waiter)
            )
