"""Decides which nodes of a cluster get a gateway, and how much memory is set aside for one.

Ray Serve cannot keep one replica on each node. So only the first gateway is Serve's, and any other
node asks for its own by a label.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from fma_ray.capacity.launcher_plan import ClusterNode
from fma_ray.errors import FmaError

PORT_LABEL = "fma-ray/gateway-port"
# This comes out of the `host_memory` of a node that has a gateway. docs/sizing.md has the figures.
GATEWAY_BYTES = 256 * 2**20


def parse_port(label: str) -> int:
    """Return the port in the value of a node's PORT_LABEL."""
    if not (label.isdecimal() and 0 < int(label) < 2**16):
        message = f"The label {PORT_LABEL} should be a port from 1 to 65535, and is {label!r}."
        raise FmaError("invalid_request", message)
    return int(label)


def nodes_to_vacate(
    nodes: Sequence[ClusterNode],
    released: Collection[str],
    min_nodes: Mapping[str, int],
    vacated: Collection[str],
) -> set[str]:
    """Return the `released` nodes that should lose their gateways, so that Ray can remove them.

    Ray's autoscaler removes no node that runs an actor. Nor does it take a worker group below its
    minimum in `min_nodes`, so that many keep their gateways, and their Pods stay Ready. The nodes
    that are already `vacated` are chosen first.
    """
    spare = Counter(node.group for node in nodes)
    spare.subtract(min_nodes)
    chosen = set()
    for node in sorted(nodes, key=lambda node: (node.id not in vacated, node.id)):
        if node.id in released and spare[node.group] > 0:
            spare[node.group] -= 1
            chosen.add(node.id)
    return chosen
