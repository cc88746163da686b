"""Two corrections to the ports that a Serve replica opens. Serve has no setting for either.

Both replace names that are private to Ray 2.61, inside the gateway's own process only.
"""

import socket
from types import SimpleNamespace
from typing import Any

import ray
from ray.serve._private import http_util, replica

from fma_ray import ports


def correct_ports() -> None:
    """Call from the deployment's constructor, which runs before the replica listens."""
    _keep_grpc_on_the_node_address()
    _reuse_the_http_port()


def _keep_grpc_on_the_node_address() -> None:
    """Serve opens a port for calls between deployments on all interfaces, even on a local Ray."""
    module: Any = replica
    add_port = module.add_port_to_grpc_server
    address = ports.address(ray.util.get_node_ip_address(), 0)
    module.add_port_to_grpc_server = lambda server, _: add_port(server, address)


def _reuse_the_http_port() -> None:
    """Without SO_REUSEADDR, the last run's closed connections block the port for a minute."""

    def reusable(family: int, kind: int) -> socket.socket:
        sock = socket.socket(family, kind)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return sock

    module: Any = http_util
    module.socket = SimpleNamespace(**{**vars(socket), "socket": reusable})
