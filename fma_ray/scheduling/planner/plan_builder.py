"""A plan for some portions, and the builder that keeps it safe while steps are added.

The device planner says which engines should leave. The builder works out how each one can: after
its drain or with its requests paused, within the sleepers' budgets, and with one operation at a
time on each device.
"""

import math
from dataclasses import dataclass, field

from fma_ray.protocol.engine import AfterDrain, EngineState
from fma_ray.protocol.memory import SleeperMemory
from fma_ray.scheduling import settings
from fma_ray.scheduling.actions import Budget
from fma_ray.scheduling.policy import eviction, kept_images, tiers
from fma_ray.scheduling.policy.eviction import Eviction
from fma_ray.scheduling.settings import SleeperLimits
from fma_ray.scheduling.state import (
    DevicePortion,
    DeviceRecord,
    EngineRecord,
    NodeRecord,
    Obstacle,
    PendingActivation,
)
from fma_ray.scheduling.state.engine_record_table import Transition


@dataclass
class DevicePlan:
    """The steps to take on some portions at this moment. Later steps come from later plans."""

    transitions: list[Transition] = field(default_factory=list)
    image_moves: list[tiers.ImageMove] = field(default_factory=list)
    image_drops: dict[Eviction, None] = field(default_factory=dict)
    handovers: list[EngineRecord] = field(default_factory=list)  # These outlive their models.
    replacements: dict[EngineRecord, str] = field(default_factory=dict)  # With the reasons.
    ready: list[PendingActivation] = field(default_factory=list)  # These start, wake or swap.
    dropped: list[PendingActivation] = field(default_factory=list)  # Opportunistic, and blocked.
    waiting: dict[PendingActivation, Obstacle] = field(default_factory=dict)
    review_at_s: float = math.inf  # When to plan again, if no event comes first.
    short_of_host_memory: bool = False


class PlanBuilder:
    """Collects a `DevicePlan`."""

    def __init__(self, limits: SleeperLimits, now_s: float) -> None:
        self.plan = DevicePlan()
        self.decided: set[EngineRecord] = set()  # Each engine is deactivated or reopened once.
        self.reopening: set[EngineRecord] = set()  # The decided engines that are reopened.
        self._taken_devices: set[DeviceRecord] = set()
        self._limits = limits
        self._now_s = now_s

    def deactivate(
        self, engine: EngineRecord, reason: str, successor: PendingActivation | None = None
    ) -> None:
        """Add the engine's next step towards leaving its devices, for `successor` if it has one.

        An engine without requests sleeps or stops, if its devices and the budgets allow that at
        this moment. Otherwise its gate is closed, and a later plan takes it further.
        """
        if engine in self.decided:
            return
        self.decided.add(engine)
        if engine.state in (EngineState.SLEEPING, EngineState.STOPPING):
            return
        then = self._drain_outcome(engine)
        has_left = then is not None and self._sleep_or_stop(engine, reason, successor, then)
        if engine.state is EngineState.AWAKE and not has_left:
            self.plan.transitions.append(Transition(engine, EngineState.DRAINING, reason))

    def prepare_swap(self, swap: PendingActivation, reason: str) -> None:
        """Deactivate an engine that is all that is in the way of a swap into it.

        Its device memory is then only overwritten, which is faster than freeing and taking it.
        """
        engine = swap.engine
        assert engine is not None
        then = self._drain_outcome(engine)
        is_up = engine.state in (EngineState.AWAKE, EngineState.DRAINING)
        # Its first sleep is a real one, because that makes its image.
        if then is None or engine in self.decided or not (is_up and engine.has_slept):
            return self.deactivate(engine, reason, swap)
        self.decided.add(engine)
        sleep = Transition(
            engine, EngineState.SLEEPING, reason, then=then, successor=swap, swap_follows=True
        )
        if not self._add_operation(sleep) and engine.state is EngineState.AWAKE:
            self.plan.transitions.append(Transition(engine, EngineState.DRAINING, reason))
        return None

    def pause(self, engine: EngineRecord, reason: str, successor: PendingActivation) -> None:
        """Add a sleep that pauses the engine's requests, if that can begin at this moment."""
        has_step = any(transition.engine is engine for transition in self.plan.transitions)
        if not has_step and self._sleep(engine, reason, successor, AfterDrain.PAUSE):
            self.decided.add(engine)

    def abort_start(self, engine: EngineRecord, reason: str) -> None:
        """Stop a starting engine. Its start already holds the devices, so this need not wait."""
        if engine not in self.decided:
            self.decided.add(engine)
            self.plan.transitions.append(Transition(engine, EngineState.STOPPING, reason))

    def reopen(self, engine: EngineRecord, reason: str) -> None:
        """Cancel the engine's drain."""
        self.decided.add(engine)
        self.reopening.add(engine)
        self.plan.transitions.append(Transition(engine, EngineState.REOPENING, reason))

    def evict(self, needed: Eviction) -> None:
        """Add the eviction, if it can begin. If it cannot, a later plan finds it needed again."""
        engine = needed.engine
        if needed.kept_for:
            self.plan.image_drops[needed] = None
        elif needed.to_disk:
            self.plan.image_moves.append(tiers.ImageMove(engine, needed.to_disk, needed.reason))
        elif needed.budget is Budget.HOST_MEMORY and engine.moving_to:
            pass  # Its image is moving. A later plan evicts an engine if that frees too little.
        elif engine.state is EngineState.ASLEEP and self.take_devices(engine.portions):
            stop = Transition(engine, EngineState.STOPPING, needed.reason, needed.budget)
            self.plan.transitions.append(stop)

    def enforce_budgets(self, portions: list[DevicePortion]) -> None:
        """Evict for a budget that new measurements have broken, or else rebalance the images."""
        undisturbed = (
            portion
            for portion in portions
            if not (portion.activations or self._is_taken(portion.device))
        )
        needed = eviction.for_devices(undisturbed, self._limits, self._now_s)
        nodes = dict.fromkeys(portion.node for portion in portions)
        for node in nodes:
            needed = needed or self._for_host_memory(node) or eviction.for_disk(node, self._now_s)
        # A rebalance may look at every engine of the node, so it waits for the end of a switch.
        is_switching = any(self._is_taken(portion.device) for portion in portions)
        if needed:
            self.evict(needed)
        elif not (self.plan.transitions or self.plan.short_of_host_memory or is_switching):
            for node in nodes:
                if node.disk_bytes:
                    self._rebalance(
                        node, [e for p in portions if p.node is node for e in p.engines]
                    )

    def take_devices(self, portions: tuple[DevicePortion, ...]) -> bool:
        """Take these portions' devices for one operation. Return whether all of them were free.

        They are kept from this plan's later steps even if some were not. Otherwise an engine that
        needs several devices might never find them free at once.
        """
        devices = [portion.device for portion in portions]
        free = not any(map(self._is_taken, devices))
        self._taken_devices.update(devices)
        return free

    def review_at(self, at_s: float) -> None:
        """Have the portions planned again by `at_s`, unless that has passed."""
        if at_s > self._now_s:
            self.plan.review_at_s = min(self.plan.review_at_s, at_s)

    def _rebalance(self, node: NodeRecord, nearby: list[EngineRecord]) -> None:
        """Add the next step that brings a much used image from the disk to host memory."""
        if move := tiers.rebalance(node, nearby, self._now_s):
            self.plan.image_moves.append(move)
            return
        for engine in nearby:
            if engine.kept and engine.state is EngineState.ASLEEP and not engine.is_wanted:
                reason = f"{engine.model.name} is used far more, and needs its host memory"
                for holder, model in kept_images.displaced_by(engine, self._now_s) or ():
                    self.evict(Eviction(holder, reason, Budget.HOST_MEMORY, kept_for=model))

    def _is_taken(self, device: DeviceRecord) -> bool:
        return device.operating is not None or device in self._taken_devices

    def _drain_outcome(self, engine: EngineRecord) -> AfterDrain | None:
        """Return what a sleep or a stop may do about requests, or None while the drain goes on."""
        if engine.state is EngineState.DRAINING and engine.drain_timeout_s is not None:
            ends_s = engine.since_s + engine.drain_timeout_s
            if self._now_s >= ends_s:
                return AfterDrain.CUT_OFF
            self.review_at(ends_s)
        is_up = engine.state in (EngineState.AWAKE, EngineState.DRAINING)
        if engine.node.draining and is_up and self._now_s < engine.used_at_s + settings.LINGER_S:
            self.review_at(engine.used_at_s + settings.LINGER_S)
            return None
        return None if engine.load(self._now_s) or engine.paused else AfterDrain.GIVE_UP

    def _sleep_or_stop(
        self,
        engine: EngineRecord,
        reason: str,
        successor: PendingActivation | None,
        then: AfterDrain,
    ) -> bool:
        """Add the sleep or the stop of an engine that has drained. Return whether it can begin."""
        if engine.ends:
            return self._add_operation(Transition(engine, EngineState.STOPPING, reason, then=then))
        if not engine.can_sleep:
            reason = f"{reason}; it cannot sleep"
            return self._add_operation(Transition(engine, EngineState.STOPPING, reason, then=then))
        if engine.state is EngineState.ASLEEP:
            if engine.terminating and not engine.moving_to:
                self.plan.handovers.append(engine)
            return True
        return self._sleep(engine, reason, successor, then)

    def _sleep(
        self,
        engine: EngineRecord,
        reason: str,
        successor: PendingActivation | None,
        then: AfterDrain,
    ) -> bool:
        """Add the engine's sleep, or first an eviction. Return whether it begins to leave."""
        pausing = then is AfterDrain.PAUSE
        memory = needed = None
        if not engine.has_slept:  # Later sleeps add nothing in host memory or on the disk.
            memory = tiers.memory_after_first_sleep(engine, self._first_sleeps(), self._now_s)
            needed = self._for_host_memory(engine.node, engine, memory)
        needed = needed or eviction.for_devices(
            engine.portions,
            self._limits,
            self._now_s,
            sleeping=engine,
            waking=successor.engine if successor else None,
            incoming=successor is not None,
        )
        if needed is None:
            sleep = Transition(
                engine, EngineState.SLEEPING, reason, memory=memory, then=then, successor=successor
            )
            return self._add_operation(sleep)
        if (
            needed.engine is engine and not needed.kept_for
        ):  # It would be evicted as soon as it slept.
            if pausing:
                return False
            reason = f"{reason}; {needed.reason}"
            stop = Transition(engine, EngineState.STOPPING, reason, needed.budget, then=then)
            return self._add_operation(stop)
        self.evict(needed)
        return False

    def _add_operation(self, transition: Transition) -> bool:
        can_begin = self.take_devices(transition.engine.portions)
        if can_begin:
            self.plan.transitions.append(transition)
        return can_begin

    def _first_sleeps(self) -> list[SleeperMemory]:
        """Return the memory that this plan's first sleeps will add."""
        return [transition.memory for transition in self.plan.transitions if transition.memory]

    def _for_host_memory(
        self,
        node: NodeRecord,
        sleeping: EngineRecord | None = None,
        memory: SleeperMemory | None = None,
    ) -> Eviction | None:
        """Check host memory with this plan's first sleeps, and with that of `sleeping` if given."""
        planned = self._first_sleeps()
        if memory:
            planned.append(memory)
        needed = eviction.for_host_memory(node, self._now_s, sleeping, planned)
        if needed:
            self.plan.short_of_host_memory = True
        return needed
