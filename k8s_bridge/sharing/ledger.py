"""Each node's books of GPUs. A device that several Pods share counts once."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Holding:
    pod: str
    keys: frozenset[str]  # The devices that its claims were given.
    charge: int  # How many GPUs it asks for, by claims or otherwise.


class Ledger:
    """Totals are worked out from who is there, so replays change nothing and nothing leaks."""

    def __init__(self) -> None:
        self._by_node: defaultdict[str, dict[str, Holding]] = defaultdict(dict)
        self._node_of: dict[str, str] = {}

    def add(self, uid: str, node: str, holding: Holding) -> None:
        self.remove(uid)
        if holding.charge > 0:
            self._by_node[node][uid], self._node_of[uid] = holding, node

    def remove(self, uid: str) -> None:
        if (node := self._node_of.pop(uid, None)) is not None:
            del self._by_node[node][uid]
            if not self._by_node[node]:
                del self._by_node[node]

    def holders(self, node: str) -> dict[str, list[str]]:
        """The Pods on each device that is in use."""
        found = defaultdict(list)
        for holding in self._on(node):
            for key in holding.keys:
                found[key].append(holding.pod)
        return {key: sorted(pods) for key, pods in sorted(found.items())}

    def used(self, node: str) -> int:
        unnamed = sum(max(0, holding.charge - len(holding.keys)) for holding in self._on(node))
        return len(self.holders(node)) + unnamed

    def fits(self, node: str, gpus: int, holding: Holding) -> bool:
        """Joining a device that is in use costs nothing more."""
        joined = len(holding.keys & self.holders(node).keys())
        return holding.charge <= gpus - self.used(node) + joined

    def _on(self, node: str) -> Iterable[Holding]:
        return self._by_node.get(node, {}).values()
