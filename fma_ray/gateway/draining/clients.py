"""A draining gateway goes on answering while its clients move to other gateways.

A Service needs a moment to forget a Pod, and it never moves a connection that is open. So the
gateway fails its health check, and closes each connection after its next response.
"""

import asyncio
import math
import time

from fma_ray import asgi
from fma_ray.errors import FmaError
from fma_ray.gateway import paths

LEAVE_S = 5.0  # The time that a Service gets to stop sending new connections.
QUIET_S = 1.0  # The clients have left once no inference request has come for this long.
# Requests that still come after this long are refused, or the drain might never end.
REFUSE_AFTER_S = 30.0

_CLOSE = (b"connection", b"close")


class Clients:
    """Counts a gateway's open requests, and says whether more are to be expected."""

    def __init__(self) -> None:
        self.open_requests = 0
        self.draining = asyncio.Event()
        self._began_s = math.inf
        self._arrival_s = -math.inf
        self._refuse_from_s = math.inf

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._began_s

    @property
    def have_left(self) -> bool:
        now_s = time.monotonic()
        return now_s >= max(self._began_s + LEAVE_S, self._arrival_s + QUIET_S)

    def begin_drain(self) -> None:
        self._began_s = time.monotonic()
        self._refuse_from_s = self._began_s + REFUSE_AFTER_S
        self.draining.set()

    def refuse_more(self) -> None:
        """Refuse inference from now on. A refusal can be retried, unlike an answer that is cut."""
        self._refuse_from_s = -math.inf

    def check(self, path: str, *, is_inference: bool) -> None:
        """Take a request that arrives during the drain, or raise an error."""
        now_s = time.monotonic()
        if path == paths.HEALTH or (is_inference and now_s >= self._refuse_from_s):
            raise draining_error()
        if is_inference:
            self._arrival_s = now_s


def draining_error() -> FmaError:
    message = "This gateway's node is draining. Connect again, to reach another gateway."
    return FmaError("unavailable", message, retry_after_s=1)


def closing_connection(send: asgi.Send) -> asgi.Send:
    """Wrap `send` so that the response is the last on its connection."""

    async def send_with_close(message: asgi.Message) -> None:
        if message["type"] == "http.response.start" and _CLOSE not in message["headers"]:
            message = {**message, "headers": [*message["headers"], _CLOSE]}
        await send(message)

    return send_with_close
