"""This module makes the launcher's HTTP calls to one engine: to its gate and its control routes.

It uses aiohttp, which is quicker than httpx, because every switch makes four of these calls. The
calls have no timeouts of their own: each caller sets a deadline for its whole operation.
"""

import json
from dataclasses import asdict
from typing import Any

import aiohttp

from fma_ray.engines.gate import (
    GATE_CLOSE_PATH,
    GATE_COUNTS_PATH,
    GATE_DRAIN_PATH,
    GATE_OPEN_PATH,
    GATE_PATH,
    GATE_RESUME_PATH,
    GateCounts,
)
from fma_ray.errors import FmaError
from fma_ray.protocol.engine import Drain
from fma_ray.protocol.engine_http import KEEP_ALIVE_S, SECRET_HEADER

_BODY_EXCERPT_BYTES = 300
_NO_COUNTS = GateCounts(
    in_flight=0, tickets=0, unticketed=0, pausable=0, paused=0, resume_s=0.0, version=0
)


def create_session() -> aiohttp.ClientSession:
    """Return a session for the clients of all of a launcher's engines to share."""
    # An idle connection is dropped well before the engine would close it under a new call.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S / 2)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())


class EngineHttpClient:
    """Calls one engine with its control secret, which passes the gate even when that is closed.

    A call raises `aiohttp.ClientError` if the engine is gone. `get` and `command` make this class
    an `EngineClient`, through which a driver calls the routes of its own kind of engine.
    """

    def __init__(self, session: aiohttp.ClientSession, url: str, control_secret: str) -> None:
        self.counts = _NO_COUNTS  # The newest that any response of the gate has had.
        self._session = session
        self._url = url
        self._headers = {SECRET_HEADER: control_secret}

    async def open_gate(self, hang_timeout_s: float, secret: str) -> None:
        """Resume any paused requests, and admit those with `secret`. The timeout is a stall's."""
        fields = {"hang_timeout_s": hang_timeout_s, "secret": secret}
        self._record(await self.command(GATE_OPEN_PATH, fields))

    async def resume(self) -> None:
        """Resume any paused requests, and leave the gate closed."""
        self._record(await self.command(GATE_RESUME_PATH))

    async def close_gate(self, tickets: int) -> None:
        """Have the gate refuse requests, apart from those of the `tickets` still to arrive."""
        await self.command(GATE_CLOSE_PATH, {"tickets": tickets})

    async def drain(self, drain: Drain) -> int:
        """Close the gate and empty the engine as `drain` says. Return how many were cut off."""
        response = await self.command(GATE_DRAIN_PATH, asdict(drain))
        self._record(response["counts"])
        return int(response["cut_off"])

    async def read_counts(self) -> GateCounts:
        return self._record(await self.command(GATE_PATH))

    async def poll_counts(self, seen_version: int, hold_s: float) -> GateCounts:
        """Wait for the gate's counts to change, and then for up to `hold_s` until it is idle."""
        fields = {"after": seen_version, "hold_s": hold_s}
        return self._record(await self.command(GATE_COUNTS_PATH, fields))

    async def command(self, path: str, fields: object = None) -> dict[str, Any]:
        """Post `fields`, and return the JSON response. Raise FmaError for any status but 200."""
        status, body = await self.post(path, fields)
        if status != 200:
            raise bad_status_error(path, status, body)
        return dict(json.loads(body or b"{}"))  # Older releases of vLLM send no body.

    async def get(self, path: str) -> tuple[int, str]:
        """Return the response's status, and the beginning of its body."""
        async with self._session.get(self._url + path, headers=self._headers) as response:
            return response.status, _excerpt(await response.read())

    async def read(self, path: str) -> str:
        """Return the whole body of a successful response."""
        async with self._session.get(
            self._url + path, headers=self._headers, allow_redirects=False, raise_for_status=True
        ) as response:
            return (await response.read()).decode(errors="replace")

    async def post(self, path: str, fields: object) -> tuple[int, bytes]:
        """Post `fields` as JSON, and return the response's status and body."""
        url = self._url + path
        async with self._session.post(url, json=fields, headers=self._headers) as response:
            return response.status, await response.read()

    def _record(self, fields: dict[str, Any]) -> GateCounts:
        """Return the newest counts. Responses may overtake each other, so these may not be them."""
        counts = GateCounts(**fields)
        if counts.version >= self.counts.version:
            self.counts = counts
        return self.counts


def bad_status_error(path: str, status: int, body: bytes) -> FmaError:
    """Return the error for an unexpected status. Only administrators see the body."""
    return FmaError(
        "engine_failed", f"it answered {path} with HTTP {status}", detail=_excerpt(body)
    )


def _excerpt(body: bytes) -> str:
    return body[:_BODY_EXCERPT_BYTES].decode(errors="replace")
