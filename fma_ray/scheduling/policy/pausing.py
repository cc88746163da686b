"""The rules of pausing: whose requests may be paused, and when.

A busy victim need not finish its requests. They can be paused between two tokens, and resumed at
the engine's next wake. They can resume only on that engine, so a sleeper that holds some is never
evicted, and nothing may be pinned into its room.
"""

import math
from collections.abc import Sequence

from fma_ray.protocol.engine import EngineState
from fma_ray.scheduling.state import (
    DevicePortion,
    EngineRecord,
    PendingActivation,
    Trigger,
)
from fma_ray.scheduling.state.lifecycle import ACTIVATING

# Switching may take a fifth of a device's time, which means four switches' time of serving. One
# more is a margin, because each prefill is longer than the one that was measured before it.
SLICE_FACTOR = 5.0
# A lone request that has run this many times as long as its model's mean is not about to finish.
_OUTLIER_FACTOR = 3.0
# Requests are drained only if their mean is at most this many times the pause that they would have,
# and at most this fraction of the waiting model's max_wait.
_PAUSE_FACTOR = 2.0
_MAX_WAIT_FRACTION = 0.5
# A pause behind other waiting models is long, so even an outlier gets this fraction of their time.
_QUEUE_FRACTION = 0.25


def may_pause(victim: EngineRecord) -> bool:
    """Return whether the victim is of a kind that pauses, and could be woken again afterwards."""
    if not victim.can_pause or victim.drain_timeout_s is not None:
        return False
    return all(victim.share_bytes <= portion.unpinned_bytes for portion in victim.portions)


def is_busy(victim: EngineRecord, now_s: float) -> bool:
    """Return whether the victim has requests, or is about to get some, and is not yet leaving."""
    if victim.state in (EngineState.AWAKE, EngineState.DRAINING):
        return victim.load(now_s) > 0
    return victim.state in ACTIVATING


def pause_all_at_s(busy: list[EngineRecord], preemptor: PendingActivation, now_s: float) -> float:
    """Return when a preemptor's busy victims are paused together.

    None is paused while another has to drain, because the preemptor could still not wake.
    """
    if any(victim.state in ACTIVATING or victim.pausable < victim.in_flight for victim in busy):
        return math.inf
    return max((pause_at_s(victim, preemptor, now_s) for victim in busy), default=math.inf)


def pause_at_s(victim: EngineRecord, preemptor: PendingActivation, now_s: float) -> float:
    """Return when the victim's requests are paused if it is still busy, or infinity for never."""
    # A swap would replace the weights that the paused requests need.
    if victim is preemptor.engine or not may_pause(victim):
        return math.inf
    ready_at_s = victim.ready_by_s(now_s)
    switch_s = _switch_s(victim, preemptor)
    # Whoever waits, its requests are prefilled again and then advance for as long as a switch.
    earliest_s = ready_at_s + victim.model.history.resume_s + switch_s
    own_priority, their_priority = victim.model.policy.priority, preemptor.model.policy.priority
    if own_priority < their_priority:
        return earliest_s
    if own_priority > their_priority:
        return max(earliest_s, preemptor.deadline_s)
    slice_ends_s = min(ready_at_s + _slice_s(victim, switch_s), preemptor.deadline_s)
    return max(earliest_s, slice_ends_s, finish_by_s(victim, preemptor, now_s))


def finish_by_s(victim: EngineRecord, preemptor: PendingActivation, now_s: float) -> float:
    """Return until when the victim's requests count as about to finish, which may have passed.

    Taking turns delays the requests on both sides, and a drain only those that wait. So short
    requests are drained, unless the waiting ones are far shorter still.
    """
    mean_s, max_wait_s = victim.model.history.mean_request_s, preemptor.model.policy.max_wait_s
    if mean_s is None or mean_s > _MAX_WAIT_FRACTION * max_wait_s:
        return -math.inf
    others = (
        a for a in victim.portions[0].activations if a.model not in (victim.model, preemptor.model)
    )
    others_s = sum(map(_stay_s, others))
    pause_s = _stay_s(preemptor) + others_s + victim.model.history.cost_s[EngineState.WAKING]
    if mean_s > _PAUSE_FACTOR * pause_s:
        return -math.inf
    ready_at_s = victim.ready_by_s(now_s)
    # The longest of many requests takes longer than one does.
    longest_s = (_OUTLIER_FACTOR + math.log(max(1, victim.peak_in_flight))) * mean_s
    usual_end_s = max(victim.arrival_at_s, ready_at_s) + max(longest_s, _QUEUE_FRACTION * others_s)
    return min(usual_end_s, max(ready_at_s, preemptor.since_s) + max_wait_s)


def stranded_by_pins(
    portions: Sequence[DevicePortion], pinned: EngineRecord | None
) -> EngineRecord | None:
    """Return an engine whose requests could not finish beside the pins on these portions.

    Pending pins count. `pinned` is the engine that is to be pinned, if it exists already.
    """
    for portion in portions:
        room_bytes = portion.unpinned_bytes
        pending = [a.engine for a in portion.activations if a.trigger is Trigger.PIN]
        if pinned and pinned not in pending:
            room_bytes -= pinned.share_bytes
        for engine in portion.engines:
            if engine is not pinned and engine.share_bytes > room_bytes and _may_need_wake(engine):
                return engine
    return None


def _may_need_wake(engine: EngineRecord) -> bool:
    """Return whether it has paused requests, or is finishing its last ones and can be paused."""
    if not engine.in_flight:
        return False
    if engine.paused or engine.state is EngineState.SLEEPING:
        return True
    return engine.terminating and engine.can_pause and engine.drain_timeout_s is None


def _switch_s(victim: EngineRecord, preemptor: PendingActivation) -> float:
    """Estimate the device's time that one switch between these two takes from serving.

    A first start counts as a wake here, because it has to happen whether anything is paused or not.
    A model that cannot sleep needs a start for every turn.
    """
    theirs = preemptor.model.history
    sleep_s = victim.model.history.cost_s[EngineState.SLEEPING]
    resume_s = theirs.resume_s if preemptor.engine and preemptor.engine.paused else 0.0
    return sleep_s + preemptor.model.return_s + resume_s


def _slice_s(victim: EngineRecord, switch_s: float) -> float:
    """Return how long the victim serves after its wake, so that switching takes a fifth at most."""
    resume_s = victim.model.history.resume_s
    serve_s = SLICE_FACTOR * switch_s
    # If the others had only short requests during its pause, it makes up for their switches too.
    if pause := victim.last_pause:
        serve_s = max(serve_s, SLICE_FACTOR * (pause.switching_s + resume_s) - pause.serving_s)
    return resume_s + serve_s


def _stay_s(activation: PendingActivation) -> float:
    """Estimate how long a waiting model will hold the device."""
    history = activation.model.history
    serve_s = history.mean_request_s or 0.0
    return activation.duration_s + serve_s + history.cost_s[EngineState.SLEEPING]
