"""A plan, and how engines leave in it: within the budgets, and one operation to a device."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from fma_ray.protocol.engine import EngineState
from fma_ray.protocol.memory import SleeperMemory
from fma_ray.scheduling import eviction, images
from fma_ray.scheduling.settings import SleeperLimits
from fma_ray.scheduling.state import Demand, Device, Engine, Node, Slot


class Move(NamedTuple):
    engine: Engine
    to: EngineState
    why: str
    budget: str = ""  # That it is evicted for.
    memory: SleeperMemory | None = None  # What a first sleep is foreseen to hold.


@dataclass
class Plan:
    moves: list[Move] = field(default_factory=list)
    transfers: list[images.Transfer] = field(default_factory=list)
    met: list[Demand] = field(default_factory=list)  # Start or wake these now.
    dropped: list[Demand] = field(default_factory=list)  # Not firm, and somebody is in the way.
    waiting: dict[Demand, str] = field(default_factory=dict)
    review_at_s: float = math.inf
    short_of_host_memory: bool = False


class Draft:
    """A plan in the making."""

    def __init__(self, limits: SleeperLimits, now_s: float) -> None:
        self.plan = Plan()
        self.leaving: set[Engine] = set()
        self.staying: set[Engine] = set()
        self._taken: set[Device] = set()  # By this plan's operations, and those that wait for one.
        self._limits, self._now_s = limits, now_s

    def put_away(self, engine: Engine, why: str, successor: Demand | None = None) -> None:
        if engine in self.leaving:
            return
        self.leaving.add(engine)
        if engine.state in (EngineState.SLEEPING, EngineState.STOPPING):
            return
        busy = engine.load(self._now_s) > 0
        if busy and engine.state is EngineState.DRAINING:
            cut_off_s = engine.since_s + engine.model.policy.drain_timeout_s
            self.review_at(cut_off_s)
            busy = self._now_s < cut_off_s
        moved = not busy and self._release(engine, why, successor)
        if engine.state is EngineState.AWAKE and not moved:
            self.plan.moves.append(Move(engine, EngineState.DRAINING, why))

    def stop_at_once(self, engine: Engine, why: str) -> None:
        """For a start that is called off, which already has its devices."""
        if engine not in self.leaving:
            self.leaving.add(engine)
            self.plan.moves.append(Move(engine, EngineState.STOPPING, why))

    def reopen(self, engine: Engine, why: str) -> None:
        self.leaving.add(engine)  # Dealt with.
        self.staying.add(engine)
        self.plan.moves.append(Move(engine, EngineState.REOPENING, why))

    def keep_budgets(self, slots: list[Slot]) -> None:
        """Measurements can put a device or a node over its budget when nothing else moves."""
        idle = [s for s in slots if not (s.device.operating or s.device in self._taken)]
        settled = (slot for slot in idle if not slot.demands)
        over = eviction.from_devices(settled, self._limits, self._now_s)
        nodes = dict.fromkeys(slot.node for slot in slots)
        for node in nodes:
            over = over or self._over_host_budget(node) or eviction.from_disk(node, self._now_s)
        if over:
            self.evict(over)
        elif not (self.plan.moves or self.plan.short_of_host_memory):
            self.plan.transfers += filter(None, (images.rebalance(n, self._now_s) for n in nodes))

    def evict(self, over: eviction.Eviction) -> None:
        if over.to_disk:
            self.plan.transfers.append(images.Transfer(over.engine, over.to_disk, over.why))
        elif over.budget == eviction.HOST and over.engine.transfer:
            pass  # The end of that makes room, or shows who has to go.
        elif over.engine.state is EngineState.ASLEEP and self.take(over.engine.slots):
            self.plan.moves.append(Move(over.engine, EngineState.STOPPING, over.why, over.budget))

    def take(self, slots: tuple[Slot, ...]) -> bool:
        """Even on failure they are held from later steps, or two might never be free at once."""
        devices = [slot.device for slot in slots]
        free = not any(device.operating or device in self._taken for device in devices)
        self._taken.update(devices)
        return free

    def review_at(self, at_s: float) -> None:
        if at_s > self._now_s:
            self.plan.review_at_s = min(self.plan.review_at_s, at_s)

    def _release(self, engine: Engine, why: str, successor: Demand | None) -> bool:
        """Sleep or stop an engine that has no requests. Return whether that has begun."""
        move = Move(engine, EngineState.SLEEPING if engine.lasting else EngineState.STOPPING, why)
        if engine.lasting:
            waking, over = successor.engine if successor else None, None
            if not engine.has_slept:  # Later sleeps add nothing on the host or the disk.
                memory = images.for_first_sleep(engine, self._first_sleeps(), self._now_s)
                move = move._replace(memory=memory)
                over = self._over_host_budget(engine.node, move)
            over = over or eviction.from_devices(
                engine.slots,
                self._limits,
                self._now_s,
                sleeping=engine,
                waking=waking,
                incoming=successor is not None,
            )
            if over and over.engine is not engine:
                self.evict(over)
                return False
            if over:  # A sleep would be wasted on it.
                move = Move(engine, EngineState.STOPPING, f"{why}; {over.why}", over.budget)
        if taken := self.take(engine.slots):
            self.plan.moves.append(move)
        return taken

    def _first_sleeps(self, *more: Move) -> list[SleeperMemory]:
        return [move.memory for move in (*self.plan.moves, *more) if move.memory]

    def _over_host_budget(self, node: Node, sleep: Move | None = None) -> eviction.Eviction | None:
        if sleep:
            over = eviction.from_node(node, self._now_s, sleep.engine, self._first_sleeps(sleep))
        else:
            over = eviction.from_node(node, self._now_s, None, self._first_sleeps())
        self.plan.short_of_host_memory |= over is not None
        return over
