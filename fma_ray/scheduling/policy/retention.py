"""How much each sleeper is worth keeping, and so which one is evicted when a budget is short.

An engine's worth is the delay that it is expected to save its model's requests, in seconds for each
second. A model's only engine saves every request a start. A further one, a standby replica, helps
only the requests that find the devices of all the others busy.
"""

from collections.abc import Callable

from fma_ray.protocol.engine import EngineState
from fma_ray.scheduling.state import DevicePortion, EngineRecord, ModelRecord

# A new standby replica replaces another sleeper only if it is worth this many times as much, and
# the difference makes up for its start within this time. Otherwise sleepers would come and go.
_REPLACE_FACTOR = 2
_REPLACE_PAYBACK_S = 4 * 3600.0
# Beyond this chance of finding a device busy, all are busy together, and more replicas do not help.
_MAX_CONTENTION = 0.5


def least_worth_keeping(
    sleepers: list[EngineRecord], size: Callable[[EngineRecord], int], now_s: float
) -> EngineRecord:
    """Return the sleeper that saves the least for its `size`, its use of the exceeded budget.

    One that is to be stopped anyway goes first. One that is about to be woken goes last but for
    one that has requests, which is the engine that is about to be paused.
    """
    sleepers = [engine for engine in sleepers if not engine.in_flight] or sleepers
    unwanted = [engine for engine in sleepers if not engine.is_wanted]
    candidates = [engine for engine in unwanted if engine.ends] or unwanted or sleepers
    candidates = [e for e in candidates if not _is_evicted_last(e)] or candidates

    def rank(engine: EngineRecord) -> tuple[float, ...]:
        return worth(engine, now_s) / size(engine), engine.used_at_s

    least = min(candidates, key=rank)
    if not least.model.policy.strict_lru:
        return least
    under_lru = (engine for engine in candidates if engine.model.policy.strict_lru)
    return min(under_lru, key=lambda engine: engine.used_at_s)


def worth(engine: EngineRecord, now_s: float) -> float:
    """Return the delay that keeping the engine is expected to save, in seconds for each second."""
    total = _worth_to(engine.model, engine, now_s)
    for model in engine.kept:
        total += _worth_to(model, engine, now_s)
    return total


def _worth_to(model: ModelRecord, engine: EngineRecord, now_s: float) -> float:
    """Return the engine's worth to its own model, or to one whose image it keeps."""
    others = sum(other is not engine and not other.terminating for other in model.engines)
    if others := others + len(model.kept_in) - (engine in model.kept_in):
        return standby_worth(model, others, now_s)
    # A model that has had no request yet may still get one, the more so if the server is new.
    rate = model.history.requests_per_s(now_s) + model.history.least_requests_per_s(now_s)
    return rate * model.history.cost_s[EngineState.STARTING]


def standby_worth(model: ModelRecord, other_engines: int, now_s: float) -> float:
    """Return the `worth` of a standby replica to a model that has `other_engines` already."""
    history = model.history
    # A busy model is mostly awake already, and those of its requests need no sleeper.
    not_awake = (history.queued_requests.at(now_s) + 1) / (history.requests.at(now_s) + 1)
    all_blocked = not_awake * min(_MAX_CONTENTION, history.cluster.contention) ** other_engines
    # A blocked request shares a device, and delays that device's requests too, or starts an engine.
    shared_s = 2 * history.request_s + history.cost_s[EngineState.WAKING]
    return (
        history.requests_per_s(now_s)
        * all_blocked
        * min(shared_s, history.cost_s[EngineState.STARTING])
    )


def least_worth_on(portion: DevicePortion, now_s: float) -> float:
    """Return the worth of the engine that a new one on the portion would evict."""
    engines = (engine for engine in portion.engines if engine.can_sleep and not engine.pinned)
    return min((worth(engine, now_s) for engine in engines), default=0.0)


def replaceable_worth(model: ModelRecord, now_s: float) -> float:
    """Return the worth below which a sleeper should make room for a standby of `model`."""
    own = standby_worth(model, model.copies, now_s)
    start_s = model.history.cost_s[EngineState.STARTING]
    return min(own / _REPLACE_FACTOR, own - start_s / _REPLACE_PAYBACK_S)


def may_replace_on(portion: DevicePortion, model: ModelRecord, now_s: float) -> bool:
    """Return whether a standby replica of `model` should replace a sleeper on `portion`."""
    limit = replaceable_worth(model, now_s)
    sleepers = (e for e in portion.engines if e.state is EngineState.ASLEEP)
    return limit > 0 and any(worth(engine, now_s) < limit for engine in sleepers)


def _is_evicted_last(engine: EngineRecord) -> bool:
    return engine.model.policy.evict_last or any(model.policy.evict_last for model in engine.kept)
