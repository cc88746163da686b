"""Decides which models deserve an engine that is started only to sleep.

A preload gives a model its first sleeper. A standby replica is a further one on another device, for
a model whose requests may well find its device busy: one of its sleepers is then likely to be on an
idle GPU. An engine that cannot sleep stays awake after its preload, and gets no standby replica.
"""

import math

from fma_ray.protocol.engine import EngineState
from fma_ray.scheduling.policy import retention
from fma_ray.scheduling.settings import SleeperLimits
from fma_ray.scheduling.state import ModelRecord

# A standby has to be expected to save the time of its own start within this time.
_PAYBACK_S = 2 * 86400.0
# One model's standbys are this many starts apart, in case each is evicted as soon as it sleeps.
_STARTS_APART = 4
_MAX_ENGINES = 3  # A model that has this many gets no standby.
_MAX_PRELOAD_BACKOFF_S = 3600.0


def standby_priority(
    model: ModelRecord, limits: SleeperLimits, now_s: float, *, has_room: bool
) -> float | None:
    """Return how much the model deserves a standby replica, or None if it deserves none.

    `has_room` says whether any device could take one without an eviction.
    """
    if model.removed or not (limits.standby_replicas and 0 < model.copies < _MAX_ENGINES):
        return None
    if not model.policy.can_sleep:
        return None
    start_s = model.history.cost_s[EngineState.STARTING]
    if now_s < model.history.standby_at_s + _STARTS_APART * start_s:
        return None
    if not has_room and retention.replaceable_worth(model, now_s) <= 0:
        return None
    worth = retention.standby_worth(model, model.copies, now_s)
    return worth if worth * _PAYBACK_S >= start_s else None


def preload_retry_at_s(model: ModelRecord) -> float:
    """Return when a preloaded model that has failed is started again, with no request for it.

    This back-off grows faster than that for requests, as each try may put an idle model to sleep.
    """
    if not (model.policy.preload and model.failure) or model.copies or model.activation:
        return math.inf
    failures = max(1, model.failure.failed_starts, model.early_crashes)
    return model.failure.at_s + min(_MAX_PRELOAD_BACKOFF_S, 4.0 ** min(failures, 10))
