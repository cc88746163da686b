"""The rules of preemption: who goes first, which engines make room, and when.

A pending activation that lacks room is the preemptor, and the engines that must sleep for it are
its victims. An idle victim is preempted at once. A busy one first gets a time slice, so that two
busy models do not spend all their time on switching. Its gate then closes, and `pausing.py` says
when the requests that it still has are paused. `planner/device_planner.py` applies both.
"""

import math
from collections.abc import Collection, Iterable

from fma_ray.protocol.engine import EngineState
from fma_ray.scheduling.policy import pausing
from fma_ray.scheduling.state import PREEMPTING, EngineRecord, PendingActivation, Trigger
from fma_ray.scheduling.state.lifecycle import ACTIVATING, DEACTIVATING

# A time slice is this many times as long as the switch that would end it.
TIME_SLICE_FACTOR = 2.0
# An opportunistic activation displaces only an engine that has been idle for this long.
QUIET_S = 2.0
# A standby replica's start is stopped for any request, unless only this fraction of it is left.
NEARLY_STARTED = 0.2

# The classes of a queue, first to last. They are the first element of `queue_position`.
_OVERDUE = 0
_WITHIN_MAX_WAIT = 1
_OPPORTUNISTIC = 2


def queue_position(activation: PendingActivation, now_s: float) -> tuple[int, float, float]:
    """Return the activation's sort key in a portion's queue: its class, a priority and a time.

    Overdue activations go in the order in which they became overdue, whatever their priority, so
    none starves. The others go by priority, and then oldest first.
    """
    position = _own_position(activation, now_s)
    # A victim never passes the preemptor for which it was paused, or its pause would be wasted.
    victim = activation.engine
    preemptor = victim.paused_for if victim and victim.paused else None
    if preemptor is None or preemptor.owner.activation is not preemptor:
        return position
    rank, priority, at_s = _own_position(preemptor, now_s)
    return max(position, (rank, priority, math.nextafter(at_s, math.inf)))


def _own_position(activation: PendingActivation, now_s: float) -> tuple[int, float, float]:
    if activation.trigger not in PREEMPTING:
        return _OPPORTUNISTIC, 0, activation.created_s
    since_s, policy = activation.since_s, activation.model.policy
    deadline_s = since_s + policy.max_wait_s
    if now_s >= deadline_s:
        return _OVERDUE, 0, deadline_s
    return _WITHIN_MAX_WAIT, -policy.priority, since_s


def select_victims(
    residents: Iterable[EngineRecord],
    lacking_bytes: int,
    now_s: float,
    leaving: Collection[EngineRecord] = (),
) -> list[EngineRecord] | None:
    """Return the engines whose preemption frees `lacking_bytes` with the least harm.

    Return None if preempting all that are not pinned would free too little. Those in `leaving`
    are about to go anyway, and are taken first unless they have to drain.
    """
    if lacking_bytes <= 0:
        return []
    candidates = [engine for engine in residents if not engine.pinned]
    if len(candidates) > 1:  # Most devices have one resident, and ranking it would be wasted.
        candidates.sort(key=lambda engine: _victim_rank(engine, engine in leaving, now_s))
    victims = []
    for engine in candidates:
        victims.append(engine)
        lacking_bytes -= engine.share_bytes
        if lacking_bytes <= 0:
            break
    else:
        return None
    for engine in reversed(victims[:-1]):  # A large last victim may make small ones needless.
        if lacking_bytes + engine.share_bytes <= 0:
            lacking_bytes += engine.share_bytes
            victims.remove(engine)
    return victims


def select_victims_for(
    activation: PendingActivation,
    residents: list[EngineRecord],
    lacking_bytes: int,
    now_s: float,
    leaving: Collection[EngineRecord] = (),
) -> list[EngineRecord] | None:
    """Return what `select_victims` does, except that a swap's engine is a victim in any case."""
    own = activation.engine
    if own is None or not activation.is_swap or own not in residents:
        return select_victims(residents, lacking_bytes, now_s, leaving)
    others = (engine for engine in residents if engine is not own)
    victims = select_victims(others, lacking_bytes - own.share_bytes, now_s, leaving)
    return None if victims is None else [own, *victims]


def preempt_at_s(victim: EngineRecord, preemptor: PendingActivation, now_s: float) -> float:
    """Return when the victim's time slice ends and its gate closes, if it stays busy until then."""
    if _is_leaving(victim):
        return now_s
    if victim.state is EngineState.AWAKE and not victim.load(now_s):
        return now_s
    if victim.model.policy.priority < preemptor.model.policy.priority:
        return now_s
    if victim.model.policy.priority > preemptor.model.policy.priority:
        return preemptor.deadline_s
    pause_at_s = pausing.pause_at_s(victim, preemptor, now_s)
    if pausing.finish_by_s(victim, preemptor, now_s) < pause_at_s < math.inf:
        return pause_at_s  # Its requests will not finish before then, so a drain gains nothing.
    # A victim that cannot sleep pays for each turn with a start, however fast the preemptor is.
    restart_s = 0.0 if victim.can_sleep else victim.model.return_s
    leave_s = victim.model.history.cost_s[EngineState.SLEEPING]
    switch_s = leave_s + max(preemptor.duration_s, restart_s)
    # The slice begins no earlier than the preemptor's wait. A model that has long been awake often
    # falls idle within it, and then none of its requests has to wait. That lowers the p99 wait in
    # simulation.
    slice_begins_s = max(victim.ready_by_s(now_s), preemptor.since_s)
    return min(slice_begins_s + TIME_SLICE_FACTOR * switch_s, preemptor.deadline_s, pause_at_s)


def stop_standby_at_s(standby: EngineRecord, preemptor: PendingActivation) -> float:
    """Return when a standby replica's start is stopped for the preemptor, if it has not ended."""
    start_s = standby.model.history.cost_s[EngineState.STARTING]
    patience_s = min(start_s * NEARLY_STARTED, preemptor.model.policy.max_wait_s)
    nearly_started = standby.since_s + start_s < preemptor.since_s + patience_s
    return preemptor.since_s + patience_s if nearly_started else preemptor.since_s


def may_displace(
    activation: PendingActivation, victims: list[EngineRecord] | None, now_s: float
) -> bool:
    """Return whether an opportunistic activation may displace what `select_victims` returned."""
    if victims is None or not are_quiet(victims, now_s):
        return False
    # A spare engine is not worth the start that a victim which cannot sleep would then need.
    is_spare = activation.trigger in (Trigger.STANDBY, Trigger.OWN_ENGINE)
    return not is_spare or all(victim.can_sleep for victim in victims)


def are_quiet(engines: list[EngineRecord], now_s: float) -> bool:
    """Return whether all these engines have been idle for a while, or are already leaving."""
    return all(_is_quiet(engine, now_s) for engine in engines)


def _is_quiet(engine: EngineRecord, now_s: float) -> bool:
    # One that cannot sleep stays awake after its preload, but need not delay the next preload.
    is_unused = not engine.can_sleep and engine.arrival_at_s == -math.inf
    long_idle = engine.state is EngineState.AWAKE and (
        is_unused or now_s >= engine.used_at_s + QUIET_S
    )
    return (long_idle or engine.state in DEACTIVATING) and not engine.load(now_s)


def _is_leaving(engine: EngineRecord) -> bool:
    return engine.state in DEACTIVATING or bool(engine.target or engine.prewarm)


def _victim_rank(engine: EngineRecord, leaving: bool, now_s: float) -> tuple[float, ...]:
    """Return a sort key that puts first the engine whose preemption does the least harm."""
    busy = engine.load(now_s) > 0
    is_only_replica = sum(replica.serving for replica in engine.model.engines) < 2
    takes_long = engine.state in ACTIVATING or (
        pausing.is_busy(engine, now_s)
        and not (engine.pausable == engine.in_flight and pausing.may_pause(engine))
    )
    return (
        takes_long,
        not (leaving or _is_leaving(engine)),
        engine.state in ACTIVATING,
        busy,
        engine.model.policy.priority,
        is_only_replica,
        -_age_s(engine, engine.ready_at_s if busy else engine.used_at_s, now_s),
    )


def _age_s(engine: EngineRecord, since_s: float, now_s: float) -> float:
    """Return the time since `since_s`, scaled down if the engine would need a start to come back.

    So one whose start takes as long as ten switches goes first once it has idled ten times as long.
    """
    age_s = 1 + now_s - since_s  # With the extra second, the cost also decides between equals.
    if engine.can_sleep:
        return age_s
    typical_s = engine.model.history.cluster.cost_s
    switch_s = typical_s[EngineState.SLEEPING] + typical_s[EngineState.WAKING]
    restart_s = engine.model.return_s
    return age_s * switch_s / restart_s if restart_s > switch_s > 0 else age_s
