"""An exchange is what one request sends to an engine, and how it takes the answer.

Nearly every request is a plain POST. The Responses API and realtime sessions have subclasses, and
so get the same checks, waits, retries and record as any other request.
"""

from dataclasses import dataclass

import aiohttp
from yarl import URL

from fma_ray.gateway.body_limits import BodyReader
from fma_ray.gateway.proxy.response_streamer import ResponseStreamer
from fma_ray.gateway.proxy.usage_reader import UsageReader
from fma_ray.protocol.engine_http import REFUSED_HEADER
from fma_ray.protocol.routing import Route, Target


@dataclass(kw_only=True, slots=True)
class Attempt:
    """One attempt to send a request to one engine."""

    session: aiohttp.ClientSession
    route: Route
    url: URL
    headers: list[tuple[str, str]]
    body: bytes
    streamer: ResponseStreamer
    usage: UsageReader


class Exchange:
    """A POST of the request's body, whose response goes to the client."""

    preferred_route: Route | None = None  # It is tried first, whatever its load.

    async def prepare(self, target: Target, body: bytes, reader: BodyReader) -> None:
        """Act on a request that has passed every check, before an engine is woken for it."""

    async def run(self, attempt: Attempt) -> bool:
        """Carry out an attempt. Return False if the engine's gate has refused it."""
        async with attempt.session.post(
            attempt.url, data=attempt.body, headers=attempt.headers, allow_redirects=False
        ) as response:
            if REFUSED_HEADER in response.headers:
                return False
            await attempt.streamer.send_response(response, attempt.usage)
            return True


PLAIN_POST = Exchange()
