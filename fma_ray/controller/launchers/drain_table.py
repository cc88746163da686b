"""This module decides when a draining node's engines are stopped, and when the node may end.

It does no I/O and has no clock. A node that is about to end is first only *ending*. It is
*evacuated* from when the scheduler is told to take its engines off it. That normally follows within
seconds, but the requests that its own gateway has queued get their engines first, since they cannot
wait for its successor. If the whole cluster is *closing*, no queued request has anywhere else to
go, so each node is evacuated only once none of them needs it.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from fma_ray.protocol.drain import DEFAULT_GRACE_PERIOD_S, DrainReport, DrainRequest
from fma_ray.scheduling import NodeWork
from fma_ray.units import plural

# The hooks of Pods that are deleted together begin within this time. Until it has passed, another
# node may be about to end too, and a pinned model would be started there in vain.
NOTICE_S = 4.0
# A gateway that has not called for this long is taken to be gone.
SILENCE_S = 15.0
# A controller that has restarted hears from every gateway within this time.
RESTART_S = 2.0
# Pinned models get this part of the grace period to start elsewhere. Their requests get the rest.
_REPLACEMENT_FRACTION = 0.5
# The queue of a node's own gateway holds up its evacuation for at most this part of that period.
_QUEUE_FRACTION = 0.25


@dataclass(kw_only=True)
class _Ending:
    report: DrainReport
    since_s: float
    has_queue: bool = False  # Some of its gateway's requests wait for engines.
    may_end: bool = False  # Its gateway has been told so.


class DrainTable:
    """The nodes that drain. `work_on` returns what the scheduler still has on a node."""

    def __init__(self, work_on: Callable[[str], NodeWork], now_s: float) -> None:
        self.evacuated: dict[str, float] = {}  # As in `NodesDraining`.
        self.closing = False
        self._work_on = work_on
        self._settled_s = now_s + RESTART_S
        self._head = ""
        self._ending: dict[str, _Ending] = {}
        self._heard_s: dict[str, float] = {}  # By node, when its gateway last called.

    @property
    def nodes(self) -> list[str]:
        return list(dict.fromkeys([*self._ending, *self.evacuated]))

    def is_ending(self, node: str) -> bool:
        return node in self._ending

    def request_for(self, node: str) -> DrainRequest | None:
        """Return the request for which the node's gateway has to drain, if there is one."""
        ending = self._ending.get(node)
        return ending.report.request if ending else self._cluster_request()

    def record_nodes(self, live: Collection[str], head: str) -> None:
        """Forget the nodes that are gone. A container that restarts is a new node to Ray."""
        self._head = head
        for table in (self.evacuated, self._ending, self._heard_s):
            for node in [node for node in table if node not in live]:
                del table[node]

    def record_gateway(self, node: str, now_s: float) -> None:
        self._heard_s[node] = now_s

    def record_report(self, report: DrainReport, now_s: float, *, has_queue: bool) -> None:
        self.record_gateway(report.node, now_s)
        first = _Ending(report=report, since_s=now_s - report.elapsed_s)
        ending = self._ending.setdefault(report.node, first)
        ending.report, ending.has_queue = report, has_queue

    def record_answer(self, node: str, *, may_end: bool) -> None:
        self._ending[node].may_end = may_end

    def evacuate(self, nodes: Iterable[str], now_s: float) -> None:
        """Evacuate nodes that need not be about to end."""
        for node in nodes:
            self.evacuated.setdefault(node, now_s + _REPLACEMENT_FRACTION * DEFAULT_GRACE_PERIOD_S)

    def put_back(self, node: str) -> None:
        self.evacuated.pop(node, None)

    def update(self, now_s: float) -> None:
        """Decide again whether the cluster is closing, and which nodes are evacuated."""
        if now_s < self._settled_s:
            return
        was_closing, gateways = self.closing, self._gateways(now_s)
        all_are_ending = self._head in self._ending and gateways <= self._ending.keys()
        self.closing = all_are_ending or self._cluster_request() is not None
        if self.closing and not was_closing:  # Requests that wait for another node get these back.
            for node, ending in self._ending.items():
                if not ending.may_end:
                    self.put_back(node)
            return
        all_have_left = all(
            node in self._ending and self._ending[node].report.has_left for node in gateways
        )
        for node, ending in self._ending.items():
            if self.closing:
                is_due = all_have_left and not self._work_on(node).waiting
            else:
                is_due = now_s >= self._evacuation_s(node, is_heard=node in gateways)
            if is_due:
                time_s = _REPLACEMENT_FRACTION * ending.report.request.grace_period_s
                self.evacuated.setdefault(node, ending.since_s + time_s)

    def waiting_for(self, node: str, now_s: float) -> str | None:
        """Say what the node's drain still waits for, or return None if it is over."""
        work, ending = self._work_on(node), self._ending.get(node)
        if work.pinned_models and node in self.evacuated:
            return f"{', '.join(work.pinned_models)} to start on another node"
        if requests := work.requests + work.waiting:
            return f"{plural(requests, 'request')} on its engines"
        if ending and node in self._gateways(now_s):
            if ending.report.requests:
                return f"{plural(ending.report.requests, 'request')} through its gateway"
            if not ending.report.has_left:
                return "its gateway's clients to leave"
        if ending and (node not in self.evacuated or now_s < self._settled_s):
            return "the other Pods that may be ending"
        if work.engines:
            return f"{plural(len(work.engines), 'engine')} to stop"
        if node == self._head and ending and (others := self._others_draining(node, now_s)):
            return f"{plural(others, 'other node')} to drain"
        return None

    def _evacuation_s(self, node: str, *, is_heard: bool) -> float:
        """Return when to evacuate a node that ends while the rest of the cluster goes on."""
        ending = self._ending[node]
        is_needed = not ending.report.has_left or (ending.has_queue and self._work_on(node).waiting)
        delay_s = _QUEUE_FRACTION * ending.report.request.grace_period_s
        return ending.since_s + max(NOTICE_S, delay_s if is_heard and is_needed else 0)

    def _others_draining(self, head: str, now_s: float) -> int:
        """Count the nodes that need the controller, and so the head, to finish their drains."""
        gateways = self._gateways(now_s)
        return sum(
            not ending.may_end and (node in gateways or bool(self._work_on(node).engines))
            for node, ending in self._ending.items()
            if node != head
        )

    def _cluster_request(self) -> DrainRequest | None:
        """Return the head's request if that is for all nodes. No worker can end the cluster."""
        head = self._ending.get(self._head)
        return head.report.request if head and head.report.request.whole_cluster else None

    def _gateways(self, now_s: float) -> set[str]:
        return {node for node, at_s in self._heard_s.items() if now_s < at_s + SILENCE_S}
