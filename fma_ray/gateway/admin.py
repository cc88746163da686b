"""Administration, under /fma/v1. A model's name is never in a path, so any name works."""

import asyncio
import re
from urllib.parse import parse_qsl

import msgspec

from fma_ray import asgi
from fma_ray.config import from_data
from fma_ray.errors import FmaError
from fma_ray.gateway import bodies
from fma_ray.gateway.table import LocalTable
from fma_ray.protocol.gateway import AdminApi

METHODS = {
    "/fma/v1/status": "GET",
    "/fma/v1/logs": "GET",
    "/fma/v1/events": "GET",
    "/fma/v1/apply": "POST",
    "/fma/v1/wake": "POST",
    "/fma/v1/sleep": "POST",
    "/fma/v1/stop": "POST",
}


class _Application(msgspec.Struct, forbid_unknown_fields=True):
    config: dict[str, object]
    dry_run: bool = False


async def answer(
    control: AdminApi, table: LocalTable, scope: asgi.Scope, receive: asgi.Receive
) -> object:
    verb = scope["path"].rpartition("/")[2]
    if verb == "status":
        return (await control.status()).model_dump()
    query = dict(parse_qsl(scope["query_string"].decode("latin-1")))
    if verb == "logs":
        model = await table.resolve(query.get("model", ""))
        return await _logs(control, model, query.get("cursor", ""))
    if verb == "events":
        only = await table.resolve(query["model"]) if "model" in query else None
        if not re.fullmatch(r"[0-9]{1,18}", after := query.get("after", "0")):
            raise FmaError("invalid_request", "`after` should be the number of an event.")
        return {"events": [event.model_dump() for event in await control.events(int(after), only)]}
    if verb == "apply":
        return await _apply(control, table, await asgi.read_body(receive))
    model = await table.resolve(bodies.model_name(await asgi.read_body(receive), b""))
    if verb == "wake":
        return {"model": model, "state": "awake", "start": await control.wake(model)}
    order = control.sleep if verb == "sleep" else control.stop
    return {"model": model, "state": await order(model)}


async def _apply(control: AdminApi, table: LocalTable, body: bytes) -> object:
    try:
        order = msgspec.json.decode(body, type=_Application)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        message = f"The body should be JSON, with `config` and perhaps `dry_run`: {error}."
        raise FmaError("invalid_request", message) from None
    config = await asyncio.to_thread(from_data, order.config)
    changes = await control.apply(config, order.dry_run)  # It goes on if the client leaves.
    await table.refresh_names()
    return {"changes": [change.model_dump() for change in changes]}


async def _logs(control: AdminApi, model: str, cursor: str) -> object:
    """The cursor holds an offset for each log that the client has begun to read."""
    offsets = {log: int(offset) for log, offset in re.findall(r"([\w-]{1,64}):(\d{1,18})", cursor)}
    chunks = [chunk for chunk in await control.logs(model, offsets) if chunk.next_offset]
    titled = (c.text if c.log in offsets else f"==> {c.log} <==\n{c.text}" for c in chunks)
    return {
        "model": model,
        "text": "".join(titled),
        "cursor": ",".join(f"{chunk.log}:{chunk.next_offset}" for chunk in chunks) or cursor,
    }
