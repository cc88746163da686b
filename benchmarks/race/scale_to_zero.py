"""Plain Ray Serve: a deployment for each model, whose replica holds a device and runs vLLM.

Arguments: PORT FOLDER
"""

import os
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import aiohttp
from starlette.requests import Request
from starlette.responses import StreamingResponse

from benchmarks.workbench import Workbench
from fma_ray.cluster.local import local_ray
from fma_ray.launcher.recipes import device_env

# By default Serve takes half a minute to scale up, and ten minutes to give a device back.
_QUICK_SCALING = {
    "min_replicas": 0,
    "max_replicas": 1,
    "upscale_delay_s": 0,
    "downscale_delay_s": 0,
    "downscale_to_zero_delay_s": 1,  # Longer than a gap within a burst.
    "metrics_interval_s": 0.25,
    "look_back_period_s": 0.5,
}


class Replica:
    async def __init__(self, bench: Workbench, model: str, env: dict[str, str]) -> None:  # type: ignore[misc]
        import ray

        held = [int(gpu) for gpu in ray.get_gpu_ids()]
        slot = next((n for n, gpu in enumerate(bench.gpus) if gpu.index in held), 0)
        os.environ.pop("OMP_NUM_THREADS", None)  # Ray's would leave vLLM one core.
        os.environ.update(env)
        self._stack = AsyncExitStack()
        url = await self._stack.enter_async_context(bench.plain_vllm(model, slot))
        self._session = await self._stack.enter_async_context(aiohttp.ClientSession(url))

    async def __call__(self, request: Request) -> StreamingResponse:
        reply = await self._session.post("/v1/completions", json=await request.json())

        async def chunks() -> AsyncIterator[bytes]:
            async with reply:
                async for chunk in reply.content.iter_any():
                    yield chunk

        return StreamingResponse(chunks(), reply.status, media_type=reply.content_type)

    async def __del__(self) -> None:
        await self._stack.aclose()


def main(port: str, folder: str) -> None:
    bench, env = Workbench.from_environment(Path(folder)), dict(os.environ)
    os.environ.update(device_env(bench.gpus[: bench.slots]))
    for source in ("HANDLE", "REPLICA"):
        os.environ[f"RAY_SERVE_{source}_AUTOSCALING_METRIC_PUSH_INTERVAL_S"] = "0.25"
    with local_ray(use_gpus=bool(bench.gpus)):
        import ray
        from ray import serve

        quiet = {"enable_access_log": False, "log_level": "WARNING"}
        serve.start(http_options={"host": "127.0.0.1", "port": int(port)}, logging_config=quiet)
        cpu_slot = {"memory": ray.cluster_resources()["memory"] // bench.slots}
        replica: Any = serve.deployment(
            Replica,
            autoscaling_config=_QUICK_SCALING,
            ray_actor_options={"num_cpus": 0, **({"num_gpus": 1} if bench.gpus else cpu_slot)},
            max_ongoing_requests=100,
            graceful_shutdown_wait_loop_s=0.05,
            logging_config=quiet,
        )
        for number, model in enumerate(bench.weights):
            serve.run(replica.bind(bench, model, env), name=str(number), route_prefix=f"/{number}")
        print("ready", flush=True)
        signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
