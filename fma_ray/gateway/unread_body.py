"""Refusing a request before its body has been read, in a way that its client can follow.

On a connection that stays open, uvicorn discards the rest of the body. But a client that was never
told to go on after `Expect` sends none, so its next request would be discarded. And one that has
asked to close, as Python's urllib does, would see a broken pipe and not the refusal.
"""

import asyncio
from contextlib import suppress

from fma_ray import asgi

_DISCARD_TIMEOUT_S = 5.0


def guard(
    scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send
) -> tuple[asgi.Receive, asgi.Send]:
    """Return the `receive` and the `send` to use for this request."""
    awaits_continue = bool(asgi.header(scope["headers"], b"expect"))
    closes = asgi.header(scope["headers"], b"connection").lower() == b"close"
    if not (awaits_continue or closes):
        return receive, send
    has_more = True

    async def noting_receive() -> asgi.Message:
        nonlocal awaits_continue, has_more
        awaits_continue = False  # The first call makes uvicorn send "100 Continue".
        message = await receive()
        has_more = bool(message.get("more_body"))
        return message

    async def guarded_send(message: asgi.Message) -> None:
        if message["type"] == "http.response.start":
            if awaits_continue:
                message = {**message, "headers": [*message["headers"], (b"connection", b"close")]}
            elif closes:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_DISCARD_TIMEOUT_S):
                        while has_more:
                            await noting_receive()
        await send(message)

    return noting_receive, guarded_send
