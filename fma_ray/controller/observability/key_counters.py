"""This module counts tokens and refusals by model and key, in a bounded number of series.

A thousand keys that each use fifty models would give Prometheus 100,000 series. So only the first
MAX_PAIRS pairs of a model and a key have their own, and the rest count together. A pair never
loses its place to a busier one, because its counters would start again from 0.
"""

from collections import Counter
from collections.abc import Container, Mapping

from fma_ray.protocol.request_metrics import Counts

MAX_PAIRS = 250
OTHER_KEYS = "(other)"


class KeyCounters:
    """Counts by model, key and KeyMeasure. The key of a request without one is ""."""

    def __init__(self) -> None:
        self.by_model = Counts()  # These have every key's counts, also those of revoked keys.
        self._by_pair: dict[tuple[str, str], Counter[str]] = {}
        self._others = Counts()

    def add(self, counts: Mapping[tuple[str, str, str], int]) -> None:
        for (model, key, measure), count in counts.items():
            self.by_model[model, measure] += count
            has_place = (model, key) in self._by_pair or len(self._by_pair) < MAX_PAIRS
            if has_place and key != OTHER_KEYS:
                self._by_pair.setdefault((model, key), Counter())[measure] += count
            else:
                self._others[model, measure] += count

    def by_key(self, only: str | None = None) -> dict[tuple[str, str, str], int]:
        """Return the counts by model, key and measure. With `only`, no other key is named."""
        named = {
            (model, key, measure): count
            for (model, key), counts in self._by_pair.items()
            if only in (None, key)
            for measure, count in counts.items()
        }
        others = self._others
        if only is not None:
            own = Counts({(model, measure): count for (model, _, measure), count in named.items()})
            others = self.by_model - own
        return named | {(model, OTHER_KEYS, measure): n for (model, measure), n in others.items()}

    def keep_only(self, models: Container[str], keys: Container[str]) -> None:
        """Drop the series of removed models and revoked keys, which makes room for others."""

        def has_model(model: str) -> bool:
            return not model or model in models

        self.by_model = Counts({k: n for k, n in self.by_model.items() if has_model(k[0])})
        self._others = Counts({k: n for k, n in self._others.items() if has_model(k[0])})
        self._by_pair = {
            (model, key): counts
            for (model, key), counts in self._by_pair.items()
            if has_model(model) and (not key or key in keys)
        }
