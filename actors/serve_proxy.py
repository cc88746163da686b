"""Keeping requests off Serve's proxy, where the gateway listens on a port of its own.

With direct ingress, Serve still starts a proxy on a second port, and has no setting against it. A
reply that goes through it has no backpressure: the gateway would hold all that a slow client has
not read. This uses names that are private to Ray 2.61.
"""

from typing import Any
from unittest.mock import patch

from ray import serve
from ray.serve._private import controller, proxy_state
from ray.serve._private.constants import RAY_SERVE_ENABLE_DIRECT_INGRESS
from ray.serve._private.http_util import ASGIReceiveProxy

from fma_ray import asgi
from fma_ray.errors import FmaError


def start_serve(host: str, env: dict[str, str]) -> None:
    """Start Serve with no proxy. `env` is for its controller, and replicas listen on `host`."""
    with patch.object(controller, "ServeController", ServeController):
        serve.start(
            http_options={"host": host},
            controller_options={"runtime_env": {"env_vars": env}} if env else None,
        )


class ServeController(controller.ServeController):
    """Serve's controller, which finds no node to put a proxy on."""

    async def __init__(self, **options: Any) -> None:  # type: ignore[misc]
        manager: Any = proxy_state.ProxyStateManager
        manager._get_target_nodes = lambda *_: []
        await super().__init__(**options)


def refusing_proxied_requests(app: asgi.App) -> asgi.App:
    """Wrap the gateway for a Serve that KubeRay has started, whose proxy we cannot leave out."""

    async def direct_only(scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        if scope["type"] == "http" and isinstance(receive, ASGIReceiveProxy):
            message = "This is the port of Ray Serve's proxy. Use the gateway's own port."
            return await asgi.send_error(send, FmaError("forbidden", message))
        return await app(scope, receive, send)

    return direct_only if RAY_SERVE_ENABLE_DIRECT_INGRESS else app
