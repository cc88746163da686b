"""Putting the application on a cluster, and taking it off again."""

import logging
import os
import pkgutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from fma_ray import ports
from fma_ray.cluster import names
from fma_ray.cluster.joined import joined_ray
from fma_ray.cluster.local import local_ray
from fma_ray.errors import FmaError

_CLOSE_TIMEOUT_S = 15


@dataclass(frozen=True)
class Deployment:
    host: str
    port: int
    dashboard_url: str | None
    fast_path: bool


def fast_path_env(port: int) -> dict[str, str]:
    """Have Serve's direct ingress put the gateway replica itself on `port`, with no proxy."""
    return {
        "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
        "RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT": str(port),
        "RAY_SERVE_DIRECT_INGRESS_MAX_HTTP_PORT": str(port + 1),
        # These two wait for a load balancer to notice, and there is none.
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "0",
        "RAY_SERVE_PORT_QUARANTINE_S": "0",
        # Serve does both ten times a second, which one replica has no need of.
        "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.3",
        "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "1000",
    }


@contextmanager
def deployed(
    arguments: dict[str, Any], host: str, port: int, address: str | None, *, use_gpus: bool
) -> Iterator[Deployment]:
    """Serve on the Ray at `address`, or on a new one. For `arguments`, see actors.app."""
    # A Ray of our own inherits these. Another's needs them handed to each actor.
    os.environ.update(fast_path_env(port))
    env = fast_path_env(port) if address else {}
    with ExitStack() as stack:
        cluster = joined_ray(address) if address else local_ray(use_gpus=use_gpus)
        dashboard_url = stack.enter_context(cluster)
        import ray
        from ray import serve

        logging.getLogger("ray.serve").disabled = True
        if theirs := _running_serve():
            # Its mode and its address were fixed when it started.
            (host, port), env = theirs, {}
            _check_room(host, has_key=bool(arguments["api_key_sha256"]))
        # Undone in reverse: the gateway goes first, since it would bring the controller back.
        if address:
            stack.callback(_kill_actors)
        stack.callback(_end_engines)
        if theirs:
            stack.callback(serve.delete, names.APPLICATION)
        else:
            if address:
                stack.callback(serve.shutdown)
            # Serve insists on a proxy as well, and the replica takes its host from these options.
            serve.start(
                http_options={"host": host, "port": ports.free_port(host)},
                controller_options={"runtime_env": {"env_vars": env}} if env else None,
            )
        node = ray.get_runtime_context().get_node_id()
        build = pkgutil.resolve_name(names.BUILDER)
        application = build({**arguments, "gateway_node": node, "gateway_env": env})
        try:
            serve.run(application, name=names.APPLICATION)
        except RuntimeError as error:
            raise FmaError(
                "unavailable", f"Ray Serve did not start the gateway: {error}"
            ) from error
        yield Deployment(host, port, dashboard_url, fast_path=not theirs)


def _running_serve() -> tuple[str, int] | None:
    """The address of the Serve instance that the cluster already has."""
    from ray.serve.context import _get_global_client

    client = _get_global_client(raise_if_no_controller_running=False)
    return (str(client.http_config.host), client.http_config.port) if client else None


def _check_room(host: str, *, has_key: bool) -> None:
    from ray.serve.context import _get_global_client

    client: Any = _get_global_client()
    for name, application in client.get_serve_details()["applications"].items():
        if name == names.APPLICATION:
            raise FmaError("unavailable", "fma-ray is already running on this Ray cluster.")
        if application["route_prefix"] == "/":
            message = f"This cluster's Serve application {name!r} has the route /, which we need."
            raise FmaError("unavailable", message)
    if not (has_key or ports.is_loopback(host)):
        message = f"This cluster's Serve listens on {host}, beyond loopback. Set FMA_API_KEY."
        raise FmaError("invalid_api_key", message)


def _end_engines() -> None:
    import ray

    with suppress(ValueError, ray.exceptions.RayError):
        controller = ray.get_actor(names.CONTROLLER_NAME, names.NAMESPACE)
        ray.wait([controller.close.remote()], timeout=_CLOSE_TIMEOUT_S)


def _kill_actors() -> None:
    """The controller goes first, or it would bring the launchers back."""
    import ray

    found: list[Any] = ray.util.list_named_actors(all_namespaces=True)
    ours = [actor["name"] for actor in found if actor["namespace"] == names.NAMESPACE]
    for name in sorted(ours, key=lambda name: name != names.CONTROLLER_NAME):
        if name == names.CONTROLLER_NAME or name.startswith(names.LAUNCHER_PREFIX):
            with suppress(ValueError):
                ray.kill(ray.get_actor(name, names.NAMESPACE))
