"""The token path: find an awake engine, send it the request, and pass its reply back."""

import asyncio
import secrets
import time

import aiohttp
from yarl import URL

from fma_ray import asgi
from fma_ray.controller.controller import Admission
from fma_ray.engines.base import KEEP_ALIVE_S
from fma_ray.engines.gate import REFUSED_HEADER, SECRET_HEADER, TICKET_HEADER
from fma_ray.errors import FmaError
from fma_ray.gateway.control import Control
from fma_ray.gateway.table import LocalTable
from fma_ray.launcher.messages import Route
from fma_ray.tasks import Tasks

_PER_HOP = {b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade"}
_NOT_SENT_ON = _PER_HOP | {
    b"host",
    b"content-length",
    b"expect",
    b"accept-encoding",
    b"authorization",
    b"proxy-authorization",
    b"cookie",
    b"x-api-key",
    SECRET_HEADER.encode(),
    TICKET_HEADER.encode(),
}
# Serve adds the last three itself.
_NOT_SENT_BACK = _PER_HOP | {b"date", b"server", b"x-request-id"}
_UNBUFFERED = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]

# The controller hears of a crash only once the engine's processes are gone, which takes seconds.
_RETRY_DELAYS_S = (0, 0.02, 0.1, 0.3, 0.5, 1, 1, 2, 3)
# A request that has seen this many engines die may be what kills them.
_MAX_ENGINES_LOST = 2


class Forwarder:
    """Serve cancels a request's task when its client leaves, which closes the engine's side too."""

    def __init__(self, control: Control, table: LocalTable) -> None:
        self._control = control
        self._table = table
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S / 2),
            timeout=aiohttp.ClientTimeout(sock_connect=10),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=["accept-encoding"],
        )
        self._tasks = Tasks()
        self._tasks.spawn(table.follow())

    async def forward(self, model: str, scope: asgi.Scope, body: bytes, send: asgi.Send) -> None:
        start, waited_s = "awake", 0.0
        delays, lost = iter(_RETRY_DELAYS_S), set()
        route, has_ticket = self._table.least_loaded(model), False
        while True:
            began = time.monotonic()
            try:
                if route is None:
                    admission = await self._acquire(model)
                    route, has_ticket = admission.route, True
                    start = start if admission.start == "awake" else admission.start
                    waited_s += time.monotonic() - began
                with self._table.using(route):
                    async with self._post(route, scope, body, has_ticket) as reply:
                        if REFUSED_HEADER not in reply.headers:
                            return await _relay(reply, _timing(start, waited_s), send)
                problem = "it turns requests away"
            except aiohttp.ClientError as error:
                assert route is not None
                problem = str(error) or type(error).__name__
                if not isinstance(error, aiohttp.ClientConnectorError):
                    lost.add(route.engine)
            # The route was stale, or the engine has died. The client has seen nothing yet.
            self._table.drop(model, route)
            route, delay_s = None, next(delays, None)
            if delay_s is None or len(lost) >= _MAX_ENGINES_LOST:
                message = f"The engine of {model} failed: {problem}. See `fma logs`."
                raise FmaError("engine_failed", message)
            await asyncio.sleep(delay_s)
            waited_s += delay_s

    async def close(self) -> None:
        await self._tasks.cancel()
        await self._session.close()

    async def _acquire(self, model: str) -> Admission:
        waiter = secrets.token_hex(8)
        try:
            admission = await self._control.acquire(waiter, model)
        except asyncio.CancelledError:
            self._tasks.spawn(self._control.cancel(waiter))
            raise
        self._table.add(model, admission.route)
        return admission

    def _post(
        self, route: Route, scope: asgi.Scope, body: bytes, has_ticket: bool
    ) -> aiohttp.client._RequestContextManager:
        headers = [
            (name.decode("latin-1"), value.decode("latin-1"))
            for name, value in scope["headers"]
            if name not in _NOT_SENT_ON
        ]
        headers.append((SECRET_HEADER, route.secret))
        if has_ticket:
            headers.append((TICKET_HEADER, "1"))
        # The path is one from the allow-list, whichever way the client spelled it.
        query = scope["query_string"].decode("latin-1")
        url = URL(f"{route.url}{scope['path']}{query and '?'}{query}", encoded=True)
        return self._session.post(url, data=body, headers=headers, allow_redirects=False)


def _timing(start: str, waited_s: float) -> list[tuple[bytes, bytes]]:
    return [(b"x-fma-start", start.encode()), (b"x-fma-wait-ms", b"%d" % round(waited_s * 1000))]


async def _relay(
    reply: aiohttp.ClientResponse, headers: list[tuple[bytes, bytes]], send: asgi.Send
) -> None:
    """Raise ClientError only while nothing has been sent."""
    received = ((name.lower(), value) for name, value in reply.raw_headers)
    headers += [header for header in received if header[0] not in _NOT_SENT_BACK]
    if not asgi.header(headers, b"content-type").startswith(asgi.EVENT_STREAM):
        body = await reply.read()
        await asgi.send_head(send, reply.status, headers)
        return await asgi.send_chunk(send, body, last=True)
    chunk = await reply.content.readany()
    await asgi.send_head(send, reply.status, list(dict(headers + _UNBUFFERED).items()))
    try:
        while chunk:
            await asgi.send_chunk(send, chunk)
            chunk = await reply.content.readany()
    except aiohttp.ClientError:
        error = FmaError("engine_failed", "The engine ended in the middle of its reply.")
        return await asgi.end_stream_with_error(send, error)
    return await asgi.send_chunk(send, b"", last=True)
