"""`fma requester`: it holds a Pod's GPUs, names them, and is ready when the bridge says so."""

import asyncio
import os
import sys
from collections.abc import Mapping

from aiohttp import web

from fma_ray import devices
from fma_ray.errors import FmaError
from k8s_bridge.programs.server import port_from, serve


def visible_gpus(env: Mapping[str, str]) -> list[str]:
    """The device plugin names them. With CDI it does not, and NVML sees only the Pod's own."""
    named = [name for name in env.get("NVIDIA_VISIBLE_DEVICES", "").split(",") if name]
    if named and all(name.startswith(("GPU-", "MIG-", "cpu-")) for name in named):
        return named
    return [gpu.id for gpu in devices.find_gpus()]


def used_mib(ids: list[str]) -> dict[str, int]:
    gpus = devices.find_gpus(ids)
    return {g.id: (g.memory_bytes - devices.read_memory(g).free_bytes) >> 20 for g in gpus}


class Stub:
    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env
        self.unready = asyncio.Event()
        self.unready.set()
        self.probes, self.admin = web.Application(), web.Application()
        self.probes.router.add_get("/ready", self._probe)
        self.admin.router.add_get("/v1/dual-pods/accelerators", self._gpus)
        self.admin.router.add_get("/v1/dual-pods/accelerator-memory-usage", self._gpus)
        self.admin.router.add_post("/v1/become-{state:ready|unready}", self._become)

    async def _probe(self, request: web.Request) -> web.Response:
        return web.Response(status=503 if self.unready.is_set() else 200)

    async def _become(self, request: web.Request) -> web.Response:
        (self.unready.clear if request.match_info["state"] == "ready" else self.unready.set)()
        return web.Response()

    async def _gpus(self, request: web.Request) -> web.Response:
        try:
            ids = visible_gpus(self._env)
            return web.json_response(used_mib(ids) if request.path.endswith("usage") else ids)
        except FmaError as error:
            print(error, file=sys.stderr, flush=True)
            return web.Response(status=500, text=error.message)


def main() -> None:
    probes, admin = port_from("PROBES_PORT", 8080), port_from("SPI_PORT", 8081)
    if probes == admin:
        sys.exit("PROBES_PORT and SPI_PORT should differ.")
    stub = Stub(os.environ)
    # Once this ends, Kubernetes may give its GPUs away. So it stays until the engine sleeps.
    asyncio.run(serve({probes: stub.probes, admin: stub.admin}, free_to_go=stub.unready))
