"""The Serve application. Its import path is `actors.app:build`."""

from pathlib import Path
from typing import Any, cast

from pydantic import BaseModel, ConfigDict
from ray import serve

from actors.controller import DIRECT_CALLS, get_or_create_controller
from actors.remote import Remote
from actors.serve_ports import correct_ports
from fma_ray.config import Config
from fma_ray.gateway.access import Access
from fma_ray.gateway.app import Gateway
from fma_ray.gateway.control import Control


class Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid")

    config: Config
    directory: Path | None = None  # Where the config's relative paths start.
    access: Access = Access()
    gateway_node: str | None = None  # The id of the Ray node to listen on; by default, any.
    gateway_env: dict[str, str] = {}


class GatewayDeployment:
    def __init__(self, arguments: Arguments) -> None:
        correct_ports()
        self._arguments = arguments

    async def __serve_build_asgi_app__(self) -> Gateway:
        config = self._arguments.config
        handle = get_or_create_controller(config, self._arguments.directory)
        control = cast(Control, Remote(handle, "The controller", DIRECT_CALLS))
        return Gateway(control, config.names(), self._arguments.access)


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
        graceful_shutdown_wait_loop_s=0.1,
        logging_config={"enable_access_log": False, "log_level": "WARNING"},
    )
    return cast(serve.Application, deployment.bind(arguments))
