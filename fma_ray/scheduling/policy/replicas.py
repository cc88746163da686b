"""Decides how many of a model's engines should be awake, from its load."""

import math

from fma_ray.scheduling.state import EngineRecord, LoadTrend, ModelRecord

# A trend has to last this long before it is acted on, so that a burst or a lull changes nothing.
GROW_AFTER_S = 1.0
SHRINK_AFTER_S = 10.0


def load_trend(model: ModelRecord, now_s: float) -> LoadTrend:
    """Judge the model's load. It is LOW only if one replica fewer would be at most half full."""
    policy = model.policy
    active = [engine for engine in model.engines if engine.active]
    replicas = len(active)
    load = sum(engine.load(now_s) for engine in active)
    if 0 < replicas < policy.max_replicas and load > replicas * policy.requests_per_replica:
        # A reservation may keep a removed model awake, but no further engine of it can start.
        return LoadTrend.STEADY if model.removed else LoadTrend.HIGH
    may_shrink = replicas > max(1, policy.min_replicas)
    if may_shrink and 2 * load <= (replicas - 1) * policy.requests_per_replica:
        return LoadTrend.LOW
    return LoadTrend.STEADY


def trend_due_s(model: ModelRecord) -> float:
    """Return when the model's trend will have lasted long enough to act on."""
    if model.trend is LoadTrend.STEADY:
        return math.inf
    return model.trend_since_s + (GROW_AFTER_S if model.trend is LoadTrend.HIGH else SHRINK_AFTER_S)


def should_grow(model: ModelRecord, now_s: float) -> bool:
    return model.trend is LoadTrend.HIGH and now_s >= trend_due_s(model)


def should_shrink(model: ModelRecord, now_s: float) -> bool:
    return model.trend is LoadTrend.LOW and now_s >= trend_due_s(model)


def replica_to_remove(model: ModelRecord, now_s: float) -> EngineRecord | None:
    """Return the replica to put to sleep: one in a queue's way, or else the least loaded."""

    def rank(engine: EngineRecord) -> tuple[float, ...]:
        is_undisturbed = not any(portion.activations for portion in engine.portions)
        return is_undisturbed, engine.load(now_s), -engine.since_s

    removable = (
        engine
        for engine in model.engines
        if engine.serving and not (engine.pinned or engine.reservation)
        # An engine on a borrowed GPU is there for a reservation. One on a draining node is leaving.
        if engine.portions[0].is_placeable
    )
    return min(removable, key=rank, default=None)


def idle_sleep_at_s(engine: EngineRecord, now_s: float) -> float:
    """Return when idle_sleep puts the engine to sleep, if no request comes before."""
    idle_sleep_s = engine.model.policy.idle_sleep_s
    if idle_sleep_s is None or engine.pinned or not engine.serving or engine.load(now_s):
        return math.inf
    return engine.used_at_s + idle_sleep_s
