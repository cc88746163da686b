"""A wake, a sleep or a stop can answer before it is done, if its client prefers that.

The status page asks for this, because a command holds a connection for as long as it waits, and a
browser opens only six to a server.
"""

import asyncio
import logging
from collections.abc import Awaitable

from starlette.requests import Request
from starlette.responses import Response

from fma_ray.errors import FmaError
from fma_ray.gateway.responses import json_response
from fma_ray.tasks import Tasks

logger = logging.getLogger(__name__)

PATHS = frozenset({"/fma/v1/wake", "/fma/v1/sleep", "/fma/v1/stop"})
# A refusal comes within this time, so the client still gets it.
PATIENCE_S = 0.5


def is_preferred(request: Request) -> bool:
    """Return whether the request has RFC 7240's `Prefer: respond-async`."""
    preferences = ",".join(request.headers.getlist("prefer")).lower().split(",")
    return "respond-async" in map(str.strip, preferences)


class AsyncCommands:
    """Carries on the commands whose clients have stopped waiting."""

    def __init__(self) -> None:
        self._tasks = Tasks()

    async def respond(self, command: Awaitable[object]) -> Response:
        """Return the command's outcome if that comes at once, and otherwise 202 Accepted."""
        task = self._tasks.spawn(_outcome(command))
        await asyncio.wait([task], timeout=PATIENCE_S)
        if not task.done():
            return json_response({}, 202)
        if isinstance(outcome := task.result(), FmaError):
            raise outcome
        return json_response(outcome)


async def _outcome(command: Awaitable[object]) -> object:
    try:
        return await command
    except FmaError as error:
        logger.warning("An administrator's command failed: %s", error.message)
        return error
