"""A launcher whose engines are only entries in a list, for trying the bridge with many nodes."""

import asyncio

from fma_ray import devices
from fma_ray.launcher.messages import Details, Inventory, Route, Site
from fma_ray.launcher.revision import WeightsId
from fma_ray.scheduling.events import Memory


class PaperLauncher:
    def __init__(self, node, gpus):
        self._inventory = Inventory(
            devices.cpu_slots(gpus, node), [], 0, 2**40, Site(node, "", True)
        )

    async def inventory(self):
        return self._inventory

    async def fetch(self, *_):
        return WeightsId(), 0

    async def start(self, engine_id, *_):
        return Route(engine_id, "http://127.0.0.1:1", engine_id), "warm", Memory()

    async def sleep(self, *_):
        return Memory()

    async def readings(self, version):
        await asyncio.sleep(5)
        return version, []

    async def details(self):
        return Details()

    async def _nothing(self, *_):
        return 0

    async def _never(self, *_):
        await asyncio.Event().wait()

    configure = wake = stop = close = _nothing
    exits = _never
