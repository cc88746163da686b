"""Reading requests' bodies, within a limit on all that the gateway holds of them."""

import asyncio

from fma_ray import asgi
from fma_ray.errors import FmaError
from fma_ray.units import format_bytes

MAX_HELD_BYTES = 2**30
UPLOAD_TIMEOUT_S = 300.0
# So that a queue of large requests cannot shut out the ordinary ones.
_FREE_BYTES = 64 * 2**10


class Intake:
    def __init__(self) -> None:
        self.requests = 0
        self.held_bytes = 0


class Body:
    """A context for one request. Its body counts until the end, since a retry would need it."""

    def __init__(self, intake: Intake, scope: asgi.Scope, receive: asgi.Receive) -> None:
        self._intake, self._receive = intake, receive
        self._length = asgi.header(scope["headers"], b"content-length")
        self._size = self._charged = 0

    def __enter__(self) -> "Body":
        self._intake.requests += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._intake.requests -= 1
        self._intake.held_bytes -= self._charged

    async def read(self) -> bytes:
        length = int(self._length) if self._length.isdigit() else None
        if length is not None and length <= _FREE_BYTES:
            return await asgi.read_body(self._receive)
        asgi.check_size(length or 0)
        try:
            async with asyncio.timeout(UPLOAD_TIMEOUT_S):
                return await asgi.read_body(self._metered)
        except TimeoutError:
            message = f"The body did not arrive within {UPLOAD_TIMEOUT_S:g} s."
            raise FmaError("invalid_request", message) from None

    async def _metered(self) -> asgi.Message:
        message = await self._receive()
        self._size += len(message.get("body", b""))
        if (more := self._size - _FREE_BYTES - self._charged) > 0:
            if self._intake.held_bytes + more > MAX_HELD_BYTES:
                held = (
                    f"The gateway already holds {format_bytes(MAX_HELD_BYTES)} of large requests."
                )
                raise FmaError("queue_full", held, retry_after_s=1)
            self._intake.held_bytes += more
            self._charged += more
        return message
