"""These locks keep a launcher's operations from overlapping where they would disturb each other.

The scheduler already orders only operations that may run together. But a controller that has just
been restarted does not know of the operations that the previous one ordered.

An operation takes its locks in this order: its engine, the starts of its devices, its devices, and
its model's image. So no two operations can deadlock.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
)
from weakref import WeakValueDictionary

from fma_ray.protocol.shares import Device
from fma_ray.tasks import until


class OperationLocks:
    """The locks of one launcher, and the count of its operations that are under way."""

    def __init__(self, devices: Iterable[Device]) -> None:
        self._device_locks = {device: asyncio.Lock() for device in devices}
        self._start_locks = {device: asyncio.Lock() for device in self._device_locks}
        self._image_locks = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._engine_locks = WeakValueDictionary[str, asyncio.Lock]()
        self._under_way = 0
        self._operation_ended = asyncio.Event()

    @contextmanager
    def under_way(self) -> Iterator[None]:
        """Count the block as an operation for which `wait_idle` waits."""
        self._under_way += 1
        try:
            yield
        finally:
            self._under_way -= 1
            self._operation_ended.set()

    async def wait_idle(self) -> None:
        """Return at a moment when no operation is under way."""
        await until(self._operation_ended, lambda: not self._under_way)

    @asynccontextmanager
    async def hold_engine(self, engine_id: str) -> AsyncIterator[None]:
        """Lock an engine, for the whole of an operation that changes its state."""
        with self.under_way():
            async with self._engine_locks.setdefault(engine_id, asyncio.Lock()):
                yield

    def hold_starts(self, devices: Iterable[Device]) -> AbstractAsyncContextManager[None]:
        """Keep any other engine from starting on these devices."""
        return _hold_all(self._start_locks, devices)

    def hold_devices(self, devices: Iterable[Device]) -> AbstractAsyncContextManager[None]:
        """Lock these devices, for an operation that changes or measures their memory."""
        return _hold_all(self._device_locks, devices)

    def hold_image(self, model: str) -> asyncio.Lock:
        """Return the lock to hold while an engine of `model` stores its weights.

        A model's engines store one after another, so that the second finds the image of the first.
        """
        return self._image_locks[model]

    def is_any_held(self, devices: Iterable[Device]) -> bool:
        return any(self._device_locks[device].locked() for device in devices)


@asynccontextmanager
async def _hold_all(
    locks: Mapping[Device, asyncio.Lock], devices: Iterable[Device]
) -> AsyncIterator[None]:
    async with AsyncExitStack() as stack:
        # Every caller takes the devices in the same order.
        for device in sorted(devices, key=lambda device: device.id):
            await stack.enter_async_context(locks[device])
        yield
