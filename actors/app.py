"""The Serve application. Its import path is `actors.app:build`."""

import asyncio
import os
from pathlib import Path
from typing import Any, cast

from pydantic import BaseModel, ConfigDict
from ray import serve

from actors import tuning
from actors.controller import HEAD, ControllerActor, get_or_create_controller
from actors.managed import ModelsDeployment, await_controller
from actors.remote import Remote
from actors.serve_ports import correct_ports
from actors.serve_proxy import refusing_proxied_requests
from actors.serve_requests import correct_requests
from actors.state import StateDirectory
from fma_ray import asgi
from fma_ray.config import Config
from fma_ray.errors import FmaError
from fma_ray.gateway.app import Gateway
from fma_ray.gateway.auth import API_KEY_VARIABLE, Access
from fma_ray.processes.watchdog import kill_when_frozen


class Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid")

    config: Config | None = None  # Without one, the deployment `models` brings it: see managed.py.
    directory: Path | None = None  # Where the config's relative paths start.
    state: StateDirectory | None = None  # Without one, what is applied ends with the cluster.
    access: Access | None = None  # By default, the keys in the gateway's own environment.
    insecure: bool = False  # Whether that may have none.
    gateway_node: str | None = None  # The id of the Ray node to listen on; by default, any.
    gateway_env: dict[str, str] = {}


class GatewayDeployment:
    def __init__(self, arguments: Arguments, *_: object) -> None:
        correct_ports()
        correct_requests()
        tuning.collect_rarely()
        tuning.keep_freed_buffers()
        self._arguments = arguments
        self._access = arguments.access or Access.from_env(
            os.environ, arguments.insecure, on_loopback=False
        )
        if not (arguments.access or self._access.may_be_public):
            message = f"The gateway has no {API_KEY_VARIABLE}. Give it one, or set `insecure`."
            raise FmaError("invalid_api_key", message)

    async def __serve_build_asgi_app__(self) -> asgi.App:
        self._watchdog = asyncio.create_task(kill_when_frozen())
        if config := self._arguments.config:
            directory, state = self._arguments.directory, self._arguments.state
            handle = get_or_create_controller(config, directory, state, ControllerActor)
            return Gateway(
                _control(handle),
                _control(handle),
                config.names(),
                self._access,
                config.cors_origins,
            )
        control = _control(await await_controller())
        names, cors_origins = await control.names(), await control.cors_origins()
        return refusing_proxied_requests(
            Gateway(control, control, names, self._access, cors_origins)
        )


def _control(handle: Any) -> Any:
    return Remote(handle, "The controller")


def build(args: dict[str, Any]) -> serve.Application:
    arguments = Arguments.model_validate(args)
    options: dict[str, Any] = {"num_cpus": 0}
    if arguments.gateway_node:
        options["label_selector"] = {"ray.io/node-id": arguments.gateway_node}
    if arguments.gateway_env:
        options["runtime_env"] = {"env_vars": arguments.gateway_env}
    deployment = serve.deployment(
        serve.ingress()(GatewayDeployment),
        name="gateway",
        ray_actor_options=options,
        max_ongoing_requests=100_000,  # Serve's default is 5.
        health_check_period_s=1,  # Serve replaces a dead gateway only at its next check.
        graceful_shutdown_wait_loop_s=0.1,
        logging_config={"enable_access_log": False, "log_level": "WARNING"},
    )
    if arguments.gateway_node:
        # `fma serve` drains by itself. Serve would wait 20 s more for a half-sent request.
        deployment = deployment.options(graceful_shutdown_timeout_s=1)
    if arguments.config:
        return cast(serve.Application, deployment.bind(arguments))
    models: Any = serve.deployment(
        ModelsDeployment,
        name="models",
        ray_actor_options={"num_cpus": 0, "resources": {HEAD: 0.001}},
        max_constructor_retry_count=2,  # Then Serve gives the refusal as the application's status.
        graceful_shutdown_wait_loop_s=0.1,
    )
    # An application holds the deployments that its ingress is given.
    return cast(serve.Application, deployment.bind(arguments, models.bind()))
