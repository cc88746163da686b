"""An exchange is what one request sends to an engine, and how it takes the answer.

Nearly every request is a plain POST. The Responses API and realtime sessions have subclasses, and
so get the same checks, waits, retries and record as any other request.
"""

from collections.abc import Callable

import aiohttp
import msgspec

from fma_ray import asgi
from fma_ray.gateway.body_limits import BodyReader
from fma_ray.gateway.proxy.engine_connections import ConnectionPool
from fma_ray.gateway.proxy.response_streamer import ResponseStreamer
from fma_ray.gateway.proxy.usage_reader import UsageReader
from fma_ray.protocol.engine_http import LOAD_HEADER, REFUSED_HEADER
from fma_ray.protocol.routing import Route, Target

_REFUSED_HEADER = REFUSED_HEADER.encode()
_LOAD_HEADER = LOAD_HEADER.encode()


class Attempt(msgspec.Struct, kw_only=True):
    """One attempt to send a request to one engine."""

    connections: ConnectionPool
    session: aiohttp.ClientSession  # For anything but the POST of the request.
    route: Route
    target: str  # The path and the query.
    headers: list[tuple[str, str]]
    body: bytes
    streamer: ResponseStreamer
    usage: UsageReader
    on_load_report: Callable[[str, int], None] | None  # If the gate is asked for LOAD_HEADER.


class Exchange:
    """A POST of the request's body, whose response goes to the client."""

    preferred_route: Route | None = None  # The replica that served the conversation's last turn.

    async def prepare(self, target: Target, body: bytes, reader: BodyReader) -> None:
        """Act on a request that has passed every check, before an engine is woken for it."""

    async def run(self, attempt: Attempt) -> bool:
        """Carry out an attempt. Return False if the engine's gate has refused it."""
        connection = await attempt.connections.take(attempt.route.url)
        try:
            await connection.post(attempt.target, attempt.headers, attempt.body)
            if asgi.header(connection.headers, _REFUSED_HEADER):
                return False
            if attempt.on_load_report and (others := asgi.header(connection.headers, _LOAD_HEADER)):
                attempt.on_load_report(attempt.route.engine, int(others))
            await attempt.streamer.send_response(connection, attempt.usage)
            return True
        finally:
            attempt.connections.give_back(connection)


PLAIN_POST = Exchange()
