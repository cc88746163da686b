"""How much each sleeper is worth keeping, and so which one is evicted when a budget is short."""

from collections.abc import Callable
from typing import NamedTuple

from fma_ray.protocol.engine import EngineState
from fma_ray.scheduling.state import DevicePortion, EngineRecord, ModelRecord

# A new standby replica replaces another model's only if it is worth this many times as much.
_REPLACE_FACTOR = 2


class _RetentionScore(NamedTuple):
    """What keeping an engine is expected to save. Any model's only engine outranks any standby."""

    is_only_engine: bool
    value: float


def least_worth_keeping(
    sleepers: list[EngineRecord], size: Callable[[EngineRecord], int], now_s: float
) -> EngineRecord:
    """Return the sleeper that saves the least for its `size`, its use of the exceeded budget.

    One that is to be stopped anyway goes first. One that is about to be woken goes last but for
    one that has requests, which is the engine that is about to be paused.
    """
    sleepers = [engine for engine in sleepers if not engine.in_flight] or sleepers
    unwanted = [engine for engine in sleepers if not _is_wanted(engine)]
    candidates = [engine for engine in unwanted if engine.terminating] or unwanted or sleepers
    candidates = [e for e in candidates if not e.model.policy.evict_last] or candidates

    def rank(engine: EngineRecord) -> tuple[float, ...]:
        score = _retention_score(engine, now_s)
        return score.is_only_engine, score.value / size(engine), engine.used_at_s

    least = min(candidates, key=rank)
    if not least.model.policy.strict_lru:
        return least
    under_lru = (engine for engine in candidates if engine.model.policy.strict_lru)
    return min(under_lru, key=lambda engine: engine.used_at_s)


def standby_score(model: ModelRecord, other_engines: int, now_s: float) -> float:
    """Return what a standby replica is worth to a model that has `other_engines` already.

    It helps only when all of those are on busy devices, so each further one is worth far less.
    """
    return model.history.requests.at(now_s) / other_engines**3


def has_worse_standby(portion: DevicePortion, model: ModelRecord, now_s: float) -> bool:
    """Return whether a standby replica of `model` should replace another model's on `portion`."""
    own = standby_score(model, len(model.engines), now_s)
    scores = (_retention_score(e, now_s) for e in portion.engines if e.state is EngineState.ASLEEP)
    return any(not s.is_only_engine and _REPLACE_FACTOR * (s.value + 1) < own for s in scores)


def _retention_score(engine: EngineRecord, now_s: float) -> _RetentionScore:
    model = engine.model
    others = sum(other is not engine and not other.terminating for other in model.engines)
    if others:
        return _RetentionScore(is_only_engine=False, value=standby_score(model, others, now_s))
    saved_s = model.history.requests.at(now_s) * model.history.cost_s[EngineState.STARTING]
    return _RetentionScore(is_only_engine=True, value=saved_s)


def _is_wanted(engine: EngineRecord) -> bool:
    activation = engine.model.activation
    return bool(engine.reservation or (activation and activation.engine is engine))
