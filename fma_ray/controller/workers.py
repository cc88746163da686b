"""This module notices when the cluster has fewer workers than the Helm chart asks for.

That is so after an install, while an upgrade hands the GPUs to a new cluster, and while a worker is
replaced. A request that finds no device then waits for the worker, instead of being refused.
"""

import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from fma_ray.capacity.launcher_plan import ClusterNode, LauncherPlan
from fma_ray.controller.context import Context
from fma_ray.scheduling import events
from fma_ray.units import plural


def describe_missing(expected: Mapping[str, int], usable: Sequence[ClusterNode]) -> str | None:
    """Say which groups have fewer `usable` workers than `expected`, or return None if none has."""
    present = Counter(node.group for node in usable)
    short = [
        f"the group {group} has {present[group]} of its {plural(count, 'worker')}"
        for group, count in sorted(expected.items())
        if present[group] < count
    ]
    return " and ".join(short) or None


class ExpectedWorkers:
    """Compares the nodes with `registry.expected_workers`, and keeps the scheduler told."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._nodes: Sequence[ClusterNode] = ()
        self._plans: Sequence[LauncherPlan] = ()
        self._had_launcher: set[str] = set()  # Nodes.
        self._missing: str | None = None
        self.changed_s = time.monotonic()  # When a worker last came or went.

    @property
    def notes(self) -> list[str]:
        if not (missing := self.missing()):
            return []
        return [
            f"Workers are missing: {missing}. If that lasts, `kubectl describe pods` says why a "
            "Pod is not running."
        ]

    def expect(self, workers: Mapping[str, int]) -> None:
        """Take the least number of workers in each group."""
        self._context.registry.save_expected_workers(workers)
        self.missing()

    def on_nodes(self, nodes: Sequence[ClusterNode], plans: Sequence[LauncherPlan]) -> None:
        """Take the live nodes, and the launchers that they should have."""
        if {node.id for node in nodes} != {node.id for node in self._nodes}:
            self.changed_s = time.monotonic()
        self._nodes, self._plans = nodes, plans
        self.missing()

    def missing(self) -> str | None:
        """Say which workers are missing now, or return None. The scheduler hears of any change."""
        unusable = self._unusable_nodes()
        usable = [node for node in self._nodes if node.id not in unusable]
        missing = describe_missing(self._context.registry.expected_workers, usable)
        if self._context.launchers.closing:  # No worker comes to a cluster that is being deleted.
            missing = None
        if missing != self._missing:
            self._missing, self.changed_s = missing, time.monotonic()
            self._context.handle(events.WorkersMissing(missing is not None))
        return missing

    def due_s(self, timeout_s: float) -> float:
        """Return until when to wait for the workers that were last found missing, or 0 for none.

        Unlike `missing`, this does not look at every node, so each request may call it.
        """
        return self.changed_s + timeout_s if self._missing else 0.0

    def _unusable_nodes(self) -> Collection[str]:
        """Return the nodes that drain, wait for a launcher, or have lost theirs.

        A node whose launcher has never started is not among them, since waiting would not help.
        """
        launchers = self._context.launchers
        attached = {launcher.node for launcher in launchers.attached.values()}
        planned = {plan.node for plan in self._plans}
        self._had_launcher = (self._had_launcher | attached) & planned
        joining = launchers.joining
        awaited = {plan.node for plan in self._plans if plan.id in joining}
        return launchers.draining_nodes | awaited | (self._had_launcher - attached)
