"""This module makes sure that a client sees a refusal that comes before its body has been read.

On a connection that stays open, uvicorn discards the rest of the body. That fails in two cases:

- A client that sent `Expect` and never got "100 Continue" sends no body, so uvicorn would discard
  its next request instead. The gateway closes that connection.
- A client that sent `Connection: close`, as Python's urllib does, would see a broken pipe and not
  the refusal. The gateway reads the rest of its body first.
"""

import asyncio
from contextlib import suppress

from fma_ray import asgi

_DISCARD_TIMEOUT_S = 5.0


def guard(
    scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send
) -> tuple[asgi.Receive, asgi.Send]:
    """Return the `receive` and the `send` to use for a request, wrapped in the two cases above."""
    awaits_continue = bool(asgi.header(scope["headers"], b"expect"))
    asks_to_close = asgi.header(scope["headers"], b"connection").lower() == b"close"
    if not (awaits_continue or asks_to_close):
        return receive, send
    has_more_body = True

    async def tracked_receive() -> asgi.Message:
        nonlocal awaits_continue, has_more_body
        awaits_continue = False  # The first call makes uvicorn send "100 Continue".
        message = await receive()
        has_more_body = bool(message.get("more_body"))
        return message

    async def guarded_send(message: asgi.Message) -> None:
        if message["type"] == "http.response.start":
            if awaits_continue:
                message = {**message, "headers": [*message["headers"], (b"connection", b"close")]}
            elif asks_to_close:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_DISCARD_TIMEOUT_S):
                        while has_more_body:
                            await tracked_receive()
        await send(message)

    return tracked_receive, guarded_send
