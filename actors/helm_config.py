"""The Serve deployment `models` passes the Helm chart's config on to the controller.

The chart puts the config in this deployment's `user_config`. It is not in the application's
arguments, because a change to those restarts the gateway. Nor is it in the gateway's `user_config`,
because Serve reports a refused change only by stopping the replica that refused it.
"""

import asyncio
from typing import Any

from actors.controller import find_controller, get_or_create_controller
from actors.gateway import GatewaySettings
from fma_ray.config.loader import from_text
from fma_ray.controller.helm import HelmApi, UserConfig


class ModelsDeployment:
    """Creates the controller on a new cluster, and tells it of each `helm upgrade` after that."""

    def __init__(self, gateways: GatewaySettings | None) -> None:
        self._gateways = gateways

    async def reconfigure(self, user_config: dict[str, Any]) -> None:
        """Serve calls this when the replica starts, and whenever `user_config` changes."""
        wanted = UserConfig.model_validate(user_config)
        controller: HelmApi | None = await find_controller()
        if controller:
            await controller.helm_upgrade(wanted)
        else:
            config = await asyncio.to_thread(from_text, wanted.config, ask_hub=True)
            created = get_or_create_controller(
                config, gateways=self._gateways, managed_by_helm=True
            )
            await created.helm_install(wanted)
