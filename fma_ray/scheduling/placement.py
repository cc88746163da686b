"""Where a model should wake or start: wherever its first token is expected soonest."""

from collections.abc import Iterator
from itertools import islice

from fma_ray.protocol.engine import EngineState
from fma_ray.protocol.shares import DeviceCapacity, DeviceGroup
from fma_ray.scheduling import estimates, eviction, turns
from fma_ray.scheduling.history import timeless
from fma_ray.scheduling.ranking import Ranking
from fma_ray.scheduling.settings import SleeperLimits
from fma_ray.scheduling.state import FIRM, SPARE, Demand, Engine, Model, Purpose, Slot

# A start is weighed for only this many slots of each shape, however large the cluster.
_CANDIDATES = 4
_DOWNLOAD_BYTES_PER_S = 2e8
_FAILED_HERE_S = 1e6


class Placement:
    def __init__(self, limits: SleeperLimits) -> None:
        self._limits = limits
        self._ranked: dict[DeviceGroup, Ranking[Slot]] = {}
        self._ranking_of: dict[Slot, Ranking[Slot]] = {}
        self._tightest: dict[DeviceGroup, Ranking[Slot]] = {}  # By what claims leave of them.
        self.keep_launchers_whole = False  # For the sake of models that need several devices.
        self.by_launcher: dict[str, list[Slot]] = {}

    @property
    def shapes(self) -> list[DeviceGroup]:
        return [shape for shape, slots in self._ranked.items() if slots]

    @property
    def cards_ever_seen(self) -> list[DeviceCapacity]:
        return [shape.capacity for shape in self._ranked]

    def add(self, launcher: str, slots: list[Slot]) -> None:
        self.by_launcher[launcher] = slots
        owned = (slot for slot in slots if not slot.borrowed)  # Only these are ours to choose.
        self._ranking_of |= {s: self._ranked.setdefault(s.shape, Ranking()) for s in owned}

    def remove(self, launcher: str) -> None:
        for slot in self.by_launcher.pop(launcher):
            if not slot.borrowed:
                self._ranking_of.pop(slot).discard(slot)
                self._tightest[slot.shape].discard(slot)

    def rank(self, slot: Slot, now_s: float) -> None:
        """Call whenever the slot has changed."""
        if slot.borrowed:
            return
        usable_bytes, unclaimed = slot.capacity.usable_bytes, slot.unclaimed
        busy = (e for e in slot.holders if e.state is not EngineState.AWAKE or e.load(now_s))
        key = (
            1 - unclaimed / usable_bytes,
            len(slot.demands),
            len(slot.device.engines) > self._limits.sleepers_per_device,
            sum(engine.share_bytes for engine in busy) / usable_bytes,
            timeless(estimates.heat(slot.engines, now_s), now_s),
            len(slot.engines),
        )
        ranking = self._ranking_of[slot]
        if (ranking.key_of(slot) or (None,))[0] != key[0]:
            tightest, in_host = self._tightest.setdefault(slot.shape, Ranking()), _in_host(slot)
            for peer in slot.peers:
                tightest.set(peer, (peer.unclaimed, in_host))
        ranking.set(slot, key)

    def best(self, model: Model, purpose: Purpose, now_s: float) -> Demand | None:
        """Return a demand that is in no queue yet."""
        hot = [] if purpose in SPARE else list(self._hot(model, purpose, now_s))
        costs = {demand: self.cost_s(demand, now_s) for demand in hot}
        start_s = model.history.cost_s[EngineState.STARTING]
        worth_a_start = purpose is Purpose.REQUEST and min(costs.values(), default=0) > start_s
        if (worth_a_start or purpose is Purpose.RESERVATION or not hot) and model.may_start(now_s):
            costs |= {d: self.cost_s(d, now_s) for d in self._warm(model, purpose, now_s)}
        if (
            purpose is Purpose.RESERVATION
        ):  # Packed, so that whole devices stay free for the others.
            order = {d: (*self._packing(d), d.engine is None, costs[d]) for d in costs}
            return min(order, key=order.__getitem__, default=None)
        return min(costs, key=costs.__getitem__, default=None)

    def for_new_reservation(self, model: Model, now_s: float) -> Demand | None:
        found = self._warm(model, Purpose.RESERVATION, now_s)
        return min(found, key=lambda d: (*self._packing(d), self.cost_s(d, now_s)), default=None)

    def may_pin(self, engine: Engine, now_s: float) -> bool:
        """Not where a claim would waste room. Another engine then takes over, elsewhere."""
        model = engine.model
        if any(slot.borrowed or slot.unclaimed < engine.share_bytes for slot in engine.slots):
            return False
        here = self._packing(Demand(model, Purpose.RESERVATION, engine.slots, engine, now_s))
        others = self._warm(model, Purpose.RESERVATION, now_s) if model.may_start(now_s) else ()
        return all(here <= self._packing(other) for other in others)

    def cost_s(self, demand: Demand, now_s: float) -> float:
        model, engine = demand.model, demand.engine
        if engine and engine.state is EngineState.STARTING:
            return max(0.0, engine.since_s + model.history.cost_s[EngineState.STARTING] - now_s)
        cost_s = estimates.wait_s(demand, now_s) + demand.arrival_s
        cost_s += estimates.harm_s(demand, now_s)
        if engine:
            return cost_s
        # A sleeper that loses its place will have to start again.
        if not all(eviction.has_room(slot, model, self._limits, now_s) for slot in demand.slots):
            cost_s += demand.arrival_s
        launcher = demand.launcher
        if demand.purpose in FIRM and not model.has_files_on(launcher):
            to_come = 0.5 if model.fetching.get(launcher) else 1.0
            cost_s += to_come * (demand.arrival_s + model.weight_bytes / _DOWNLOAD_BYTES_PER_S)
        if model.policy.launcher_config != demand.slots[0].group:
            cost_s += demand.arrival_s * bool(model.policy.launcher_config)
        # A device on which starts fail stays empty, and so would always look the best.
        return cost_s + _FAILED_HERE_S * _failed_on(demand)

    def _hot(self, model: Model, purpose: Purpose, now_s: float) -> Iterator[Demand]:
        for engine in model.engines:
            if engine.lasting and not (engine.active or engine.pinned):
                demand = Demand(model, purpose, engine.slots, engine, now_s)
                if all(self._usable(slot, demand, now_s) for slot in engine.slots):
                    yield demand

    def _warm(self, model: Model, purpose: Purpose, now_s: float) -> Iterator[Demand]:
        share = model.policy.share
        for shape, ranking in self._ranked.items():
            if not (ranking and shape.holds(share, model.weight_bytes)):
                continue
            # A firm demand looks on until it finds room; claims sort last, so that is rarely far.
            looked_at = iter(ranking) if purpose in FIRM else islice(ranking, 2 * _CANDIDATES)
            found = filter(None, (self._around(s, model, purpose, now_s) for s in looked_at))
            enough = 1 if purpose in SPARE else _CANDIDATES  # Nobody waits for a spare.
            enough += len(model.failure.failed_on) if model.failure else 0
            yield from islice(found, enough)
            if purpose is Purpose.RESERVATION:
                tight = self._tightest[shape].starting_at((shape.capacity.share_bytes(share),))
                found = filter(None, (self._around(s, model, purpose, now_s) for s in tight))
                yield from islice(found, enough)
        for launcher in [*model.fetching, *reversed(model.fetched)][: 2 * (purpose in FIRM)]:
            owned = (slot for slot in self.by_launcher[launcher] if not slot.borrowed)
            slots = [slot for slot in owned if slot.shape.holds(share, model.weight_bytes)]
            first = min(slots, key=self._key, default=None)
            if first and (demand := self._around(first, model, purpose, now_s)):
                yield demand

    def _around(self, slot: Slot, model: Model, purpose: Purpose, now_s: float) -> Demand | None:
        """A new engine on `slot`, and on the best of its peers if it needs several."""
        demand = Demand(model, purpose, (slot,), None, now_s)
        if not self._usable(slot, demand, now_s):
            return None
        if more := model.policy.share.devices - 1:
            peers = [s for s in slot.peers if s is not slot and self._usable(s, demand, now_s)]
            if len(peers) < more:
                return None
            chosen = [slot, *sorted(peers, key=self._key)[:more]]
            demand.slots = tuple(peer for peer in slot.peers if peer in chosen)
        return demand

    def _usable(self, slot: Slot, demand: Demand, now_s: float) -> bool:
        model, purpose = demand.model, demand.purpose
        in_use = slot.demands or slot.device.operating
        if slot.borrowed or (in_use and purpose not in FIRM) or slot.unclaimed < demand.share_bytes:
            return False
        one_is_enough = demand.engine is None and purpose in (Purpose.REQUEST, Purpose.COPY)
        if one_is_enough and any(engine.lasting for engine in _twins(slot, model)):
            return False
        if purpose in FIRM:
            return True
        holders = [engine for engine in slot.holders if engine is not demand.engine]
        lacking = (
            demand.share_bytes
            - slot.capacity.usable_bytes
            + sum(engine.share_bytes for engine in holders)
        )
        rivals = turns.in_the_way((e for e in holders if e.model is not model), lacking, now_s)
        if rivals is None or not all(turns.is_quiet(engine, now_s) for engine in rivals):
            return False
        if purpose is Purpose.GROWTH or eviction.has_room(slot, model, self._limits, now_s):
            return True
        return purpose is Purpose.COPY and eviction.has_worse_copy(slot, model, now_s)

    def _packing(self, demand: Demand) -> tuple[int, ...]:
        slot, launcher_config = demand.slots[0], demand.model.policy.launcher_config
        beside_itself = any(engine.pinned for engine in _twins(slot, demand.model))
        elsewhere = bool(launcher_config) and launcher_config != slot.group
        in_host = _in_host(slot) if self.keep_launchers_whole else 0
        return _failed_on(demand), elsewhere, beside_itself, slot.unclaimed, in_host

    def _key(self, slot: Slot) -> tuple[float, ...]:
        return self._ranking_of[slot].key_of(slot) or ()


def _twins(slot: Slot, model: Model) -> Iterator[Engine]:
    return (e for e in model.engines if any(own.device is slot.device for own in e.slots))


def _failed_on(demand: Demand) -> bool:
    failed = demand.model.failure.failed_on if demand.model.failure else ()
    return demand.engine is None and any(slot.device.id in failed for slot in demand.slots)


def _in_host(slot: Slot) -> int:
    return sum(peer.unclaimed for peer in slot.peers)
