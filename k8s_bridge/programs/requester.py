"""`fma requester`: the stub that runs in a requester Pod.

The Pod exists to hold GPUs. The stub tells the bridge which GPUs those are, and passes its
readiness probe while the bridge says that the provider is serving.
"""

import asyncio
import os
import re
import sys
from collections.abc import Mapping

from aiohttp import web
from aiohttp.typedefs import Handler

from fma_ray import devices
from fma_ray.errors import FmaError
from k8s_bridge import names
from k8s_bridge.programs.server import port_from, serve

_NO_PROXY = "fma-ray's requester forwards no traffic. Select its provider with a Service."


def visible_gpus(env: Mapping[str, str]) -> list[str]:
    """Return the UUIDs of this Pod's GPUs.

    NVIDIA's device plugin lists them in a variable. With CDI it does not, but NVML then sees only
    the Pod's own GPUs.
    """
    listed = [gpu for gpu in env.get(names.VISIBLE_GPUS, "").split(",") if gpu]
    if listed and all(gpu.startswith(("GPU-", "MIG-", "cpu-")) for gpu in listed):
        return listed
    return [gpu.id for gpu in devices.find_gpus()]


def used_mib(gpu_ids: list[str]) -> dict[str, int]:
    """Return how much memory all processes together are using on each GPU."""
    return {
        gpu.id: (gpu.memory_bytes - devices.read_memory(gpu).free_bytes) // 2**20
        for gpu in devices.find_gpus(gpu_ids)
    }


class RequesterStub:
    """The stub's two HTTP applications: `probes` for the kubelet, and `admin` for the bridge."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env
        self._logged_bytes = 0
        self.unready = asyncio.Event()
        self.unready.set()
        self.probes = web.Application()
        self.probes.router.add_get("/ready", self._readiness_probe)
        self.admin = web.Application(middlewares=[_report_errors])
        self.admin.router.add_get(names.STUB_GPUS, self._list_gpus)
        self.admin.router.add_get(names.STUB_GPU_MEMORY, self._list_gpu_memory)
        self.admin.router.add_post(names.STUB_BECOME_READY, self._become_ready)
        self.admin.router.add_post(names.STUB_BECOME_UNREADY, self._become_unready)
        self.admin.router.add_post(names.STUB_SET_LOG, self._append_to_log)
        self.admin.router.add_route("*", names.STUB_PROXY_CONFIG, _refuse_to_proxy)

    async def _readiness_probe(self, _request: web.Request) -> web.Response:
        return web.Response(status=503 if self.unready.is_set() else 200)

    async def _become_ready(self, _request: web.Request) -> web.Response:
        self.unready.clear()
        return web.Response()

    async def _become_unready(self, _request: web.Request) -> web.Response:
        self.unready.set()
        return web.Response()

    async def _list_gpus(self, _request: web.Request) -> web.Response:
        return web.json_response(visible_gpus(self._env))

    async def _list_gpu_memory(self, _request: web.Request) -> web.Response:
        return web.json_response(used_mib(visible_gpus(self._env)))

    async def _append_to_log(self, request: web.Request) -> web.Response:
        """Print what is new in a chunk of a server's log, which begins at the byte `startPos`."""
        chunk = await request.read()
        start = request.query.get("startPos", "")
        if not re.fullmatch("[0-9]{1,18}", start) or int(start) > self._logged_bytes:
            message = f"startPos should be a number from 0 to {self._logged_bytes}."
            return web.Response(status=400, text=message)
        new = chunk[self._logged_bytes - int(start) :]
        self._logged_bytes += len(new)
        sys.stdout.buffer.write(new)
        sys.stdout.buffer.flush()
        return web.Response()


async def _refuse_to_proxy(_request: web.Request) -> web.Response:
    # llm-d's stub relays TCP to whichever address it is first told, and asks for no credential.
    return web.Response(status=501, text=_NO_PROXY)


@web.middleware
async def _report_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Turn a failure to read the GPUs into a 500 response, and a line in the Pod's log."""
    try:
        return await handler(request)
    except FmaError as error:
        print(error, file=sys.stderr, flush=True)
        return web.Response(status=500, text=error.message)


def main() -> None:
    probes_port = port_from("PROBES_PORT", 8080)
    admin_port = port_from("SPI_PORT", 8081)
    if probes_port == admin_port:
        sys.exit(f"PROBES_PORT and SPI_PORT are both {admin_port}. Give them different ports.")
    stub = RequesterStub(os.environ)
    # Kubernetes may give the GPUs to another Pod as soon as this process exits. So after SIGTERM,
    # it stays until the bridge has made it unready, which happens once the engine is asleep.
    asyncio.run(serve({probes_port: stub.probes, admin_port: stub.admin}, may_exit=stub.unready))
