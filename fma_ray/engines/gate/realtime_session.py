"""A session of /v1/realtime is one request in flight, for as long as its WebSocket is open.

It cannot be paused, because its audio goes on arriving. So a switch waits for the utterance that is
under way, and ends a session that has none.
"""

import asyncio
from contextlib import ExitStack

from fma_ray import asgi
from fma_ray.engines.gate.request import GatedRequest
from fma_ray.protocol.realtime import END_OF_UTTERANCE, FIRST_UTTERANCE_S, PART_OF_UTTERANCE


async def serve(
    app: asgi.App, request: GatedRequest, scope: asgi.Scope, receive: asgi.Receive
) -> None:
    """Have the server's `app` run a session. Each message in either direction is progress."""
    request.forbid_pause()
    idle = ExitStack()

    def become_idle() -> None:
        idle.enter_context(request.refusable())

    first_utterance_due = asyncio.get_running_loop().call_later(FIRST_UTTERANCE_S, become_idle)

    async def tracked_receive() -> asgi.Message:
        message = await receive()
        if PART_OF_UTTERANCE in (message.get("text") or ""):
            first_utterance_due.cancel()
            idle.close()
        request.advance()
        return message

    async def tracked_send(message: asgi.Message) -> None:
        await request.response.send(message)
        request.advance()
        if END_OF_UTTERANCE in (message.get("text") or ""):
            become_idle()

    try:
        await app(scope, tracked_receive, tracked_send)
    finally:
        first_utterance_due.cancel()
        idle.close()
