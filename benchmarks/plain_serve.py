"""The baseline for throughput: a plain deployment behind Serve's default proxy.

It does the least that a gateway could: it passes each body on to one engine.
Arguments: PORT ENGINE_URL SECRET
"""

import signal
import sys
from typing import Any

import aiohttp
from starlette.requests import Request
from starlette.responses import Response

from fma_ray.cluster.local import local_ray
from fma_ray.protocol.engine_http import SECRET_HEADER


class Plain:
    """A deployment that passes each request on to one engine."""

    def __init__(self, url: str, secret: str) -> None:
        connector = aiohttp.TCPConnector(limit=0)
        self._session = aiohttp.ClientSession(
            url, headers={SECRET_HEADER: secret}, connector=connector
        )

    async def __call__(self, request: Request) -> Response:
        async with self._session.post(request.url.path, data=await request.body()) as response:
            return Response(await response.read(), response.status, media_type="application/json")


def main(port: str, url: str, secret: str) -> None:
    with local_ray(use_gpus=False):
        from ray import serve

        quiet = {"enable_access_log": False, "log_level": "WARNING"}
        serve.start(http_options={"host": "127.0.0.1", "port": int(port)}, logging_config=quiet)
        plain: Any = serve.deployment(Plain, max_ongoing_requests=1000, logging_config=quiet)
        serve.run(plain.bind(url, secret))
        print("ready", flush=True)
        signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
