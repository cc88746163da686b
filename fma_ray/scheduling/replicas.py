"""How many of a model's engines should be awake."""

import math

from fma_ray.scheduling.state import Engine, Model

GROW_AFTER_S = 1.0
SHRINK_AFTER_S = 10.0


def trend(model: Model, now_s: float) -> int:
    """+1 if its load calls for another replica, and -1 if one fewer would be at most half full."""
    policy = model.policy
    active = [engine for engine in model.engines if engine.active]
    load = sum(engine.load(now_s) for engine in active)
    if 0 < len(active) < policy.max_replicas and load > len(active) * policy.requests_per_replica:
        return 0 if model.removed else 1  # Claims keep such a one awake, but none can be started.
    spare = len(active) > max(1, policy.min_replicas)
    return -1 if spare and 2 * load <= (len(active) - 1) * policy.requests_per_replica else 0


def acts_at_s(model: Model) -> float:
    """When the model's trend will have lasted long enough to act on."""
    direction, since_s = model.trend
    return since_s + {1: GROW_AFTER_S, -1: SHRINK_AFTER_S, 0: math.inf}[direction]


def should_grow(model: Model, now_s: float) -> bool:
    return model.trend[0] > 0 and now_s >= acts_at_s(model)


def least_missed(model: Model, now_s: float) -> Engine | None:
    # Engines on borrowed GPUs are there for claims.
    loose = (
        e for e in model.engines if e.serving and not (e.pinned or e.reservation or e.borrowed)
    )
    return min(loose, key=lambda engine: (engine.load(now_s), -engine.since_s), default=None)


def idle_until_s(engine: Engine, now_s: float) -> float:
    """When `idle_sleep` puts it to sleep, if no request comes."""
    idle_sleep_s = engine.model.policy.idle_sleep_s
    if idle_sleep_s is None or engine.pinned or not engine.serving or engine.load(now_s):
        return math.inf
    return engine.used_at_s + idle_sleep_s
