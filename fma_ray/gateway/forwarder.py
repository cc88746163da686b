"""The token path: find an awake engine, send it the request, and pass its reply back."""

import asyncio
import time
from contextlib import suppress
from itertools import count

import aiohttp
from yarl import URL

from fma_ray import asgi
from fma_ray.controller.waiters import Admission
from fma_ray.engines.base import KEEP_ALIVE_S
from fma_ray.engines.gate import REFUSED_HEADER, REQUEST_HEADER, SECRET_HEADER, TICKET_HEADER
from fma_ray.errors import FmaError, UnreachableError, log_hint
from fma_ray.gateway.control import Control
from fma_ray.gateway.flights import CONTROLLER
from fma_ray.gateway.pulse import Pulse
from fma_ray.gateway.relay import PER_HOP, Relay
from fma_ray.gateway.table import LocalTable
from fma_ray.launcher.messages import Route
from fma_ray.tasks import Tasks

_NOT_SENT_ON = PER_HOP | {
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
    REQUEST_HEADER.encode(),
}

# The controller hears of a crash only once the engine's processes are gone, which takes seconds;
# and of a lost node only once it has been silent for a while.
_RETRY_DELAYS_S = (0, 0.02, 0.1, 0.3, 0.5, 1, 1, *[2] * 12)
# A request that has seen this many engines die may be what kills them, though no launcher says so.
_MAX_ENGINES_LOST = 2
_CULPRIT_TIMEOUT_S = 15.0


class Forwarder:
    """Serve cancels a request's task when its client leaves, which closes the engine's side too."""

    def __init__(self, control: Control, table: LocalTable, pulse: Pulse) -> None:
        self._control, self._table, self._flights = control, table, pulse.flights
        self._ids = (f"{pulse.id}-{number}" for number in count())
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S / 2),
            timeout=aiohttp.ClientTimeout(sock_connect=10),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=["accept-encoding"],
        )
        self._tasks = Tasks()

    async def forward(self, model: str, scope: asgi.Scope, body: bytes, relay: Relay) -> None:
        delays, lost = iter(_RETRY_DELAYS_S), set()
        request_id = next(self._ids)
        route, has_ticket = self._table.least_loaded(model, self._flights), False
        while True:
            if route is None:
                began = time.monotonic()
                admission = await self._acquire(model)
                route, has_ticket = admission.route, True
                relay.waited(time.monotonic() - began, admission.start)
            try:
                async with (
                    self._flights.to(route.engine),
                    self._post(route, scope, body, request_id, has_ticket) as reply,
                ):
                    if REFUSED_HEADER not in reply.headers:
                        return await relay.copy(reply)
                problem = "it turns requests away"
            except (aiohttp.ClientError, TimeoutError) as error:
                if relay.has_begun:
                    return await relay.break_off()
                problem = "its connection broke" if str(error) else "it has gone silent"
                never_got_it = aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError
                if not isinstance(error, never_got_it):
                    lost.add(route.engine)
                    self._table.drop(model, route)
                    await self._refuse_if_culprit(model, route, request_id, relay)
            # The route was stale, or the engine has died. The client has seen nothing yet.
            self._table.drop(model, route)
            route, delay_s = None, next(delays, None)
            if delay_s is None or len(lost) >= _MAX_ENGINES_LOST:
                message = f"The engine of {model} failed: {problem}. {log_hint(model)}"
                raise FmaError("engine_failed", message)
            await asyncio.sleep(delay_s)
            relay.waited(delay_s)

    async def close(self) -> None:
        await self._tasks.cancel()
        await self._session.close()

    async def _refuse_if_culprit(
        self, model: str, route: Route, request_id: str, relay: Relay
    ) -> None:
        """Keep a request that has crashed one engine from reaching the next."""
        began, culprit = time.monotonic(), None
        with suppress(FmaError, TimeoutError):
            asked = self._control.culprit(route.engine)
            culprit = await asyncio.wait_for(asked, _CULPRIT_TIMEOUT_S)
        relay.waited(time.monotonic() - began)
        if culprit == request_id:
            what = f"The engine of {model} crashed on this request, so it was not sent to another."
            raise FmaError("engine_failed", f"{what} {log_hint(model)}")

    async def _acquire(self, model: str) -> Admission:
        waiter = next(self._ids)
        try:
            async with self._flights.to(CONTROLLER):
                admission = await self._control.acquire(waiter, model)
        except (asyncio.CancelledError, TimeoutError) as error:
            self._tasks.spawn(self._control.cancel(waiter))
            if isinstance(error, TimeoutError):
                message = f"{model} is not awake, and the controller does not answer."
                raise UnreachableError(message) from None
            raise
        self._table.add(model, admission.route)
        return admission

    def _post(
        self, route: Route, scope: asgi.Scope, body: bytes, request_id: str, has_ticket: bool
    ) -> aiohttp.client._RequestContextManager:
        headers = [
            (name.decode("latin-1"), value.decode("latin-1"))
            for name, value in scope["headers"]
            if name not in _NOT_SENT_ON
        ]
        headers += [(SECRET_HEADER, route.secret), (REQUEST_HEADER, request_id)]
        if has_ticket:
            headers.append((TICKET_HEADER, "1"))
        # The path is one from the allow-list, whichever way the client spelled it.
        query = scope["query_string"].decode("latin-1")
        url = URL(f"{route.url}{scope['path']}{query and '?'}{query}", encoded=True)
        return self._session.post(url, data=body, headers=headers, allow_redirects=False)
