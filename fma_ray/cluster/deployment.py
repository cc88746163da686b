"""Putting the application on a cluster, and taking it off again."""

import os
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fma_ray import ports
from fma_ray.cluster import names
from fma_ray.cluster.joined import joined_ray
from fma_ray.cluster.local import local_ray
from fma_ray.cluster.serve_env import fast_path_env
from fma_ray.errors import FmaError
from fma_ray.processes import watchdog

PUBLIC_ADVICE = "Set FMA_API_KEY, or pass --insecure."
_CLOSE_TIMEOUT_S = watchdog.TIMEOUT_S + 15  # For a frozen controller to be replaced.


# Given a host and a port. It comes before the gateway, so that whoever sees that can administer it.
PublishToken = Callable[[str, int], AbstractContextManager[Path]]


class ServeError(FmaError):
    """Serve gives no cause when a replica fails to start."""


@dataclass(frozen=True)
class Deployment:
    host: str
    port: int
    dashboard_url: str | None
    fast_path: bool
    token_file: Path


@contextmanager
def on_own_ray(
    arguments: dict[str, Any], host: str, port: int, published: PublishToken, *, use_gpus: bool
) -> Iterator[Deployment]:
    """Serve on a new Ray, at a free `port`. For `arguments`, see actors.app."""
    os.environ.update(fast_path_env(port))  # All of its processes inherit these.
    with local_ray(use_gpus=use_gpus) as dashboard_url, published(host, port) as token_file:
        try:
            pkgutil.resolve_name(names.CONTROLLER_STARTER)(arguments)
            pkgutil.resolve_name(names.SERVE_STARTER)(host, {})
            _run_application(arguments, {})
            yield Deployment(host, port, dashboard_url, fast_path=True, token_file=token_file)
        except ServeError:
            ports.free_port(host, port)  # Something may have taken it while Ray started.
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
    """Serve on the Ray at `address`, and leave it as it was found."""
    with joined_ray(address) as dashboard_url, ExitStack() as undo:
        from ray import serve
        from ray.serve.context import _get_global_client

        if theirs := _get_global_client(raise_if_no_controller_running=False):
            # Its mode and its address were fixed when it started.
            host, port, env = str(theirs.http_config.host), theirs.http_config.port, {}
            _check_room(theirs.get_serve_details()["applications"])
            if not (may_be_public or ports.is_loopback(host)):
                message = f"This cluster's Serve listens on {host}. {PUBLIC_ADVICE}"
                raise FmaError("invalid_api_key", message)
            access = replace(arguments["access"], on_loopback=ports.is_loopback(host))
            arguments = arguments | {"access": access}
        else:
            port = ports.free_port(host, port)
            env = fast_path_env(port)
        token_file = undo.enter_context(published(host, port))
        # Undone in reverse: the gateway goes first, since it would bring the controller back.
        undo.callback(_kill_actors)
        undo.callback(_end_engines)
        if theirs:
            undo.callback(serve.delete, names.APPLICATION)
        else:
            undo.callback(serve.shutdown)
            pkgutil.resolve_name(names.SERVE_STARTER)(host, env)
        _run_application(arguments, env)
        yield Deployment(host, port, dashboard_url, fast_path=not theirs, token_file=token_file)


def wind_down() -> float:
    """Have the gateway refuse new requests. Return how long those that it has may take.

    Its /health then counts them.
    """
    return float(_call_controller("wind_down") or 0)


def _run_application(arguments: dict[str, Any], env: dict[str, str]) -> None:
    import ray
    from ray import serve

    node = ray.get_runtime_context().get_node_id()
    here = {"gateway_node": node, "gateway_env": env, "state": arguments["state"] | {"node": node}}
    try:
        serve.run(pkgutil.resolve_name(names.BUILDER)(arguments | here), name=names.APPLICATION)
    except RuntimeError as error:
        raise ServeError("unavailable", f"Ray Serve did not start the gateway: {error}") from error


def _check_room(applications: dict[str, Any]) -> None:
    if names.APPLICATION in applications:
        raise FmaError("unavailable", "fma-ray is already running on this Ray cluster.")
    for name, application in applications.items():
        if application["route_prefix"] == "/":
            message = f"This cluster's Serve application {name!r} has the route /, which we need."
            raise FmaError("unavailable", message)


def _end_engines() -> None:
    _call_controller("close")


def _call_controller(method: str) -> Any:
    """Return its answer, or None if it gives none."""
    import ray

    with suppress(ValueError, ray.exceptions.RayError):
        controller = ray.get_actor(names.CONTROLLER_NAME, names.NAMESPACE)
        return ray.get(getattr(controller, method).remote(), timeout=_CLOSE_TIMEOUT_S)
    return None


def _kill_actors() -> None:
    """The controller goes first, or it would bring the launchers back."""
    import ray

    found: list[Any] = ray.util.list_named_actors(all_namespaces=True)
    ours = [actor["name"] for actor in found if actor["namespace"] == names.NAMESPACE]
    for name in sorted(ours, key=lambda name: name != names.CONTROLLER_NAME):
        if name in (names.CONTROLLER_NAME, names.BRIDGE_NAME) or name.startswith(
            names.LAUNCHER_PREFIX
        ):
            with suppress(ValueError):
                ray.kill(ray.get_actor(name, names.NAMESPACE))
