"""The messages with which a node is drained, between its hook, its gateway and the controller.

The hook, `fma prestop`, connects to its gateway's Unix socket and sends a `DrainRequest` as a line
of JSON. The gateway answers with lines that say what the drain waits for, and then with `DRAINED`.
"""

from dataclasses import dataclass
from typing import Protocol

from fma_ray.protocol.routing import Route

SOCKET_VARIABLE = "FMA_DRAIN_SOCKET"
DRAINED = "The node is drained."
DEFAULT_GRACE_PERIOD_S = 600.0


@dataclass(frozen=True, kw_only=True)
class DrainRequest:
    """Says that a node is about to end."""

    grace_period_s: float = DEFAULT_GRACE_PERIOD_S  # It is killed after this long.
    whole_cluster: bool = False  # All other nodes end with it. Only the head may say so.


@dataclass(frozen=True, kw_only=True)
class DrainReport:
    """The state of a draining node's gateway. It says all, since the controller may be new."""

    node: str
    gateway: str  # Its id, as in `RoutingApi.acquire`.
    request: DrainRequest
    elapsed_s: float
    has_left: bool  # Its clients have moved to other gateways.
    requests: int  # Those that it still holds. With none, it has delivered all its records.


@dataclass(frozen=True, kw_only=True)
class DrainProgress:
    """The controller's answer to a report."""

    waiting_for: str | None  # None once the node may end.
    engines: tuple[Route, ...] = ()  # The node's, which the gateway asks if the controller is away.


class DrainApi(Protocol):
    """What a gateway calls, if its node has a hook."""

    async def await_drain(self, node: str) -> DrainRequest | None: ...
    async def report_drain(self, report: DrainReport) -> DrainProgress: ...
