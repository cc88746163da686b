"""The gate: ASGI middleware inside each engine, which decides what reaches it.

It checks a secret on every path, counts the requests in flight, and turns requests away while it is
closed. Because the count lives here, a stale route in a gateway is harmless and a dead gateway
leaks nothing.
"""

import asyncio
import hmac
import json
from dataclasses import dataclass

from fma_ray import asgi
from fma_ray.engines.in_flight import InFlightWriter
from fma_ray.errors import FmaError
from fma_ray.protocol.engine_http import (
    INFERENCE_PATHS,
    READ_PATHS,
    REFUSED_HEADER,
    REQUEST_HEADER,
    SECRET_HEADER,
    TICKET_HEADER,
)
from fma_ray.tasks import until

_SECRET, _TICKET, _REQUEST = (h.encode() for h in (SECRET_HEADER, TICKET_HEADER, REQUEST_HEADER))
_REFUSED = [(REFUSED_HEADER.encode(), b"1")]


@dataclass(frozen=True, repr=False)
class Secrets:
    inference: str
    control: str


class Gate:
    """Starts closed. The control secret passes on any path, even then."""

    def __init__(self, app: asgi.App, secrets: Secrets) -> None:
        self._app = app
        self._inference_secret = secrets.inference.encode()
        self._control_secret = secrets.control.encode()
        self._open = False
        self._tickets_seen = 0
        self._tickets_expected = 0
        self._in_flight: dict[asyncio.Timeout, bytes] = {}  # To their ids, oldest first.
        self._record = InFlightWriter.from_env()
        self._direct = 0
        self._changes = 0
        self._changed = asyncio.Event()
        self._emptied = asyncio.Event()

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        secret = asgi.header(scope["headers"], _SECRET)
        if hmac.compare_digest(secret, self._inference_secret):
            return await self._infer(scope, receive, send)
        if hmac.compare_digest(secret, self._control_secret):
            return await self._control(scope, receive, send)
        error = FmaError("invalid_api_key", "This engine answers only through its gateway.")
        return await asgi.send_error(send, error, _REFUSED)

    async def _infer(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        if scope["method"] == "GET" and scope["path"] in READ_PATHS and self._open:
            return await self._app(scope, receive, send)  # A scrape is no load, and uses no GPU.
        if scope["path"] not in INFERENCE_PATHS:
            return await asgi.send_error(send, FmaError("forbidden", "Not an inference route."))
        has_ticket = bool(asgi.header(scope["headers"], _TICKET))
        if not (self._open or (has_ticket and self._tickets_seen < self._tickets_expected)):
            error = FmaError("unavailable", "This engine is not awake.")
            return await asgi.send_error(send, error, _REFUSED)
        self._tickets_seen += has_ticket
        self._direct += not has_ticket
        reply = _Reply(send)
        cut_off = asyncio.timeout(None)
        try:
            async with cut_off:
                self._in_flight[cut_off] = asgi.header(scope["headers"], _REQUEST)
                self._note_change()
                return await self._app(scope, receive, reply.send)
        except TimeoutError:
            if not cut_off.expired():
                raise
        finally:
            del self._in_flight[cut_off]
            self._note_change()
            if not self._in_flight:
                self._emptied.set()
        # After the count has dropped, so that a client that does not read cannot hold the device.
        why = "The request was cut off: its model had to give way, and drain_timeout passed."
        return await reply.fail(FmaError("drain_timeout", why), scope["path"])

    async def _control(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        match scope["path"]:
            case "/fma/gate":
                await asgi.send_json(send, {"in_flight": len(self._in_flight)})
            case "/fma/gate/open":
                self._open, self._tickets_seen = True, 0
                await asgi.send_json(send, {})
            case "/fma/gate/close":
                self._tickets_expected = json.loads(await asgi.read_body(receive))["tickets"]
                self._open = False
                await asgi.send_json(send, {})
            case "/fma/gate/load":
                order = json.loads(await asgi.read_body(receive))
                await asgi.send_json(send, await self._load(**order))
            case "/fma/gate/drain":
                cut = await self._drain(**json.loads(await asgi.read_body(receive)))
                await asgi.send_json(send, {"cut_off": cut})
            case _:
                await self._app(scope, receive, send)

    def _note_change(self) -> None:
        self._record.write(len(self._in_flight), next(reversed(self._in_flight.values()), b""))
        self._changes += 1
        self._changed.set()

    async def _load(self, after: int, hold_s: float) -> dict[str, int]:
        """Wait for a change, and then for up to `hold_s` in case it falls idle."""
        await until(self._changed, lambda: self._changes != after)
        await until(self._emptied, lambda: not self._in_flight, hold_s)
        counts = {"in_flight": len(self._in_flight), "tickets": self._tickets_seen}
        return counts | {"direct": self._direct, "changes": self._changes}

    async def _drain(self, tickets: int, grace_s: float, timeout_s: float) -> int:
        """Close, wait until nothing is in flight, and return how many had to be cut off.

        `tickets` requests have been promised this engine since it woke, and some may still be on
        their way. They get `grace_s` to arrive. Otherwise two models could wake in turn for ever,
        each put back to sleep just before its request came in.
        """
        self._open, self._tickets_expected = False, tickets
        await until(self._changed, lambda: self._tickets_seen >= tickets, grace_s)
        self._tickets_expected = 0
        await until(self._emptied, lambda: not self._in_flight, timeout_s)
        stragglers = [request for request in self._in_flight if not request.expired()]
        for request in stragglers:
            request.reschedule(0)
        await until(self._emptied, lambda: not self._in_flight)
        return len(stragglers)


class _Reply:
    """Remembers how far a reply has got, so that it can be ended with an error."""

    def __init__(self, send: asgi.Send) -> None:
        self._send = send
        self._content_type: bytes | None = None
        self._complete = False

    async def send(self, message: asgi.Message) -> None:
        await self._send(message)
        if message["type"] == "http.response.start":
            self._content_type = asgi.header(message.get("headers", ()), b"content-type")
        else:
            self._complete = not message.get("more_body")

    async def fail(self, error: FmaError, path: str) -> None:
        if self._content_type is None:
            await asgi.send_error(self._send, error)
        elif self._content_type.startswith(asgi.EVENT_STREAM) and not self._complete:
            await asgi.end_stream_with_error(self._send, error, path)
