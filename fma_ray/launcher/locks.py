"""These locks keep a launcher's operations from overlapping where they would disturb each other.

The scheduler already orders only one operation at a time on a device. But a controller that has
just been restarted does not know of the operations that the previous one ordered.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager

from fma_ray.protocol.shares import Device


class OperationLocks:
    """A lock for each device, and a lock for each model's weight image."""

    def __init__(self, devices: Iterable[Device]) -> None:
        self._device_locks = {device: asyncio.Lock() for device in devices}
        self._image_locks = defaultdict[str, asyncio.Lock](asyncio.Lock)

    @asynccontextmanager
    async def hold_devices(self, devices: Iterable[Device]) -> AsyncIterator[None]:
        """Lock these devices, for an operation that changes or measures their memory."""
        async with AsyncExitStack() as stack:
            # Every caller takes the locks in the same order, so no two can deadlock.
            for device in sorted(devices, key=lambda device: device.id):
                await stack.enter_async_context(self._device_locks[device])
            yield

    def hold_image(self, model: str) -> asyncio.Lock:
        """Return the lock to hold while an engine of `model` stores its weights.

        A model's engines store one after another, so that the second finds the image of the first.
        """
        return self._image_locks[model]

    @asynccontextmanager
    async def hold_when_idle(self) -> AsyncIterator[None]:
        """Hold every device, once all the operations that are under way have finished."""
        async with self.hold_devices(self._device_locks):
            for image_lock in list(self._image_locks.values()):
                async with image_lock:
                    pass
            yield

    def is_any_held(self, devices: Iterable[Device]) -> bool:
        return any(self._device_locks[device].locked() for device in devices)
