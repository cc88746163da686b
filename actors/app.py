"""This module builds the Serve application. Its import path is `actors.app:build`.

The application's ingress is the deployment `gateway`. Under the Helm chart it has a second one,
`models`. The controller, the launchers, the bridge and the other nodes' gateways are detached
actors outside Serve, so they outlive any replica.
"""

import asyncio
import os
from pathlib import Path
from typing import Any, cast

from pydantic import BaseModel, ConfigDict
from ray import serve

from actors import memory_tuning, user_home
from actors.cluster import ON_HEAD
from actors.controller import find_controller, get_or_create_controller
from actors.gateway import GatewaySettings, new_gateway
from actors.helm_config import ModelsDeployment
from actors.store import StateDirectory
from fma_ray import asgi
from fma_ray.cluster.ray_internals import patch_serve_replica, refuse_proxied_requests
from fma_ray.config import Config
from fma_ray.errors import FmaError
from fma_ray.gateway.auth import API_KEY_VARIABLE, Access
from fma_ray.gateway.http_protocol import GatewayProtocol
from fma_ray.gateway.request_id import with_request_id
from fma_ray.processes.watchdog import kill_when_frozen

_CONTROLLER_POLL_S = 0.2


class Arguments(BaseModel):
    """The arguments of the Serve application, from `fma serve` or from the chart's RayService."""

    model_config = ConfigDict(extra="forbid")

    config: Config | None = None  # Without one, the deployment `models` brings Helm's config.
    directory: Path | None = None  # Where the config's relative paths start.
    state: StateDirectory | None = None  # Without one, what is applied ends with the cluster.
    access: Access | None = None  # By default, the keys come from the gateway's own environment.
    keys_from_secret: bool = False  # Or all come from the controller, which reads a Secret.
    insecure: bool = False  # Whether there may be no key for inference.
    gateway_node: str | None = None  # The id of the Ray node to listen on. By default, any.
    gateway_env: dict[str, str] = {}
    # The address for the gateways of the nodes that ask for one. Without it, no node gets one.
    gateway_host: str | None = None


class GatewayDeployment:
    """A Serve replica that holds one Gateway."""

    def __init__(self, arguments: Arguments, *_other_deployments: object) -> None:
        patch_serve_replica(GatewayProtocol, with_request_id)
        user_home.restore()
        memory_tuning.collect_garbage_rarely()
        memory_tuning.keep_freed_buffers()
        self._arguments = arguments
        self._access = _access(arguments)

    async def __serve_build_asgi_app__(self) -> asgi.App:
        """Return the application to serve. `serve.ingress()` calls this after the constructor."""
        self._watchdog = asyncio.create_task(kill_when_frozen())
        arguments = self._arguments
        if config := arguments.config:
            controller = get_or_create_controller(
                config, arguments.directory, arguments.state, gateways=_gateway_settings(arguments)
            )
            return new_gateway(controller, config.names(), self._access, config.cors_origins)
        # Under the chart, the deployment `models` creates the controller.
        while not (controller := await find_controller()):
            await asyncio.sleep(_CONTROLLER_POLL_S)
        names = await controller.names()
        cors_origins = await controller.cors_origins()
        return refuse_proxied_requests(new_gateway(controller, names, self._access, cors_origins))


def build(args: dict[str, Any]) -> serve.Application:
    """Return the Serve application for `args`, which has the fields of Arguments."""
    arguments = Arguments.model_validate(args)
    # An application consists of its ingress and the deployments that are bound to that.
    others = [] if arguments.config else [_models_deployment().bind(_gateway_settings(arguments))]
    return cast(serve.Application, _gateway_deployment(arguments).bind(arguments, *others))


def _gateway_deployment(arguments: Arguments) -> Any:
    actor_options: dict[str, Any] = {"num_cpus": 0}
    if arguments.gateway_node:
        actor_options["label_selector"] = {"ray.io/node-id": arguments.gateway_node}
    if arguments.gateway_env:
        actor_options["runtime_env"] = {"env_vars": arguments.gateway_env}
    deployment = serve.deployment(
        serve.ingress()(GatewayDeployment),
        name="gateway",
        ray_actor_options=actor_options,
        max_ongoing_requests=100_000,  # Serve's default is 5.
        health_check_period_s=1,  # Serve replaces a dead gateway only at its next health check.
        graceful_shutdown_wait_loop_s=0.1,
        logging_config={"enable_access_log": False, "log_level": "WARNING"},
    )
    if arguments.gateway_node:
        # `fma serve` drains by itself. Serve would wait 20 s more for a half-sent request.
        return deployment.options(graceful_shutdown_timeout_s=1)
    return deployment


def _models_deployment() -> Any:
    return serve.deployment(
        ModelsDeployment,
        name="models",
        ray_actor_options={"num_cpus": 0, "resources": dict(ON_HEAD)},
        # After these tries, Serve gives the refusal of a config as the application's status.
        max_constructor_retry_count=2,
        graceful_shutdown_wait_loop_s=0.1,
    )


def _gateway_settings(arguments: Arguments) -> GatewaySettings | None:
    if arguments.gateway_host is None:
        return None
    return GatewaySettings(
        host=arguments.gateway_host, access=_access(arguments), serve_node=arguments.gateway_node
    )


def _access(arguments: Arguments) -> Access:
    if arguments.access:
        return arguments.access
    insecure = arguments.insecure
    if arguments.keys_from_secret:
        return Access(insecure=insecure, on_loopback=False, named_keys=not insecure)
    access = Access.from_env(os.environ, insecure, on_loopback=False)
    if not access.may_be_public:
        message = f"The gateway has no {API_KEY_VARIABLE}. Give it one, or set `insecure`."
        raise FmaError("invalid_api_key", message)
    return access
