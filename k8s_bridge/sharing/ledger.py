"""Counts the GPUs in use on each node. A GPU that several Pods share through DRA counts once."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class LedgerEntry:
    """What one Pod holds."""

    pod_name: str
    device_keys: frozenset[str]  # The devices allocated to its claims, as driver/pool/device.
    requested_gpus: int  # How many GPUs it asks for, by claims or by limits.


class Ledger:
    """The Pods that hold GPUs, by node.

    It keeps no running totals. Each answer is computed from the entries that are present, so a
    repeated event changes nothing and no count can leak.
    """

    def __init__(self) -> None:
        self._entries: dict[str, dict[str, LedgerEntry]] = {}  # By node, and then by Pod UID.
        self._nodes: dict[str, str] = {}  # By Pod UID.

    def add(self, uid: str, node: str, entry: LedgerEntry) -> None:
        """Add a Pod's entry, or replace it. A Pod that asks for no GPU is left out."""
        self.remove(uid)
        if entry.requested_gpus > 0:
            self._entries.setdefault(node, {})[uid] = entry
            self._nodes[uid] = node

    def remove(self, uid: str) -> None:
        """Remove a Pod's entry, if it has one."""
        node = self._nodes.pop(uid, None)
        if node is not None:
            del self._entries[node][uid]
            if not self._entries[node]:
                del self._entries[node]

    def holders(self, node: str) -> dict[str, list[str]]:
        """Return the names of the Pods on each device that is in use, by the device's key."""
        pods_by_key = defaultdict(list)
        for entry in self._entries_on(node):
            for key in entry.device_keys:
                pods_by_key[key].append(entry.pod_name)
        return {key: sorted(pods) for key, pods in sorted(pods_by_key.items())}

    def used(self, node: str) -> int:
        """Return how many of the node's GPUs are in use."""
        # A GPU from the device plugin has no key, and is never shared.
        without_key = sum(
            max(0, entry.requested_gpus - len(entry.device_keys))
            for entry in self._entries_on(node)
        )
        return len(self.holders(node)) + without_key

    def fits(self, node: str, gpu_count: int, entry: LedgerEntry) -> bool:
        """Return whether a Pod fits on a node with `gpu_count` GPUs. Sharing a used one is free."""
        shared = len(entry.device_keys & self.holders(node).keys())
        return entry.requested_gpus <= gpu_count - self.used(node) + shared

    def _entries_on(self, node: str) -> Iterable[LedgerEntry]:
        return self._entries.get(node, {}).values()
