"""This module reads request bodies within limits on their size, their total and their upload time.

The gateway holds each body until its request ends, because a retry needs it. Without a limit on the
total, a queue of large requests could use up the node's memory.
"""

import asyncio
from dataclasses import dataclass
from typing import Self

from fma_ray import asgi
from fma_ray.errors import FmaError
from fma_ray.gateway import encodings, model_field
from fma_ray.units import format_bytes

MAX_HELD_BYTES = 2**30
UPLOAD_TIMEOUT_S = 300.0
# This much of each body is not charged, so that large requests cannot shut out ordinary ones.
_UNCHARGED_BYTES = 64 * 2**10
# These values of Content-Encoding mean no compression. Clients often put a charset there.
_NOT_COMPRESSED = (b"identity", b"utf-8", b"utf8")


@dataclass
class BodyBudget:
    """The bytes charged for all of one gateway's request bodies. MAX_HELD_BYTES is the limit."""

    held_bytes: int = 0


class BodyReader:
    """Reads one request's body, and charges it to the budget until the `with` block ends."""

    def __init__(self, budget: BodyBudget, scope: asgi.Scope, receive: asgi.Receive) -> None:
        self._budget = budget
        self._scope = scope
        self._receive = receive
        self._received_bytes = 0
        self._charged_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._budget.held_bytes -= self._charged_bytes

    async def read(self) -> bytes:
        """Return the body as a multipart form or as plain UTF-8, uncompressed.

        The headers in the scope are updated to describe what is returned.
        """
        headers = self._scope["headers"]
        body = await self._receive_body(asgi.header(headers, b"content-length"))
        if encoding := asgi.header(headers, b"content-encoding"):
            if encoding.lower() not in _NOT_COMPRESSED:
                body = await self._decompress(body, encoding)
            headers = _without(headers, b"content-encoding")
        content_type = asgi.header(headers, b"content-type")
        if not model_field.is_form(content_type):
            body = encodings.to_utf8(body, content_type)
            self.charge(len(body))
            if content_type != encodings.JSON:
                headers = [*_without(headers, b"content-type"), (b"content-type", encodings.JSON)]
        self._scope["headers"] = headers
        return body

    async def _receive_body(self, content_length: bytes) -> bytes:
        stated_bytes = int(content_length) if content_length.isdigit() else None
        if stated_bytes is not None and stated_bytes <= _UNCHARGED_BYTES:
            return await asgi.read_body(self._receive)
        asgi.check_size(stated_bytes or 0)
        try:
            async with asyncio.timeout(UPLOAD_TIMEOUT_S):
                return await asgi.read_body(self._receive_and_charge)
        except TimeoutError:
            message = f"The body did not arrive within {UPLOAD_TIMEOUT_S:g} s."
            raise FmaError("invalid_request", message) from None

    async def _receive_and_charge(self) -> asgi.Message:
        message = await self._receive()
        self._received_bytes += len(message.get("body", b""))
        self.charge(self._received_bytes)
        return message

    async def _decompress(self, body: bytes, encoding: bytes) -> bytes:
        plain = bytearray()
        for piece in encodings.decompress(body, encoding):
            plain += piece
            self.charge(len(plain))
            await asyncio.sleep(0)  # This lets other requests run between the pieces.
        return bytes(plain)

    def charge(self, body_bytes: int) -> None:
        """Charge for a body that has grown to this size, or raise an error if a limit is passed."""
        extra_bytes = body_bytes - _UNCHARGED_BYTES - self._charged_bytes
        if extra_bytes <= 0:
            return
        asgi.check_size(body_bytes)
        if self._budget.held_bytes + extra_bytes > MAX_HELD_BYTES:
            limit = format_bytes(MAX_HELD_BYTES)
            message = f"The gateway already holds {limit} of large requests. Try again shortly."
            raise FmaError("queue_full", message, retry_after_s=1)
        self._budget.held_bytes += extra_bytes
        self._charged_bytes += extra_bytes


def _without(headers: asgi.Headers, name: bytes) -> list[tuple[bytes, bytes]]:
    return [(key, value) for key, value in headers if key != name]
