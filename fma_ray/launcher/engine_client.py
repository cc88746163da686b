"""This module makes the launcher's HTTP calls to one engine: to its gate and its control routes.

It uses aiohttp, which is quicker than httpx, because every switch makes four of these calls. The
calls have no timeouts of their own: each caller sets a deadline for its whole operation.
"""

import json
from dataclasses import dataclass
from typing import Any

import aiohttp

from fma_ray.engines.gate import (
    GATE_CLOSE_PATH,
    GATE_DRAIN_PATH,
    GATE_LOAD_PATH,
    GATE_OPEN_PATH,
    GATE_PATH,
)
from fma_ray.errors import FmaError
from fma_ray.protocol.engine_http import KEEP_ALIVE_S, SECRET_HEADER

_BODY_EXCERPT_BYTES = 300


@dataclass(frozen=True, kw_only=True)
class GateCounts:
    """The requests that a gate has counted. `EngineStats` describes the first three fields."""

    in_flight: int
    tickets: int
    unticketed: int
    changes: int  # It rises whenever a request begins or ends.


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
        self._session = session
        self._url = url
        self._headers = {SECRET_HEADER: control_secret}

    async def open_gate(self) -> None:
        await self.command(GATE_OPEN_PATH)

    async def close_gate(self, tickets: int) -> None:
        """Have the gate refuse requests, apart from those of the `tickets` still to arrive."""
        await self.command(GATE_CLOSE_PATH, {"tickets": tickets})

    async def drain(self, tickets: int, grace_s: float, timeout_s: float) -> int:
        """Close the gate and wait until it is empty. Return how many requests it had to cut off."""
        fields = {"tickets": tickets, "grace_s": grace_s, "timeout_s": timeout_s}
        response = await self.command(GATE_DRAIN_PATH, fields)
        return int(response["cut_off"])

    async def in_flight(self) -> int:
        """Return the number of requests that the engine is serving."""
        response = await self.command(GATE_PATH)
        return int(response["in_flight"])

    async def poll_counts(self, seen_changes: int, hold_s: float) -> GateCounts:
        """Wait for the gate's counts to change, and then for up to `hold_s` until it is idle."""
        response = await self.command(GATE_LOAD_PATH, {"after": seen_changes, "hold_s": hold_s})
        return GateCounts(**response)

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

    async def post(self, path: str, fields: object) -> tuple[int, bytes]:
        """Post `fields` as JSON, and return the response's status and body."""
        url = self._url + path
        async with self._session.post(url, json=fields, headers=self._headers) as response:
            return response.status, await response.read()


def bad_status_error(path: str, status: int, body: bytes) -> FmaError:
    """Return the error for an unexpected status. Only administrators see the body."""
    return FmaError(
        "engine_failed", f"it answered {path} with HTTP {status}", detail=_excerpt(body)
    )


def _excerpt(body: bytes) -> str:
    return body[:_BODY_EXCERPT_BYTES].decode(errors="replace")
