"""What has been measured of a model: how much it is used, and how long its operations take.

Measurements only feed estimates. So a new measurement marks nothing as dirty.
"""

import math
from collections import ChainMap
from collections.abc import MutableMapping

from fma_ray.protocol.engine import EngineState

# A measurement of this age has 1/e of the weight of a new one.
DECAY_S = 1800.0
# These stand in for every model until the operation has been measured on any.
DEFAULT_COSTS_S = {EngineState.STARTING: 30.0, EngineState.WAKING: 1.0, EngineState.SLEEPING: 1.0}


class DecayingCounter:
    """A sum whose terms decay exponentially with their age."""

    def __init__(self) -> None:
        self.began_s = 0.0  # When it last rose from zero.
        self._value = 0.0
        self._updated_s = 0.0

    def increase(self, amount: float, now_s: float) -> None:
        if not self._value:
            self.began_s = now_s
        self._value = self.at(now_s) + amount
        self._updated_s = now_s

    def reset(self) -> None:
        self._value = 0.0

    def at(self, now_s: float) -> float:
        if not self._value:
            return 0.0
        return self._value * math.exp((self._updated_s - now_s) / DECAY_S)


def log_score(value: float, now_s: float) -> float:
    """Turn a decaying value into a sort key that does not depend on when the value was read."""
    return math.log(value) + now_s / DECAY_S if value > 0 else -math.inf


class ModelHistory:
    """One model's recent use, and the measured costs of its engines' operations.

    All models share `typical_costs_s`. It holds the latest cost of each operation on any model,
    which stands in until this model has been measured.
    """

    def __init__(self, typical_costs_s: MutableMapping[EngineState, float]) -> None:
        self.requests = DecayingCounter()
        self._finished = DecayingCounter()
        self._request_seconds = DecayingCounter()  # The time that its requests spent running.
        self.mean_request_s: float | None = None  # It is None until a request has finished.
        self.can_pause = False  # Whether one of its engines has had a request that it could pause.
        self.resume_s = 0.0  # How long its paused requests last took to advance after a wake.
        self.delay_s = DecayingCounter()  # The time that its requests waited for other models.
        self.residue_bytes = 0  # That of its latest sleeper.
        self.cost_s = ChainMap[EngineState, float]({}, typical_costs_s)

    def record_cost(self, operation: EngineState, seconds: float) -> None:
        """Average a measurement of a start, a wake or a sleep into the estimate for the next."""
        own, typical = self.cost_s.maps
        own[operation] = typical[operation] = (own.get(operation, seconds) + seconds) / 2

    def requests_per_s(self, now_s: float) -> float:
        # The extra minute keeps a model's first few requests from looking like a high rate.
        age_s = now_s - self.requests.began_s + 60
        return self.requests.at(now_s) / (DECAY_S * -math.expm1(-age_s / DECAY_S))

    def record_work(self, seconds: float, finished: int, now_s: float) -> None:
        """Add to the time that its requests have run, and to the number that have finished."""
        self._request_seconds.increase(seconds, now_s)
        if finished:
            self._finished.increase(finished, now_s)
            self.mean_request_s = self._request_seconds.at(now_s) / self._finished.at(now_s)
