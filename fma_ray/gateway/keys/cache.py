"""Each gateway caches the controller's named keys, so that checking one needs no actor call.

Keys have a long poll of their own. The route table is held back after a controller's restart until
every launcher has reported, and a revocation must not wait for that.
"""

import asyncio
import logging
from collections.abc import Callable

from fma_ray.errors import FmaError, UnreachableError
from fma_ray.keys import NO_KEYS, KeySet
from fma_ray.protocol.gateway import RoutingApi
from fma_ray.tasks import until

logger = logging.getLogger(__name__)

FIRST_KEYS_TIMEOUT_S = 10.0
_CHANGE_TIMEOUT_S = 2.0
_RETRY_INTERVAL_S = 0.5


class KeyCache:
    """The named keys, as this gateway last saw them. It keeps them while the controller is away."""

    def __init__(self, routing_api: RoutingApi, on_change: Callable[[KeySet], None]) -> None:
        self.keys: KeySet | None = None  # None until the controller has answered once.
        self._routing_api = routing_api
        self._on_change = on_change
        self._changed = asyncio.Event()

    async def wait_for_keys(self) -> KeySet:
        """Return the keys. Raise an error if none arrive, since the server may well require one."""
        await until(self._changed, lambda: self.keys is not None, FIRST_KEYS_TIMEOUT_S)
        if self.keys is None:
            message = "This gateway does not have the server's keys yet. Try again shortly."
            raise UnreachableError(message)
        return self.keys

    async def wait_until(self, condition: Callable[[KeySet], bool]) -> None:
        """Wait briefly for a change that the controller has confirmed to arrive here."""

        def holds() -> bool:
            return self.keys is not None and condition(self.keys)

        await until(self._changed, holds, _CHANGE_TIMEOUT_S)

    async def follow_controller(self) -> None:
        """Long-poll the controller for each new version of its keys, until cancelled."""
        version = None
        while True:
            try:
                update = await self._routing_api.keys(version)
            except FmaError as error:
                logger.debug("Checking against the last known keys: %s", error)
                await asyncio.sleep(_RETRY_INTERVAL_S)
                continue
            version = update.version
            self.keys = update.apply(self.keys or NO_KEYS)
            self._on_change(self.keys)
            self._changed.set()
