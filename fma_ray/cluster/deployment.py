"""This module deploys the application to a Ray cluster for `fma serve`, and removes it afterwards.

Under the Helm chart KubeRay deploys the application, and none of this runs.
"""

import os
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fma_ray import ports
from fma_ray.cluster import names, ray_internals
from fma_ray.cluster.joined import joined_ray
from fma_ray.cluster.local import local_ray
from fma_ray.cluster.serve_env import fast_path_env
from fma_ray.errors import FmaError
from fma_ray.processes import watchdog

PUBLIC_ADVICE = "Set FMA_API_KEY, or pass --insecure."
# This is long enough for a frozen controller to be killed and replaced.
_CONTROLLER_TIMEOUT_S = watchdog.TIMEOUT_S + 15

# Writes the admin token for the gateway's host and port, and yields its file. It is called before
# the gateway starts, so that a command which finds the gateway also finds the token.
PublishToken = Callable[[str, int], AbstractContextManager[Path]]


class ServeError(FmaError):
    """Serve did not start the gateway. Serve gives no cause when a replica fails to start."""


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """Where a deployed gateway listens, and what else `fma serve` tells the user about it."""

    host: str
    port: int
    dashboard_url: str | None
    fast_path: bool  # Whether the gateway has a port of its own, rather than Serve's proxy.
    token_file: Path


@contextmanager
def on_own_ray(
    arguments: dict[str, Any], host: str, port: int, published: PublishToken, *, use_gpus: bool
) -> Iterator[Deployment]:
    """Start a local Ray, and serve on it for the duration of the block.

    `port` must be free. `arguments` are the fields of `actors.app.Arguments`.
    """
    os.environ.update(fast_path_env(port))  # All of Ray's processes inherit these.
    with (
        ports.reserved(host, port),  # Or an engine could get it, while no gateway listens.
        local_ray(use_gpus=use_gpus) as dashboard_url,
        published(host, port) as token_file,
    ):
        try:
            pkgutil.resolve_name(names.CONTROLLER_STARTER)(arguments)
            ray_internals.start_serve_without_proxy(host, {})
            _run_application(arguments, {})
            yield Deployment(
                host=host,
                port=port,
                dashboard_url=dashboard_url,
                fast_path=True,
                token_file=token_file,
            )
        except ServeError:
            # This raises a clearer error if something took the port while Ray was starting.
            ports.free_port(host, port)
            raise
        finally:
            _end_engines()


@contextmanager
def on_joined_ray(
    arguments: dict[str, Any],
    host: str,
    port: int,
    address: str,
    published: PublishToken,
    *,
    may_be_public: bool,
) -> Iterator[Deployment]:
    """Serve on the Ray at `address` for the duration of the block, and leave it as it was found.

    If that Ray already runs Serve, the gateway is at Serve's address, and not at `host` and `port`.
    No other node listens, unless it has the label that asks for a gateway.
    """
    with joined_ray(address) as dashboard_url, ExitStack() as undo:
        from ray import serve

        existing = ray_internals.find_serve()
        if existing:  # Its mode and its address were fixed when it started.
            _check_can_share(existing, may_be_public=may_be_public)
            host, port = existing.host, existing.port
            env = {}
            access = replace(arguments["access"], on_loopback=ports.is_loopback(host))
            arguments = arguments | {"access": access}
        else:
            port = undo.enter_context(ports.reserved(host, port))
            env = fast_path_env(port)
        token_file = undo.enter_context(published(host, port))
        # These run in reverse order. The gateway goes first, or it would restart the controller.
        undo.callback(_kill_actors)
        undo.callback(_end_engines)
        if existing:
            undo.callback(serve.delete, names.APPLICATION)
        else:
            undo.callback(serve.shutdown)
            ray_internals.start_serve_without_proxy(host, env)
        _run_application(arguments | {"gateway_host": host}, env)
        yield Deployment(
            host=host,
            port=port,
            dashboard_url=dashboard_url,
            fast_path=not existing,
            token_file=token_file,
        )


def wind_down() -> float:
    """Have the gateway refuse new requests. Return how long those in flight may take, in seconds.

    From then on, the gateway's /health gives the number that are left.
    """
    return float(_call_controller("wind_down") or 0)


def requests_on_other_nodes() -> int:
    """Return how many inference requests the gateways of the other nodes hold."""
    return int(_call_controller("node_gateway_requests") or 0)


def _run_application(arguments: dict[str, Any], env: dict[str, str]) -> None:
    import ray
    from ray import serve

    node = ray.get_runtime_context().get_node_id()
    # The gateway and the state directory are on the node of `fma serve`.
    state = arguments["state"] | {"node": node}
    arguments = arguments | {"gateway_node": node, "gateway_env": env, "state": state}
    try:
        serve.run(pkgutil.resolve_name(names.BUILDER)(arguments), name=names.APPLICATION)
    except RuntimeError as error:
        raise ServeError("unavailable", f"Ray Serve did not start the gateway: {error}") from error


def _check_can_share(existing: ray_internals.RunningServe, *, may_be_public: bool) -> None:
    """Raise unless the gateway can be added to a Serve instance that is already running."""
    if names.APPLICATION in existing.route_prefixes:
        raise FmaError("unavailable", "fma-ray is already running on this Ray cluster.")
    for name, route_prefix in existing.route_prefixes.items():
        if route_prefix == "/":
            message = (
                f"This cluster's Serve application {name!r} has the route /, which fma-ray needs. "
                "Give that application another route prefix, or use another cluster."
            )
            raise FmaError("unavailable", message)
    if not (may_be_public or ports.is_loopback(existing.host)):
        message = f"This cluster's Serve listens on {existing.host}. {PUBLIC_ADVICE}"
        raise FmaError("invalid_api_key", message)


def _end_engines() -> None:
    _call_controller("close")


def _call_controller(method: str) -> Any:
    """Call a method of the controller actor. Return None if the actor is gone or fails."""
    import ray

    with suppress(ValueError, ray.exceptions.RayError):
        controller = ray.get_actor(names.CONTROLLER_NAME, names.NAMESPACE)
        return ray.get(getattr(controller, method).remote(), timeout=_CONTROLLER_TIMEOUT_S)
    return None


def _kill_actors() -> None:
    """Kill our detached actors. The controller goes first, or it would restart the others."""
    import ray

    found: list[Any] = ray.util.list_named_actors(all_namespaces=True)
    prefixes = (names.GATEWAY_PREFIX, names.LAUNCHER_PREFIX)
    on_nodes = [
        actor["name"]
        for actor in found
        if actor["namespace"] == names.NAMESPACE and actor["name"].startswith(prefixes)
    ]
    for name in (names.CONTROLLER_NAME, names.BRIDGE_NAME, *on_nodes):
        with suppress(ValueError):  # There is no such actor.
            ray.kill(ray.get_actor(name, names.NAMESPACE))
