"""Every use that fma-ray makes of something private to Ray is in this module.

Each says what it does, and why Ray has no public way to do it. They are the reason why Ray is
pinned to one minor release: read them against Ray's source before widening that range.

Each function imports what it needs. Importing this module therefore neither loads Ray before its
variables are set, nor loads Serve into the actors that do not use it.
"""

import asyncio
import socket
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from fma_ray import asgi, ports
from fma_ray.cluster.names import NAMESPACE
from fma_ray.errors import FmaError

# Nodes and the key-value store

# Only the head node has this resource. No public label or option means "on the head".
HEAD_RESOURCE = "node:__internal_head__"


def log_directory(node: Mapping[str, Any]) -> Path:
    """Return the directory whose files Ray's dashboard lists for `node`, from `ray.nodes()`.

    Ray does not publish the path. It is in the session's directory, as is the raylet's socket.
    """
    return Path(node["RayletSocketName"]).parents[1] / "logs"


def kv_get(key: str) -> bytes | None:
    """Read a value from the key-value store on Ray's head.

    That store outlives every actor and ends with the cluster. Ray has no public one.
    """
    from ray.experimental import internal_kv

    return internal_kv._internal_kv_get(key, namespace=NAMESPACE)


def kv_put(key: str, value: str) -> None:
    """Write a value for `kv_get`. This call blocks."""
    from ray.experimental import internal_kv

    internal_kv._internal_kv_put(key, value, namespace=NAMESPACE)


# Starting a local Ray

_AGENT_HTTP_PORT = "dashboard_agent_listen_port"
AGENT_PORT_NAMES = (
    _AGENT_HTTP_PORT,
    "metrics_agent_port",
    "metrics_export_port",
    "runtime_env_agent_port",
)


def prevent_cloud_detection(home: Path) -> None:
    """Keep a Ray that has `home` as its HOME from calling the clouds' metadata addresses.

    Ray's dashboard process asks them where it runs, even with usage statistics off, unless this
    file of the cluster launcher's already names a provider.
    """
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")


def init_on_loopback(agent_ports: Mapping[str, int], **options: Any) -> Any:
    """Start a Ray by `ray.init(**options)`, with three settings that it has no public option for.

    - The node's address is loopback, rather than this machine's outside address.
    - Its agents use `agent_ports`, which has a port for each of AGENT_PORT_NAMES.
    - It runs no autoscaler and no log forwarder. They would take 90 MiB to do nothing, because
      there is one node and the driver asks for no logs.
    """
    import ray
    from ray._private import parameter

    stock_parameters = parameter.RayParams
    overrides: dict[str, Any] = {"no_monitor": True, "include_log_monitor": False, **agent_ports}

    def node_parameters(**given: Any) -> Any:
        return stock_parameters(**given | overrides)

    with (
        patch.object(parameter, "RayParams", node_parameters),
        raylet_knows_agent_port(agent_ports[_AGENT_HTTP_PORT]),
    ):
        return ray.init(address="local", _node_ip_address="127.0.0.1", **options)


def raylet_knows_agent_port(http_port: int) -> AbstractContextManager[object]:
    """Tell a raylet that starts in the block its agent's HTTP port, so that it need not wait.

    The raylet has a flag for that, but Ray passes the port only to the agent.
    """
    from ray._private import services

    stock_start = services.start_ray_process

    def start_process(command: list[str], process_type: str, *args: Any, **kwargs: Any) -> Any:
        if process_type == "raylet":
            command = [*command, f"--{_AGENT_HTTP_PORT}={http_port}"]
        return stock_start(command, process_type, *args, **kwargs)

    return patch.object(services, "start_ray_process", start_process)


# Finding and starting Serve


@dataclass(frozen=True, kw_only=True)
class RunningServe:
    """A Serve instance that was on the cluster before fma-ray came."""

    host: str
    port: int
    route_prefixes: dict[str, str | None]  # By the names of its applications.


def find_serve() -> RunningServe | None:
    """Describe the cluster's Serve instance, if it has one.

    `serve.status()` gives neither the HTTP address nor the applications' route prefixes.
    """
    from ray.serve.context import _get_global_client

    client = _get_global_client(raise_if_no_controller_running=False)
    if client is None:
        return None
    applications = client.get_serve_details()["applications"]
    return RunningServe(
        host=str(client.http_config.host),
        port=client.http_config.port,
        route_prefixes={name: details["route_prefix"] for name, details in applications.items()},
    )


def start_serve_without_proxy(host: str, env: dict[str, str]) -> None:
    """Start Serve with no HTTP proxy. Replicas listen on `host`, and its controller gets `env`.

    With direct ingress, Serve still starts a proxy on a second port, and has no setting against
    it. A response that goes through the proxy has no backpressure, so the gateway would hold all
    that a slow client has not read.
    """
    from ray import serve
    from ray.serve._private import api, controller, default_impl, proxy_state

    class ServeController(controller.ServeController):
        """Serve's controller, changed so that it finds no node to put a proxy on."""

        async def __init__(self, **options: Any) -> None:  # type: ignore[misc]
            manager: Any = proxy_state.ProxyStateManager
            manager._get_target_nodes = lambda *_: []
            await super().__init__(**options)

    def actor_class(**options: Any) -> Any:
        # This patch has to end before Ray pickles the class. Otherwise Ray copies the base class
        # too, with the settings of this process in place of `env`.
        with patch.object(controller, "ServeController", ServeController):
            return default_impl.get_controller_impl(**options)

    with patch.object(api, "get_controller_impl", actor_class):
        serve.start(
            http_options={"host": host},
            controller_options={"runtime_env": {"env_vars": env}} if env else None,
        )


def refuse_proxied_requests(app: asgi.App) -> asgi.App:
    """Wrap `app` so that it refuses requests that came through Serve's proxy.

    This is for a Serve that KubeRay has started, whose proxy cannot be left out. Only the type of
    a request's `receive` shows which way it came.
    """
    from ray.serve._private.constants import RAY_SERVE_ENABLE_DIRECT_INGRESS
    from ray.serve._private.http_util import ASGIReceiveProxy

    async def direct_only(scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        if scope["type"] == "http" and isinstance(receive, ASGIReceiveProxy):
            message = "This is the port of Ray Serve's proxy. Use the gateway's own port."
            return await asgi.send_error(send, FmaError("forbidden", message))
        return await app(scope, receive, send)

    return direct_only if RAY_SERVE_ENABLE_DIRECT_INGRESS else app


# The gateway's Serve replica


def patch_serve_replica(
    http_protocol: type[asyncio.Protocol], request_ids: Callable[[asgi.App], asgi.App]
) -> None:
    """Change how this process's Serve replica listens and reads requests, for good.

    Serve has no setting for any of these changes. Call this from the deployment's constructor,
    which runs before the replica listens. uvicorn then parses requests with `http_protocol`,
    and the middleware `request_ids` gives them their ids in place of Serve's own.
    """
    http_util = import_module("ray.serve._private.http_util")
    replica = import_module("ray.serve._private.replica")
    _keep_grpc_on_the_node_address(replica)
    _reuse_the_http_port(http_util)
    _configure_uvicorn(http_util, http_protocol)
    vars(http_util)["RequestIdMiddleware"] = request_ids
    _transcode_headers(replica)
    _read_expected_bodies_on_demand(replica)


def _keep_grpc_on_the_node_address(replica: Any) -> None:
    """Bind the port for calls between deployments to the node's address.

    Serve opens it on all interfaces, even on a local Ray.
    """
    import ray

    add_port = replica.add_port_to_grpc_server
    address = ports.address(ray.util.get_node_ip_address(), 0)
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, address)


def _reuse_the_http_port(http_util: Any) -> None:
    """Set SO_REUSEADDR, or the last run's closed connections would block the port for a minute."""

    def reusable_socket(family: int, kind: int) -> socket.socket:
        listener = socket.socket(family, kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return listener

    http_util.socket = SimpleNamespace(**vars(socket) | {"socket": reusable_socket})


def _configure_uvicorn(http_util: Any, http_protocol: type[asyncio.Protocol]) -> None:
    import uvicorn

    # Nothing here uses the client's address, so X-Forwarded-For need not be parsed.
    config = partial(uvicorn.Config, http=http_protocol, proxy_headers=False, server_header=False)
    http_util.uvicorn = SimpleNamespace(**vars(uvicorn) | {"Config": config})


def _transcode_headers(replica: Any) -> None:
    """Hand Serve only UTF-8 headers. It decodes several of them, and answers 500 if it cannot."""
    from ray.serve._private.http_util import start_asgi_http_server

    async def start_server(app: Any, *args: Any, **options: Any) -> Any:
        async def with_utf8_headers(scope: Any, receive: Any, send: Any) -> None:
            scope["headers"] = [
                (name, value if value.isascii() else _as_utf8(value))
                for name, value in scope["headers"]
            ]
            await app(scope, receive, send)

        return await start_asgi_http_server(with_utf8_headers, *args, **options)

    replica.start_asgi_http_server = start_server


def _as_utf8(value: bytes) -> bytes:
    try:
        return value.decode().encode()
    except UnicodeDecodeError:
        return value.decode("latin-1").encode()


def _read_expected_bodies_on_demand(replica: Any) -> None:
    """Read the body of a request with an `Expect` header only once the gateway asks for it.

    Serve reads ahead, and the first read sends `100 Continue`. The client would then upload a body
    that the gateway refuses by its headers alone.
    """
    from ray.serve._private.direct_ingress_http_util import ASGIDIReceiveProxy

    class ReceiveOnDemand(ASGIDIReceiveProxy):
        def __init__(self, scope: Any, receive: Any, loop: asyncio.AbstractEventLoop) -> None:
            super().__init__(scope, receive, loop)
            self._server_loop = asyncio.get_running_loop()
            self._wanted = asyncio.Event()

        async def _fetch_until_disconnect(self) -> Any:
            await self._wanted.wait()
            return await super()._fetch_until_disconnect()  # type: ignore[no-untyped-call]

        async def __call__(self) -> asgi.Message:
            self._server_loop.call_soon_threadsafe(self._wanted.set)
            return await super().__call__()

    def receiver(scope: Any, receive: Any, loop: asyncio.AbstractEventLoop) -> ASGIDIReceiveProxy:
        if asgi.header(scope["headers"], b"expect"):
            return ReceiveOnDemand(scope, receive, loop)
        return ASGIDIReceiveProxy(scope, receive, loop)

    replica.ASGIDIReceiveProxy = receiver
