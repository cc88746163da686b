"""Administration, under /fma/v1. A model's name is never in a path, so any name works."""

import re
from urllib.parse import parse_qsl

from fma_ray import asgi
from fma_ray.gateway import bodies
from fma_ray.gateway.catalog import Catalog
from fma_ray.gateway.control import Control

METHODS = {
    "/fma/v1/status": "GET",
    "/fma/v1/logs": "GET",
    "/fma/v1/wake": "POST",
    "/fma/v1/sleep": "POST",
    "/fma/v1/stop": "POST",
}


async def answer(
    control: Control, catalog: Catalog, scope: asgi.Scope, receive: asgi.Receive
) -> object:
    verb = scope["path"].rpartition("/")[2]
    if verb == "status":
        return (await control.status()).model_dump()
    if verb == "logs":
        query = dict(parse_qsl(scope["query_string"].decode("latin-1")))
        return await _logs(
            control, catalog.resolve(query.get("model", "")), query.get("cursor", "")
        )
    model = catalog.resolve(bodies.model_name(await asgi.read_body(receive), b""))
    if verb == "wake":
        return {"model": model, "state": "awake", "start": await control.wake(model)}
    order = control.sleep if verb == "sleep" else control.stop
    return {"model": model, "state": await order(model)}


async def _logs(control: Control, model: str, cursor: str) -> object:
    """The cursor holds an offset for each log that the client has begun to read."""
    offsets = {log: int(offset) for log, offset in re.findall(r"([\w-]{1,64}):(\d{1,18})", cursor)}
    chunks = [chunk for chunk in await control.logs(model, offsets) if chunk.next_offset]
    titled = (c.text if c.log in offsets else f"==> {c.log} <==\n{c.text}" for c in chunks)
    return {
        "model": model,
        "text": "".join(titled),
        "cursor": ",".join(f"{chunk.log}:{chunk.next_offset}" for chunk in chunks) or cursor,
    }
