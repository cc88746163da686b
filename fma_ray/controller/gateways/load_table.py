"""The load table adds up the gateways' requests in flight, so that each can route by all of them.

It also finds the *popular* prefixes: those that so many requests share that one replica should not
get them all, such as an application's system prompt. That is decided here, so that all gateways
agree on it. The table does no I/O and has no clock.
"""

from collections import Counter, OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from fma_ray.protocol.routing import LOAD_LIFETIME_S, ModelLoad, SharedLoad

# A prefix is popular if more requests in flight have it than this part of one replica's even share,
# plus the slack. Without the slack, a few requests that coincide would make any prefix popular.
POPULAR_SHARE = 0.5
POPULAR_SLACK = 4
# A prefix's conversations move when it becomes popular and when it stops, so it stops late.
POPULAR_FOR_S = 600.0
_MAX_POPULAR = 256  # For each model. Gateways are sent them every second.

_Key = TypeVar("_Key")


@dataclass(kw_only=True)
class _Totals:
    """One model's requests from all gateways."""

    requests: Counter[str] = field(default_factory=Counter)  # By engine.
    prefixes: Counter[int] = field(default_factory=Counter)
    # When each popular prefix last had enough requests, the earliest first.
    popular: OrderedDict[int, float] = field(default_factory=OrderedDict)

    def add(self, load: ModelLoad, now_s: float) -> None:
        self.requests.update(load.requests)
        self.prefixes.update(load.prefixes)
        even_share = self.requests.total() / len(load.requests)
        threshold = POPULAR_SHARE * even_share + POPULAR_SLACK
        for prefix in load.prefixes:
            if self.prefixes[prefix] > threshold:
                self.popular[prefix] = now_s
                self.popular.move_to_end(prefix)
        while len(self.popular) > _MAX_POPULAR:
            self.popular.popitem(last=False)

    def subtract(self, load: ModelLoad) -> None:
        _subtract(self.requests, load.requests)
        _subtract(self.prefixes, load.prefixes)

    def expire(self, now_s: float) -> None:
        while self.popular and next(iter(self.popular.values())) <= now_s - POPULAR_FOR_S:
            self.popular.popitem(last=False)


class LoadTable:
    """The latest report of each gateway, and their sums."""

    def __init__(self) -> None:
        self._reports: dict[str, tuple[float, Mapping[str, ModelLoad]]] = {}  # The oldest first.
        self._totals: dict[str, _Totals] = {}  # By model.

    def exchange(self, gateway: str, report: Mapping[str, ModelLoad], now_s: float) -> SharedLoad:
        """Replace a gateway's report, and return what it needs to know of those models."""
        if gateway in self._reports:
            self._remove(gateway)
        while self._reports:
            oldest, (at_s, _) = next(iter(self._reports.items()))
            if at_s > now_s - LOAD_LIFETIME_S:
                break
            self._remove(oldest)
        self._reports[gateway] = (now_s, report)
        for model, totals in list(self._totals.items()):
            totals.expire(now_s)
            if not (totals.requests or totals.prefixes or totals.popular):
                del self._totals[model]

        others: dict[str, int] = {}
        popular: dict[str, frozenset[int]] = {}
        for model, load in report.items():
            totals = self._totals.setdefault(model, _Totals())
            others |= {engine: totals.requests[engine] for engine in load.requests}
            totals.add(load, now_s)
            popular[model] = frozenset(totals.popular)
        return SharedLoad(others=others, popular=popular)

    def _remove(self, gateway: str) -> None:
        for model, load in self._reports.pop(gateway)[1].items():
            if totals := self._totals.get(model):
                totals.subtract(load)


def _subtract(totals: Counter[_Key], counts: Mapping[_Key, int]) -> None:
    """Subtract `counts`, and drop what reaches zero. Counter's `-=` would visit every key."""
    for key, count in counts.items():
        totals[key] -= count
        if not totals[key]:
            del totals[key]
