"""The token path: find an awake engine, send it the request, and pass its reply back."""

import asyncio
import time
from contextlib import suppress
from functools import partial
from itertools import count
from typing import NamedTuple

import aiohttp
from yarl import URL

from fma_ray import asgi
from fma_ray.errors import FmaError, UnreachableError, log_hint
from fma_ray.gateway.flights import CONTROLLER
from fma_ray.gateway.pulse import Pulse
from fma_ray.gateway.relay import PER_HOP, Relay
from fma_ray.gateway.suspects import Suspect, Suspects
from fma_ray.gateway.table import LocalTable
from fma_ray.protocol.engine_http import (
    KEEP_ALIVE_S,
    REFUSED_HEADER,
    REQUEST_HEADER,
    SECRET_HEADER,
    TICKET_HEADER,
)
from fma_ray.protocol.gateway import RoutingApi
from fma_ray.protocol.routing import Admission, Route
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
_CULPRIT_TIMEOUT_S = 15.0


class _Lost(NamedTuple):
    engine: str
    problem: str


class Forwarder:
    """Serve cancels a request's task when its client leaves, which closes the engine's side too."""

    def __init__(self, control: RoutingApi, table: LocalTable, pulse: Pulse) -> None:
        self._control, self._table, self._flights = control, table, pulse.flights
        self._gateway = pulse.id
        self._ids = (f"{pulse.id}-{number}" for number in count())
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S / 2),
            timeout=aiohttp.ClientTimeout(sock_connect=10),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=["accept-encoding"],
        )
        self._suspects = Suspects()
        self._tasks = Tasks()

    async def forward(self, model: str, scope: asgi.Scope, body: bytes, relay: Relay) -> None:
        """Send it to an engine; and if that ends before any reply, to one more."""
        request_id = next(self._ids)
        send = partial(self._send, model, scope, body, relay, request_id)
        if not (lost := await send()):
            return
        suspect = self._suspects.add(lost.engine)
        try:
            began = time.monotonic()
            if (crashing_request := await self._culprit(lost.engine)) == request_id:
                if not await suspect.is_cleared():
                    raise _crashed_on_it(model)
            elif crashing_request:
                await suspect.await_earlier_ones()
            relay.waited(time.monotonic() - began)
            if lost := await send(suspect):
                suspect.note_another_crash(lost.engine)
                # Blamed or not, a request that has seen two engines die may be the cause.
                is_blamed = await self._culprit(lost.engine) == request_id
                raise _crashed_on_it(model) if is_blamed else _failed(model, lost.problem)
        finally:
            suspect.end()

    async def close(self) -> None:
        await self._tasks.cancel()
        await self._session.close()

    async def _send(
        self,
        model: str,
        scope: asgi.Scope,
        body: bytes,
        relay: Relay,
        request_id: str,
        suspect: Suspect | None = None,
    ) -> _Lost | None:
        """Try until an engine takes the request. Return that engine if it ends with no reply."""
        route = None if suspect else self._table.least_loaded(model, self._flights)
        delays, has_ticket = iter(_RETRY_DELAYS_S), False
        while True:
            if route is None:
                began = time.monotonic()
                admission = await self._acquire(model)
                route, has_ticket = admission.route, True
                relay.waited(time.monotonic() - began, admission.start)
            # Until the controller hears of an engine's end, it may name that one again.
            is_known_lost = suspect is not None and suspect.knows_lost(route.engine)
            if suspect and not is_known_lost:
                suspect.note_sent_again()
            try:
                async with (
                    self._flights.to(route.engine),
                    self._post(route, scope, body, request_id, has_ticket) as reply,
                ):
                    if REFUSED_HEADER not in reply.headers:
                        await relay.copy(reply)
                        return None
                problem = "it turns requests away"
            except (aiohttp.ClientError, TimeoutError) as error:
                if relay.has_begun:
                    await relay.break_off()
                    return None
                problem = "its connection broke" if str(error) else "it has gone silent"
                never_got_it = aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError
                if not (isinstance(error, never_got_it) or is_known_lost):
                    self._table.drop(model, route)
                    return _Lost(route.engine, problem)
            # The route was stale, or the engine has died. The client has seen nothing yet.
            self._table.drop(model, route)
            route, delay_s = None, next(delays, None)
            if delay_s is None:
                raise _failed(model, problem)
            await asyncio.sleep(delay_s)
            relay.waited(delay_s)

    async def _culprit(self, engine: str) -> str | None:
        """Return the id of the request that is blamed, if the engine has crashed."""
        with suppress(FmaError, TimeoutError):
            return await asyncio.wait_for(
                self._control.crashing_request(engine), _CULPRIT_TIMEOUT_S
            )
        return None

    async def _acquire(self, model: str) -> Admission:
        waiter = next(self._ids)
        try:
            async with self._flights.to(CONTROLLER):
                admission = await self._control.acquire(self._gateway, waiter, model)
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


def _crashed_on_it(model: str) -> FmaError:
    what = f"The engine of {model} crashed on this request, so it was not sent to another."
    return FmaError("engine_failed", f"{what} {log_hint(model)}")


def _failed(model: str, problem: str) -> FmaError:
    return FmaError("engine_failed", f"The engine of {model} failed: {problem}. {log_hint(model)}")
