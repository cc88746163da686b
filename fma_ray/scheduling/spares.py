"""Engines that are started only to sleep: preloads, and further copies of popular models."""

import math
from itertools import islice

from fma_ray.protocol.engine import EngineState
from fma_ray.scheduling import eviction
from fma_ray.scheduling.books import Books
from fma_ray.scheduling.history import timeless
from fma_ray.scheduling.ranking import Ranking
from fma_ray.scheduling.state import Model, Purpose

# A model earns a copy once its requests have lately waited, for others, this part of a start.
_EARNED_AFTER = 0.05
_MOST_COPIES = 3
# How many models are tried in a row, so that the cost does not grow with their number.
_TRIES = 4
_LONGEST_RETRY_S = 3600.0


def preload_retry_at_s(model: Model) -> float:
    """When a preloaded model that has failed is started again, unasked.

    The pause grows faster than that for requests, since each try may put an idle model to sleep.
    """
    if not (model.policy.preload and model.failure) or model.engines or model.demand:
        return math.inf
    failures = max(1, model.failure.failed_starts, model.crashes.count)
    return model.failure.at_s + min(_LONGEST_RETRY_S, 4.0 ** min(failures, 10))


class Spares:
    def __init__(self, books: Books) -> None:
        self._books = books
        self._preloads: dict[Model, None] = {}
        self._copies: Ranking[Model] = Ranking()
        self._misses = 0

    @property
    def pending(self) -> bool:
        return bool(self._preloads or self._copies)

    def preload(self, model: Model) -> None:
        if model.policy.preload and not (model.policy.min_replicas or model.removed):
            self._preloads[model] = None

    def call_off(self, model: Model) -> None:
        self._preloads.pop(model, None)
        self._copies.discard(model)
        model.history.delay_s.clear()

    def appraise(self, model: Model) -> None:
        """Call when its waits or its engines have changed."""
        now_s, history = self._books.now_s, model.history
        earned = history.delay_s.at(now_s) >= _EARNED_AFTER * history.cost_s[EngineState.STARTING]
        if self._books.limits.spare_copies and earned and 0 < len(model.engines) < _MOST_COPIES:
            worth = eviction.worth_of_copy(model, len(model.engines), now_s)
            self._copies.set(model, -timeless(worth, now_s))
        else:
            self._copies.discard(model)

    def offer(self) -> bool:
        """Try one, on a device that is quiet and has room. Return whether to go on at once."""
        # Preloads and copies take turns, so that a preload that fits nowhere blocks nothing.
        tries = min(len(self._preloads), _TRIES)
        if self._misses < tries:
            placed = self._offer_preload()
        else:
            model = next(islice(self._copies, self._misses - tries, None), None)
            if model is None or self._misses >= tries + _TRIES:
                self._misses = 0
                return False
            placed = self._offer_copy(model)
        self._misses = 0 if placed else self._misses + 1
        return True

    def _offer_preload(self) -> bool:
        model = next(iter(self._preloads))
        del self._preloads[model]
        if any(engine.lasting for engine in model.engines) or self._try(model, Purpose.PRELOAD):
            return True
        self._preloads[model] = None  # To the back: another may fit where this one does not.
        return False

    def _offer_copy(self, model: Model) -> bool:
        self.appraise(model)
        if self._copies.key_of(model) is None:
            return True
        return not any(e.spare for e in model.engines) and self._try(model, Purpose.COPY)

    def _try(self, model: Model, purpose: Purpose) -> bool:
        books = self._books
        if model.demand or not (demand := books.placement.best(model, purpose, books.now_s)):
            return False
        books.enqueue(demand)
        return True
