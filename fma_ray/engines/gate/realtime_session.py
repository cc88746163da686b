"""A session of /v1/realtime is one request in flight, for as long as its WebSocket is open.

It cannot be paused, because its audio goes on arriving. So a switch waits for the utterance that is
under way, and ends a session that is between two utterances.
"""

from contextlib import ExitStack

from fma_ray import asgi
from fma_ray.engines.gate.request import GatedRequest

# Quotes within a JSON string are escaped, so a transcript cannot match this.
_END_OF_UTTERANCE = '"transcription.done"'


async def serve(
    app: asgi.App, request: GatedRequest, scope: asgi.Scope, receive: asgi.Receive
) -> None:
    """Have the server's `app` run a session. Each message in either direction is progress."""
    request.forbid_pause()
    between_utterances = ExitStack()

    async def tracked_receive() -> asgi.Message:
        message = await receive()
        between_utterances.close()
        request.advance()
        return message

    async def tracked_send(message: asgi.Message) -> None:
        await request.response.send(message)
        request.advance()
        if _END_OF_UTTERANCE in (message.get("text") or ""):
            between_utterances.enter_context(request.refusable())

    with between_utterances:
        await app(scope, tracked_receive, tracked_send)
