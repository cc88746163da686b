"""Estimates how long an activation would wait on its portions, and what it would cost others.

Placement compares places by these figures, and a full queue's Retry-After comes from them.
"""

import math

from fma_ray.protocol.engine import EngineState
from fma_ray.scheduling.policy import pausing, preemption
from fma_ray.scheduling.state import (
    PREEMPTING,
    DevicePortion,
    EngineRecord,
    PendingActivation,
    Trigger,
)
from fma_ray.scheduling.state.history import RECENT_S
from fma_ray.scheduling.state.lifecycle import ACTIVATING, DEACTIVATING


def wait_s(activation: PendingActivation, now_s: float) -> float:
    """Estimate the time until the activation could begin. It need not be in the queues yet."""
    return max(_wait_on_s(portion, activation, now_s) for portion in activation.portions)


def preemption_cost_s(activation: PendingActivation, now_s: float) -> float:
    """Estimate the waiting time that the activation would cause for the other models there."""
    history = activation.model.history
    stay_s = activation.duration_s + history.request_s + history.cost_s[EngineState.SLEEPING]
    cost_s = _restarts_s(activation, now_s)
    for engine in dict.fromkeys(e for p in activation.portions for e in p.engines):
        is_swapped = activation.is_swap and engine is activation.engine
        if engine.prewarm is Trigger.STANDBY and not is_swapped:
            cost_s += engine.model.history.cost_s[EngineState.STARTING] * preemption.NEARLY_STARTED
        elif engine.model is not activation.model:
            cost_s += _delay_for_s(engine, activation, stay_s, now_s)
    return cost_s


def _restarts_s(activation: PendingActivation, now_s: float) -> float:
    """Estimate the time of the starts that its victims will need, because they cannot sleep."""
    stopped: dict[EngineRecord, None] = {}
    for portion in activation.portions:
        residents = portion.resident_engines
        if all(engine.can_sleep or engine is activation.engine for engine in residents):
            continue
        lacking_bytes = activation.share_bytes - portion.free_bytes
        victims = preemption.select_victims_for(activation, residents, lacking_bytes, now_s) or []
        stopped |= {victim: None for victim in victims if not (victim.can_sleep or victim.target)}
    total_s = 0.0
    for engine in stopped:
        history = engine.model.history
        rate = history.requests_per_s(now_s) + history.least_requests_per_s(now_s)
        total_s += min(1, rate * RECENT_S) * engine.model.return_s  # If it is soon asked for again.
    return total_s


def _delay_for_s(
    neighbour: EngineRecord, activation: PendingActivation, stay_s: float, now_s: float
) -> float:
    """Estimate how much the activation's stay delays a neighbour's present and coming requests."""
    theirs = neighbour.model.history
    # Those that come during the stay wait for half of it on average, or else start an engine.
    each_s = min(stay_s / 2, theirs.cluster.cost_s[EngineState.STARTING])
    coming_s = theirs.requests_per_s(now_s) * stay_s * each_s
    load = neighbour.load(now_s) + neighbour.paused
    if not load and neighbour.state is EngineState.ASLEEP:
        # They wait only if the devices of the model's other engines are taken too.
        return coming_s * theirs.cluster.contention ** (len(neighbour.model.engines) - 1)
    if not (load and pausing.may_pause(neighbour)):
        return coming_s
    # The two take turns until one has finished, which delays the requests of both.
    shared_s = min(activation.model.history.request_s, theirs.request_s)
    return coming_s + load * (activation.duration_s + shared_s) + shared_s


def is_contested(activation: PendingActivation, now_s: float) -> bool:
    """Return whether the activation's portions have a queue, an operation or a busy engine."""
    return any(
        portion.activations
        or portion.device.operating
        or any(engine.load(now_s) for engine in portion.resident_engines)
        for portion in activation.portions
    )


def _wait_on_s(portion: DevicePortion, activation: PendingActivation, now_s: float) -> float:
    """Add up the activations ahead, the operation under way, and the victims' drains and sleeps."""
    ahead = _queued_ahead(portion, activation, now_s)
    own = activation.engine
    is_swap = activation.is_swap
    if own and own.state is EngineState.DRAINING and not (ahead or own.target or is_swap):
        return 0.0  # Its gate only has to be reopened.
    total_s = sum(other.duration_s for other in ahead)
    residents = [
        engine
        for engine in portion.resident_engines
        if engine.prewarm is not Trigger.STANDBY or (is_swap and engine is own)
    ]
    free_bytes = portion.capacity.usable_bytes - sum(engine.share_bytes for engine in residents)
    wanted_bytes = activation.share_bytes + sum(other.share_bytes for other in ahead)
    victims = preemption.select_victims_for(activation, residents, wanted_bytes - free_bytes, now_s)
    if victims is None:  # It cannot be awake beside those ahead, so they must also come and go.
        victims = [engine for engine in residents if not engine.pinned]
        total_s += sum(_serve_and_sleep_s(other, now_s) for other in ahead)
    elif own:
        total_s += sum(_serve_and_sleep_s(other, now_s) for other in ahead if other.engine is own)
    blocking = portion.device.blocking(activation, victims)
    if blocking and (blocking is own or blocking.prewarm is not Trigger.STANDBY):
        total_s += _operation_left_s(blocking, now_s)  # Another standby's start would be stopped.
    preemptor = ahead[0] if ahead else activation
    leaving_s = [_until_drained_s(victim, preemptor, now_s) for victim in victims]
    if own and is_swap:
        leaving_s.append(_until_swappable_s(own, now_s))
    total_s += max(leaving_s, default=0.0)
    return total_s + sum(
        victim.model.history.cost_s[EngineState.SLEEPING]
        for victim in victims
        if victim.state not in (EngineState.SLEEPING, EngineState.STOPPING)
    )


def _queued_ahead(
    portion: DevicePortion, activation: PendingActivation, now_s: float
) -> list[PendingActivation]:
    if not portion.activations:
        return []
    position = preemption.queue_position(activation, now_s)
    # A model may have two activations for one engine.
    by_model = {
        other.model: other
        for other in portion.activations
        if other.model is not activation.model
        and other.trigger in PREEMPTING
        and not other.downloading
        and preemption.queue_position(other, now_s) <= position
    }
    ahead = list(by_model.values())
    # Swaps into another awake engine are not in its way, if there is room beside that engine.
    near = [other for other in ahead if other.engine is activation.engine or not other.has_its_room]
    needed_bytes = sum(each.share_bytes for each in (activation, *near) if not each.has_its_room)
    return near if needed_bytes <= portion.free_bytes else ahead


def _operation_left_s(engine: EngineRecord, now_s: float) -> float:
    """Estimate what is left of the engine's operation."""
    history = engine.model.history
    is_loading = engine.swap is not None and engine.swap.kept is None
    expected_s = history.load_s if is_loading else history.cost_s.get(engine.state, 0.0)
    # A late operation may be stuck. If it is 5 s late, it is expected to need 5 s more.
    return abs(expected_s - (now_s - engine.since_s))


def _serve_and_sleep_s(activation: PendingActivation, now_s: float) -> float:
    model = activation.model
    serve_s = _longest_request_s(model.history.request_s, len(model.waiters))
    return serve_s + model.history.cost_s[EngineState.SLEEPING]


def _until_drained_s(victim: EngineRecord, preemptor: PendingActivation, now_s: float) -> float:
    load = len(victim.model.waiters) if victim.state in ACTIVATING else victim.load(now_s)
    if not load:
        return 0.0
    drain_s = _longest_request_s(victim.model.history.request_s, load)
    until_paused_s = max(0.0, pausing.pause_at_s(victim, preemptor, now_s) - now_s)
    if victim.state in DEACTIVATING:
        return min(until_paused_s, max(drain_s, now_s - victim.since_s))
    # It may fall idle before its time slice ends, so only half of what is left of that counts.
    slice_left_s = max(0.0, preemption.preempt_at_s(victim, preemptor, now_s) - now_s)
    return min(until_paused_s, drain_s + slice_left_s / 2)


def _until_swappable_s(engine: EngineRecord, now_s: float) -> float:
    """Estimate the time until the engine's requests have finished, which no pause can shorten."""
    load = engine.load(now_s) or engine.paused
    if not load:
        return 0.0
    usual_s = _longest_request_s(engine.model.history.request_s, load)
    # A request that has run for longer than usual is expected to need as long again.
    has_run_s = now_s - engine.arrival_at_s if math.isfinite(engine.arrival_at_s) else 0.0
    return max(usual_s, has_run_s)


def _longest_request_s(mean_s: float, requests: int) -> float:
    """Estimate the duration of the longest of some requests that run side by side."""
    return mean_s * (1 + math.log(max(1, requests)) / 2)
