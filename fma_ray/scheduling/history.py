"""What has been measured of a model: how much it is used, and what its operations cost."""

import math
from collections import ChainMap
from collections.abc import MutableMapping

from fma_ray.protocol.engine import EngineState

# What happened this long ago counts for 1/e.
MEMORY_S = 1800.0
# Until any model has been measured.
GUESSED_COSTS_S = {EngineState.STARTING: 30.0, EngineState.WAKING: 1.0, EngineState.SLEEPING: 1.0}


class Fading:
    """A sum that forgets."""

    def __init__(self) -> None:
        self._value = 0.0
        self._at_s = self.began_s = 0.0

    def add(self, amount: float, now_s: float) -> None:
        if not self._value:
            self.began_s = now_s
        self._value, self._at_s = self.at(now_s) + amount, now_s

    def clear(self) -> None:
        self._value = 0.0

    def at(self, now_s: float) -> float:
        return self._value and self._value * math.exp((self._at_s - now_s) / MEMORY_S)


def timeless(value: float, now_s: float) -> float:
    """A sort key under which fading values that were read at different times still compare."""
    return math.log(value) + now_s / MEMORY_S if value > 0 else -math.inf


class History:
    """`typical` is shared: it holds the latest costs of any model, for those not yet measured."""

    def __init__(self, typical: MutableMapping[EngineState, float]) -> None:
        self.requests = Fading()
        self.request_seconds = Fading()
        self.delay_s = Fading()  # What its requests have waited for other models.
        self.residue_bytes = 0
        self.cost_s = ChainMap[EngineState, float]({}, typical)

    def measured(self, operation: EngineState, seconds: float) -> None:
        own, typical = self.cost_s.maps
        own[operation] = typical[operation] = (own.get(operation, seconds) + seconds) / 2

    def rate(self, now_s: float) -> float:
        """Requests a second."""
        span_s = MEMORY_S * -math.expm1(-(now_s - self.requests.began_s + 60) / MEMORY_S)
        return self.requests.at(now_s) / span_s

    def request_s(self, now_s: float) -> float:
        """The mean time that a request takes, by Little's law."""
        return (self.request_seconds.at(now_s) + 1) / (self.requests.at(now_s) + 1)
