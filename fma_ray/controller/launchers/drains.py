"""This module serves the drains of nodes, which their hooks or an administrator ask for.

`drain_table.py` makes the decisions. Here they reach the scheduler, the event log and the status.
"""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from fma_ray.capacity.launcher_plan import ClusterNode
from fma_ray.controller.context import Context
from fma_ray.controller.launchers.drain_table import DrainTable
from fma_ray.controller.model_set import model_name
from fma_ray.controller.observability.event_log import EventLog
from fma_ray.controller.open_calls import OpenCalls
from fma_ray.controller.request_log import RequestLogService
from fma_ray.controller.workers import ExpectedWorkers
from fma_ray.errors import FmaError
from fma_ray.protocol.drain import DrainApi, DrainProgress, DrainReport, DrainRequest
from fma_ray.protocol.routing import Route
from fma_ray.protocol.waits import WaitCause
from fma_ray.scheduling import NodeWork, actions, events
from fma_ray.tasks import until

logger = logging.getLogger(__name__)

_LONG_POLL_S = 5.0  # Well within the table's SILENCE_S.
# Reports lead to decisions at most this often, since all nodes of a large cluster may send them.
_UPDATE_INTERVAL_S = 0.1
# A new controller does not know a node's engines until its launcher has reported. One that hangs
# holds up a drain for this long.
_SYNC_TIMEOUT_S = 30.0


class NodeDrains(DrainApi):
    """The controller's DrainApi. It goes on with the drains that an earlier controller saved."""

    def __init__(
        self,
        context: Context,
        *,
        workers: ExpectedWorkers,
        open_calls: OpenCalls,
        engine_routes: Mapping[str, Route],
        event_log: EventLog,
        request_log: RequestLogService,
    ) -> None:
        self._context = context
        self._engine_routes = engine_routes
        self._event_log = event_log
        self._request_log = request_log
        self._workers = workers
        self._open_calls = open_calls
        self._created_s = time.monotonic()
        self._table = DrainTable(self._work_on, self._created_s)
        self._updated_s = self._created_s
        self._nodes: dict[str, ClusterNode] = {}
        self._sent = events.NodesDraining({})
        self._logged: dict[str, bool] = {}  # By node, whether the end of its drain is logged too.
        self._reported = asyncio.Event()
        self._table.evacuate(context.registry.draining_nodes, self._created_s)
        self._update()

    @property
    def notes(self) -> list[str]:
        notes = ["The whole cluster is ending."] if self._table.closing else []
        for node in self._table.nodes:
            name = self._name(node)
            if waiting_for := self._waiting_for(node):
                notes.append(f"Node {name} is draining. It waits for {waiting_for}.")
            elif self._table.is_ending(node):
                notes.append(f"Node {name} is drained, and its Pod may end.")
            else:
                notes.append(f"Node {name} is drained. `fma drain --undo {name}` puts it back.")
        return notes

    def on_nodes(self, nodes: Sequence[ClusterNode]) -> None:
        """Take the cluster's live nodes."""
        self._nodes = {node.id: node for node in nodes}
        head = next((node.id for node in nodes if node.is_head), "")
        self._table.record_nodes(self._nodes.keys(), head)
        self._update()

    async def await_drain(self, node: str) -> DrainRequest | None:
        """Note that `node` has a gateway. Return a request if that has to drain, or else None."""
        table = self._table
        table.record_gateway(node, time.monotonic())
        await until(self._reported, lambda: bool(table.request_for(node)), _LONG_POLL_S)
        return table.request_for(node)

    async def report_drain(self, report: DrainReport) -> DrainProgress:
        """Take the state of a draining gateway, and say what its node still waits for."""
        node, now_s = report.node, time.monotonic()
        if not self._table.is_ending(node):
            self._reported.set()
        queued = self._open_calls.queued_by(report.gateway)
        self._table.record_report(report, now_s, has_queue=bool(queued))
        if now_s >= self._updated_s + _UPDATE_INTERVAL_S:
            self._update()
        if node in self._table.evacuated and self._context.queries.node(node):
            self._refuse_waits_for_nodes(queued)
        waiting_for = self._waiting_for(node)
        self._table.record_answer(node, may_end=waiting_for is None)
        if waiting_for is None:
            self._log_drained(node)
            if node in self._nodes and self._nodes[node].is_head:
                await self._request_log.write_gpu_time()
        routes = map(self._engine_routes.get, self._work_on(node).engines)
        return DrainProgress(waiting_for=waiting_for, engines=tuple(filter(None, routes)))

    def drain(self, name: str) -> str | None:
        """Take the engines off a node, if that has not begun. Return what the drain waits for."""
        node = self._find(name)
        self._table.evacuate([node], time.monotonic())
        self._update()
        return self._waiting_for(node)

    def undrain(self, name: str) -> None:
        node = self._find(name)
        if self._table.is_ending(node):
            message = f"The preStop hook of {name} has run, and that cannot be undone."
            raise FmaError("invalid_request", f"{message} Delete its Pod to get a new one.")
        self._table.put_back(node)
        if self._logged.pop(node, None) is not None:
            self._log(f"Node {self._name(node)} is back in use.")
        self._update()

    def _update(self) -> None:
        table, context = self._table, self._context
        self._updated_s = time.monotonic()
        table.update(self._updated_s)
        self._log_changes()
        event = events.NodesDraining(dict(table.evacuated), table.closing)
        if event != self._sent:
            self._sent = event
            context.launchers.set_draining(set(event.nodes), closing=event.closing)
            context.registry.save_draining_nodes(event.nodes)
            self._workers.missing()  # First, so that requests without a place wait for a worker.
            context.handle(event)

    def _refuse_waits_for_nodes(self, queued: Mapping[str, str]) -> None:
        """Refuse those of an ending worker's requests that wait for another node to join.

        KubeRay replaces a worker only once it is gone, so each would wait for the other. Through
        another gateway, the same request can wait.
        """
        for waiter, model in queued.items():
            wait = self._context.queries.wait_of(model)
            if wait and wait.cause in (WaitCause.WORKER, WaitCause.DEVICE):
                message = (
                    f"This gateway's node is draining, and no other has room for {model} yet. "
                    "Connect again, to wait at another gateway."
                )
                self._open_calls.withdraw(waiter, FmaError("unavailable", message, retry_after_s=1))

    def _log_changes(self) -> None:
        nodes = self._table.nodes
        self._logged = {node: is_over for node, is_over in self._logged.items() if node in nodes}
        if self._table.closing and not self._sent.closing:
            self._log("The whole cluster is ending, so only its present requests are served.")
        for node in nodes:
            if node not in self._logged:
                self._logged[node] = False
                self._log(f"Node {self._name(node)} is draining.")
            elif not (self._logged[node] or self._waiting_for(node)):
                self._log_drained(node)

    def _log_drained(self, node: str) -> None:
        if not self._logged.get(node):
            self._logged[node] = True
            self._log(f"Node {self._name(node)} is drained.")

    def _log(self, reason: str) -> None:
        logger.info("%s", reason)
        kind = actions.EventKind.NODE
        self._event_log.add(
            actions.RecordEvent(model="", engine="", devices=(), kind=kind, reason=reason)
        )

    def _waiting_for(self, node: str) -> str | None:
        now_s = time.monotonic()
        if not self._context.synced.is_set() and now_s < self._created_s + _SYNC_TIMEOUT_S:
            return "the launchers to report their engines"
        return self._table.waiting_for(node, now_s)

    def _work_on(self, node: str) -> NodeWork:
        work = self._context.queries.node_work(node, time.monotonic())
        return replace(work, pinned_models=tuple(map(model_name, work.pinned_models)))

    def _name(self, node: str) -> str:
        """Return the node's host name if that is unique. Under KubeRay, it is its Pod's name."""
        with suppress(KeyError):
            name = self._nodes[node].name
            if sum(other.name == name for other in self._nodes.values()) == 1:
                return name
        return node

    def _find(self, name: str) -> str:
        """Return the id of the node that has this id, host name or launcher."""
        launchers = self._context.launchers.attached.values()
        found = {node.id for node in self._nodes.values() if name in (node.id, node.name)}
        found |= {each.node for each in launchers if name in (each.id, each.node, each.node_name)}
        if len(found) == 1:
            return found.pop()
        problem = "Several nodes are" if found else "No node is"
        advice = "Give the id of one of its launchers, as `fma status` shows it."
        code = "invalid_request" if found else "not_found"
        raise FmaError(code, f"{problem} called {name[:200]!r}. {advice}")
