"""Reading requests' bodies, within a limit on all that the gateway holds of them."""

import asyncio

from fma_ray import asgi
from fma_ray.errors import FmaError
from fma_ray.gateway import bodies, encodings
from fma_ray.units import format_bytes

MAX_HELD_BYTES = 2**30
UPLOAD_TIMEOUT_S = 300.0
# So that a queue of large requests cannot shut out the ordinary ones.
_FREE_BYTES = 64 * 2**10


class Intake:
    def __init__(self) -> None:
        self.held_bytes = 0


class Body:
    """A context for one request. Its body counts until the end, since a retry would need it."""

    def __init__(self, intake: Intake, scope: asgi.Scope, receive: asgi.Receive) -> None:
        self._intake, self._scope, self._receive = intake, scope, receive
        self._size = self._charged = 0

    def __enter__(self) -> "Body":
        return self

    def __exit__(self, *_: object) -> None:
        self._intake.held_bytes -= self._charged

    async def read(self) -> bytes:
        """Return the body as a form or as plain UTF-8, and make the scope's headers say so."""
        headers = self._scope["headers"]
        body = await self._upload(asgi.header(headers, b"content-length"))
        if encoding := asgi.header(headers, b"content-encoding"):
            if encoding.lower() not in (b"identity", b"utf-8", b"utf8"):  # A common mix-up.
                body = await self._decompress(body, encoding)
            headers = _without(headers, b"content-encoding")
        content_type = asgi.header(headers, b"content-type")
        if not bodies.is_form(content_type):
            body = encodings.to_utf8(body, content_type)
            self._hold(len(body))
            if content_type != encodings.JSON:
                headers = [*_without(headers, b"content-type"), (b"content-type", encodings.JSON)]
        self._scope["headers"] = headers
        return body

    async def _upload(self, content_length: bytes) -> bytes:
        length = int(content_length) if content_length.isdigit() else None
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
        self._hold(self._size)
        return message

    async def _decompress(self, body: bytes, encoding: bytes) -> bytes:
        plain = bytearray()
        for piece in encodings.decompress(body, encoding):
            plain += piece
            self._hold(len(plain))
            await asyncio.sleep(0)  # Other requests go on meanwhile.
        return bytes(plain)

    def _hold(self, body_bytes: int) -> None:
        """Count a body that has grown to this size against both limits."""
        if (more := body_bytes - _FREE_BYTES - self._charged) > 0:
            asgi.check_size(body_bytes)
            if self._intake.held_bytes + more > MAX_HELD_BYTES:
                held = (
                    f"The gateway already holds {format_bytes(MAX_HELD_BYTES)} of large requests."
                )
                raise FmaError("queue_full", held, retry_after_s=1)
            self._intake.held_bytes += more
            self._charged += more


def _without(headers: asgi.Headers, name: bytes) -> list[tuple[bytes, bytes]]:
    return [header for header in headers if header[0] != name]
