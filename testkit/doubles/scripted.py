"""An instant engine that answers a request with the `reply` in its body, whatever its route.

A reply has a `status`, a `type` and a `body`. It waits for the request's `hold`, if it has one.
"""

import asyncio
from pathlib import Path

from fma_ray import asgi
from testkit.doubles.instant import InstantEngine

SCRIPTED = f"{__name__}:ScriptedEngine"


class ScriptedEngine(InstantEngine):
    """The engine. A request without a `reply` gets the instant engine's answer."""

    async def perform(self, scope, body, request, send):
        if (reply := request.get("reply")) is None:
            return await super().perform(scope, body, request, send)
        while "hold" in request and not Path(request["hold"]).exists():
            await asyncio.sleep(0.005)
        await asgi.send_head(send, reply["status"], [(b"content-type", reply["type"].encode())])
        return await asgi.send_chunk(send, reply["body"].encode(), last=True)
