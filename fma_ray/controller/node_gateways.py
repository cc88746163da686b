"""This module keeps a gateway running on every node that asks for one.

Like launchers, these gateways outlive the controller, and a restarted controller finds them again.
It reaches Ray only through the GatewayRunner protocol, which `actors/cluster.py` implements.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from fma_ray.capacity.gateway_plan import GATEWAY_BYTES, nodes_to_vacate, parse_port
from fma_ray.capacity.launcher_plan import ClusterNode
from fma_ray.config import Config
from fma_ray.controller.context import Context
from fma_ray.errors import FmaError, UnreachableError
from fma_ray.protocol.node_gateway import NodeGatewayApi
from fma_ray.status import GatewayStatus

logger = logging.getLogger(__name__)

RESTART_DELAY_S = 0.2  # After a gateway has been lost. Ray needs a moment to free its name.
RETRY_DELAY_S = 3.0  # After a gateway could not be started.
START_TIMEOUT_S = 120.0
_ANSWER_TIMEOUT_S = 5.0

T = TypeVar("T")


class GatewayRunner(Protocol):
    """What the controller needs of Ray to keep gateways."""

    serve_node: str | None  # The node that has Serve's gateway, and so needs no other.

    async def start_gateway(self, node: str, port: int, config: Config) -> NodeGatewayApi:
        """Return the node's gateway. One that is already running is kept, with its requests."""

    async def kill_gateway(self, node: str) -> None:
        """End the node's gateway, if it exists."""


@dataclass(kw_only=True)
class _NodeGateway:
    node: ClusterNode
    keeping: asyncio.Task[None] = field(init=False)
    api: NodeGatewayApi | None = None  # This and `status` are set while it listens.
    status: GatewayStatus | None = None
    problem: str | None = None  # Why it could not be started.
    is_retiring: bool = False


class NodeGateways:
    """Reconciles the gateways with the cluster's nodes. Without a `runner`, there are none."""

    def __init__(self, context: Context, runner: GatewayRunner | None) -> None:
        self._runner = runner
        self._registry = context.registry
        self._tasks = context.tasks
        self._by_node: dict[str, _NodeGateway] = {}
        self._asking: set[str] = set()  # The nodes that have the label.
        self._vacated: set[str] = set()

    @property
    def all_listen(self) -> bool:
        return all(gateway.api for gateway in self._by_node.values())

    @property
    def statuses(self) -> list[GatewayStatus]:
        listening = (gateway.status for gateway in self._by_node.values() if gateway.status)
        return sorted(listening, key=lambda status: (status.name, status.port))

    @property
    def notes(self) -> list[str]:
        return [
            f"{gateway.node.name} has no gateway: {gateway.problem}"
            for gateway in self._by_node.values()
            if gateway.problem
        ]

    def memory_bytes(self, node: str) -> int:
        """Return how much of the node's memory is set aside for its gateway."""
        return GATEWAY_BYTES if node in self._asking else 0

    def reconcile(self, nodes: Sequence[ClusterNode], released: Collection[str]) -> None:
        """Follow the live `nodes`, of which `released` are left to Ray's autoscaler."""
        if not (runner := self._runner):
            return
        asking = [n for n in nodes if n.gateway_port is not None and n.id != runner.serve_node]
        self._asking = {node.id for node in asking}
        min_nodes = self._registry.expected_workers
        self._vacated = nodes_to_vacate(nodes, released, min_nodes, self._vacated)
        for node_id, gateway in list(self._by_node.items()):
            if node_id not in self._asking:
                self._by_node.pop(node_id).keeping.cancel()
                self._tasks.spawn(runner.kill_gateway(node_id))  # Ray may not have placed it yet.
            elif node_id in self._vacated and gateway.api and not gateway.is_retiring:
                gateway.is_retiring = True
                self._tasks.spawn(_retire(gateway.api))
        for node in asking:
            if node.id not in self._by_node and node.id not in self._vacated:
                gateway = self._by_node[node.id] = _NodeGateway(node=node)
                gateway.keeping = self._tasks.spawn(self._keep_running(runner, gateway))

    async def active_requests(self) -> int:
        """Return how many inference requests these gateways hold together."""
        return sum(await self._ask_all(lambda api: api.active_requests()))

    async def stop(self) -> None:
        """Stop every gateway, which delivers its last records, and start no other."""
        self._runner = None
        for gateway in self._by_node.values():
            gateway.keeping.cancel()
        await self._ask_all(lambda api: api.stop())

    async def _keep_running(self, runner: GatewayRunner, gateway: _NodeGateway) -> None:
        """Start one gateway, and replace it whenever it ends, until its node is to be vacated."""
        node = gateway.node
        while node.id not in self._vacated:
            try:
                await self._run_once(runner, gateway)
            except Exception as error:
                problem = error.detail if isinstance(error, UnreachableError) else str(error)
                if problem != gateway.problem:
                    logger.error("%s has no gateway: %s", node.name, problem)
                gateway.problem = problem
            await asyncio.sleep(RETRY_DELAY_S if gateway.problem else RESTART_DELAY_S)
        del self._by_node[node.id]

    async def _run_once(self, runner: GatewayRunner, gateway: _NodeGateway) -> None:
        """Start or find a node's gateway, and return when it has ended or is out of reach."""
        node = gateway.node
        port = parse_port(node.gateway_port or "")
        api = await runner.start_gateway(node.id, port, self._registry.current.config)
        try:
            pid = await asyncio.wait_for(api.pid(), START_TIMEOUT_S)
        except TimeoutError:
            await runner.kill_gateway(node.id)
            message = f"Ray has not started it within {START_TIMEOUT_S:g} s."
            raise FmaError("unavailable", message) from None
        gateway.api, gateway.problem = api, None
        gateway.status = GatewayStatus(node=node.id, name=node.name, port=port, pid=pid)
        try:
            await api.wait_stopped()
        except UnreachableError:
            # It is not killed, because it may still be serving behind a broken connection.
            logger.error("The gateway on %s was lost. If it has died, it is replaced.", node.name)
            return
        finally:
            gateway.api, gateway.status, gateway.is_retiring = None, None, False
        await runner.kill_gateway(node.id)

    async def _ask_all(self, question: Callable[[NodeGatewayApi], Awaitable[T]]) -> list[T]:
        """Call every gateway that listens, and return the answers that come in time."""
        apis = [gateway.api for gateway in self._by_node.values() if gateway.api]
        calls = (asyncio.wait_for(question(api), _ANSWER_TIMEOUT_S) for api in apis)
        answers = await asyncio.gather(*calls, return_exceptions=True)
        return [answer for answer in answers if not isinstance(answer, BaseException)]


async def _retire(api: NodeGatewayApi) -> None:
    with suppress(FmaError):  # It may be killed between stopping and answering.
        await api.retire()
