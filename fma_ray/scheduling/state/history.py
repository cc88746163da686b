"""What has been measured of a model: how much it is used, and how long its operations take.

Measurements only feed estimates. So a new measurement marks nothing as dirty.
"""

import math
from collections import ChainMap
from functools import lru_cache

from fma_ray.protocol.engine import EngineState

# A measurement of one of these ages has 1/e of the weight of a new one. The short one follows
# sessions and bursts. The long one remembers a model that is used once a day.
RECENT_S = 1800.0
LONG_RUN_S = 3 * 86400.0
# These stand in for every model until the operation has been measured on any.
DEFAULT_COSTS_S = {EngineState.STARTING: 30.0, EngineState.WAKING: 1.0, EngineState.SLEEPING: 1.0}
_DEFAULT_REQUEST_S = 1.0
# Until a swap has loaded a checkpoint, that is taken to need this fraction of a start's time.
_DEFAULT_LOAD_FRACTION = 0.15
_CONTEST_S = 120.0
# Each ratio begins as if it had this many samples of 0, so that one sample does not decide it.
_PRIOR_SAMPLES = 4


class DecayingCounter:
    """A sum whose terms decay exponentially with their age."""

    def __init__(self, decay_s: float) -> None:
        self._decay_s = decay_s
        self._value = 0.0
        self._updated_s = 0.0

    def increase(self, amount: float, now_s: float) -> None:
        self._value = self.at(now_s) + amount
        self._updated_s = now_s

    def reset(self) -> None:
        self._value = 0.0

    def at(self, now_s: float) -> float:
        if not self._value:
            return 0.0
        return self._value * math.exp((self._updated_s - now_s) / self._decay_s)


@lru_cache(maxsize=1)  # One plan asks for the rates of many models.
def _windows_s(age_s: float) -> tuple[float, float]:
    """Return what turns a recent and a long-run count into rates, given how long they have run."""
    age_s += 60  # The extra minute keeps the first few requests from looking like a high rate.
    return RECENT_S * -math.expm1(-age_s / RECENT_S), LONG_RUN_S * -math.expm1(-age_s / LONG_RUN_S)


def log_score(value: float, now_s: float) -> float:
    """Turn a long-run value into a sort key that does not depend on when the value was read."""
    return math.log(value) + now_s / LONG_RUN_S if value > 0 else -math.inf


class ClusterHistory:
    """The measurements that all models share."""

    def __init__(self) -> None:
        # The latest measurements on any model. They stand in for a model that has none yet.
        self.cost_s = dict(DEFAULT_COSTS_S)
        self.has_timed_sleep = False
        self.load_s: float | None = None
        self.request_s = _DEFAULT_REQUEST_S
        self.began_s = math.inf  # When the first request came.
        # The chance that a sleeper's device is busy with another model when a request comes.
        self.contention = 0.0
        self._sleepers = DecayingCounter(LONG_RUN_S)
        self._blocked_sleepers = DecayingCounter(LONG_RUN_S)

    def record_contention(self, sleepers: int, blocked: int, now_s: float) -> None:
        """Record how many sleepers of its model a request found, and how many were blocked."""
        self._sleepers.increase(sleepers, now_s)
        self._blocked_sleepers.increase(blocked, now_s)
        samples = self._sleepers.at(now_s) + _PRIOR_SAMPLES
        self.contention = self._blocked_sleepers.at(now_s) / samples


class ModelHistory:
    """One model's use, and the measured costs of its requests and its engines' operations."""

    def __init__(self, cluster: ClusterHistory) -> None:
        self.cluster = cluster
        self.recent_requests = DecayingCounter(RECENT_S)
        self.requests = DecayingCounter(LONG_RUN_S)
        self.queued_requests = DecayingCounter(LONG_RUN_S)  # Those that found no engine awake.
        self.request_seconds = DecayingCounter(LONG_RUN_S)  # The time that they spent running.
        self._finished = DecayingCounter(LONG_RUN_S)
        self.mean_request_s: float | None = None  # It is None until a request has finished.
        self.can_pause = False  # Whether one of its engines has had a request that it could pause.
        self.resume_s = 0.0  # How long its paused requests last took to advance after a wake.
        self.residue_bytes = 0  # That of its latest sleeper.
        self.requested_at_s = -math.inf
        # Its swaps that took an engine from a model which was using it. One that had to wait
        # counts once for each second.
        self.contested_swaps = DecayingCounter(_CONTEST_S)
        self._load_s: float | None = None
        self.standby_at_s = -math.inf  # When a standby replica of it was last ready.
        self.cost_s = ChainMap[EngineState, float]({}, cluster.cost_s)

    @property
    def request_s(self) -> float:
        """How long its next request is expected to take."""
        return self.cluster.request_s if self.mean_request_s is None else self.mean_request_s

    @property
    def load_s(self) -> float:
        """How long a swap is expected to take if it has to load the model's checkpoint.

        A start loads it too, and so sets the limit. Otherwise, after one slow load, every model
        would start an engine of its own, and no load would be measured again.
        """
        start_s = self.cost_s[EngineState.STARTING]
        return min(start_s, self._load_s or self.cluster.load_s or _DEFAULT_LOAD_FRACTION * start_s)

    def requests_per_s(self, now_s: float) -> float:
        """Estimate its coming rate of requests, as the mean of its recent and long-run rates."""
        recent_s, long_run_s = _windows_s(now_s - min(now_s, self.cluster.began_s))
        return (
            self.recent_requests.at(now_s) / recent_s + self.requests.at(now_s) / long_run_s
        ) / 2

    def least_requests_per_s(self, now_s: float) -> float:
        """Return the rate of one request in all the time that is remembered."""
        _, long_run_s = _windows_s(now_s - min(now_s, self.cluster.began_s))
        return 1 / long_run_s

    def record_requests(self, count: int, now_s: float) -> None:
        self.cluster.began_s = min(self.cluster.began_s, now_s)
        self.requested_at_s = now_s
        self.recent_requests.increase(count, now_s)
        self.requests.increase(count, now_s)

    def record_work(self, seconds: float, finished: int, now_s: float) -> None:
        """Add to the time that its requests have run, and to the number that have finished."""
        self.request_seconds.increase(seconds, now_s)
        if finished:
            self._finished.increase(finished, now_s)
            mean_s = self.request_seconds.at(now_s) / self._finished.at(now_s)
            self.mean_request_s = self.cluster.request_s = mean_s

    def record_load(self, seconds: float) -> None:
        """Average a measurement of a swap that loaded the checkpoint into `load_s`."""
        self._load_s = self.cluster.load_s = ((self._load_s or seconds) + seconds) / 2

    def record_cost(
        self, operation: EngineState, seconds: float, *, is_typical: bool = True
    ) -> None:
        """Average a measurement of a start, a wake or a sleep into the estimate for the next.

        The stop of an engine that cannot sleep counts as its sleep. Such an engine is another
        program, so its times are not typical of the other models.
        """
        own, typical = self.cost_s.maps
        own[operation] = (own.get(operation, seconds) + seconds) / 2
        if not is_typical:
            return
        typical[operation] = own[operation]
        self.cluster.has_timed_sleep |= operation is EngineState.SLEEPING
        # Until a sleep has been timed, a wake stands in for it, as a sleep copies less.
        if operation is EngineState.WAKING and not self.cluster.has_timed_sleep:
            typical[EngineState.SLEEPING] = min(typical[EngineState.SLEEPING], seconds)
