"""How long a model would wait for some slots, and what it would cost the models already there."""

import math
from collections.abc import Sequence

from fma_ray.protocol.engine import EngineState
from fma_ray.scheduling import turns
from fma_ray.scheduling.lifecycle import COMING, GOING
from fma_ray.scheduling.state import FIRM, Demand, Engine, Purpose, Slot


def wait_s(demand: Demand, now_s: float) -> float:
    """Until its own start or wake could begin. `demand` need not be in the queue."""
    return max(_wait_on(slot, demand, now_s) for slot in demand.slots)


def harm_s(demand: Demand, now_s: float) -> float:
    """What the engines that now hold its slots are expected to lose by it."""
    history, total_s = demand.model.history, 0.0
    stay_s = demand.arrival_s + history.request_s(now_s) + history.cost_s[EngineState.SLEEPING]
    for engine in dict.fromkeys(engine for slot in demand.slots for engine in slot.holders):
        theirs = engine.model.history
        if engine.spare is Purpose.COPY:
            total_s += theirs.cost_s[EngineState.STARTING] * turns.NEARLY_STARTED
        elif engine.model is not demand.model:  # Requests that come meanwhile wait half the stay.
            total_s += theirs.rate(now_s) * stay_s**2 / 2
    return total_s


def is_contested(demand: Demand, now_s: float) -> bool:
    """Whether anything more than an idle engine stands between `demand` and its slots."""
    return any(
        slot.demands or slot.device.operating or any(e.load(now_s) for e in slot.holders)
        for slot in demand.slots
    )


def heat(engines: Sequence[Engine], now_s: float) -> float:
    """The recent requests of these engines, with each model's divided among its copies."""
    return sum(e.model.history.requests.at(now_s) / len(e.model.engines) for e in engines)


def _wait_on(slot: Slot, demand: Demand, now_s: float) -> float:
    place = turns.precedence(demand, now_s) if slot.demands else ()
    ahead = [
        other
        for other in slot.demands
        if other.model is not demand.model
        and other.purpose in FIRM
        and not other.downloading
        and turns.precedence(other, now_s) <= place
    ]
    own = demand.engine
    if own and own.state is EngineState.DRAINING and not (ahead or own.goal):
        return 0.0
    total_s = sum(other.arrival_s for other in ahead)
    if (operating := slot.device.operating) and operating.spare is not Purpose.COPY:
        expected_s = operating.model.history.cost_s.get(operating.state, 0.0)
        elapsed_s = now_s - operating.since_s
        total_s += max(expected_s - elapsed_s, elapsed_s - expected_s)  # A late one may be stuck.
    holders = [engine for engine in slot.holders if engine.spare is not Purpose.COPY]
    room = slot.capacity.usable_bytes - sum(engine.share_bytes for engine in holders)
    lacking = demand.share_bytes + sum(other.share_bytes for other in ahead) - room
    if (rivals := turns.in_the_way(holders, lacking, now_s)) is None:
        rivals = [engine for engine in holders if not engine.pinned]
        total_s += sum(_turn_s(other, now_s) for other in ahead)
    first = ahead[0] if ahead else demand
    total_s += max((_clearing_s(engine, first, now_s) for engine in rivals), default=0.0)
    awake = (
        engine
        for engine in rivals
        if engine.state not in (EngineState.SLEEPING, EngineState.STOPPING)
    )
    return total_s + sum(engine.model.history.cost_s[EngineState.SLEEPING] for engine in awake)


def _turn_s(demand: Demand, now_s: float) -> float:
    history = demand.model.history
    serving_s = _longest_s(history.request_s(now_s), len(demand.model.waiters))
    return serving_s + history.cost_s[EngineState.SLEEPING]


def _clearing_s(engine: Engine, rival: Demand, now_s: float) -> float:
    load = len(engine.model.waiters) if engine.state in COMING else engine.load(now_s)
    if not load:
        return 0.0
    drain_s = _longest_s(engine.model.history.request_s(now_s), load)
    if engine.state in GOING:
        return max(drain_s, now_s - engine.since_s)
    return drain_s + max(0.0, turns.gives_way_at_s(engine, rival, now_s) - now_s) / 2


def _longest_s(mean_s: float, requests: int) -> float:
    return mean_s * (1 + math.log(max(1, requests)) / 2)
