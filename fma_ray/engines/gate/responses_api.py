"""The gate's half of OpenAI's Responses API: it keeps responses, and answers calls about them.

The engine's server sees only requests that need no state. A background response is an ordinary
streamed request, except that it goes on if its connection closes. So it counts as in flight, and
is paused, drained and counted like any other.
"""

import asyncio
import json

from fma_ray import asgi
from fma_ray.engines.gate.request import GatedRequest
from fma_ray.engines.gate.response_recorder import ResponseRecorder
from fma_ray.engines.gate.response_store import ResponseStore, StoredResponse
from fma_ray.errors import FmaError
from fma_ray.protocol.stored_responses import STORE_HEADER, StoreAction, StoreCall, StoreOptions

_STORE_HEADER = STORE_HEADER.encode()
_UNFINISHED = FmaError("engine_failed", "The engine did not finish this response.")
_JSON = [(b"content-type", b"application/json")]


class ResponsesApi:
    """Stands between the gate and the server's `app`, for the requests to /v1/responses."""

    def __init__(self, app: asgi.App) -> None:
        self._app = app
        self._store = ResponseStore()

    async def create(self, request: GatedRequest, scope: asgi.Scope, receive: asgi.Receive) -> None:
        """Have the server answer a request that the gate has admitted, and keep the response."""
        send = request.response.send
        header = asgi.header(scope["headers"], _STORE_HEADER)
        if not header:  # It comes from a provider Pod.
            return await self._app(scope, receive, send)
        options = StoreOptions(**json.loads(header))
        try:
            body = await asgi.read_body(receive)
        except FmaError as error:
            return await asgi.send_error(send, error)
        response = StoredResponse(options, body)
        recorder = ResponseRecorder(self._store, response, send)
        if options.background:  # The server must not learn that the connection has closed.
            receive = recorder.receive_when_complete
        try:
            async with response.deadline:
                await self._app(scope, asgi.replay_body(body, receive), recorder.send)
        except TimeoutError:
            if not response.was_cancelled:
                raise
            await recorder.end_stream()
        except Exception:
            response.fail(_UNFINISHED)
            raise
        finally:
            if request.error or options.background:
                response.fail(request.error or _UNFINISHED)
            response.end("cancelled")  # If it is still unfinished, its client has left.
            self._store.count(response)
        return None

    async def answer_call(self, receive: asgi.Receive, send: asgi.Send) -> None:
        """Answer a `StoreCall`. This uses no device, so it is not a request in flight."""
        try:
            call = StoreCall(**json.loads(await asgi.read_body(receive)))
            response = self._store.get(call.id, call.owner)
            _check(call, response)
        except FmaError as error:
            return await asgi.send_error(send, error)
        if call.action == StoreAction.STREAM:
            return await _stream(response, call.starting_after, receive, send)
        if call.action in (StoreAction.CANCEL, StoreAction.DELETE):
            response.cancel()
        if call.action == StoreAction.DELETE:
            self._store.remove(call.id)
            return await asgi.send_json(
                send, {"id": call.id, "object": "response", "deleted": True}
            )
        body = response.body
        if call.action == StoreAction.HISTORY:
            body = b'{"request": %s, "response": %s}' % (response.request, body)
        await asgi.send_head(send, 200, _JSON)
        return await asgi.send_chunk(send, body, last=True)


def _check(call: StoreCall, response: StoredResponse) -> None:
    """Raise an error if the response does not allow what its owner asks for."""
    action, options = call.action, response.options
    if action == StoreAction.STREAM and not options.background:
        problem = "cannot be streamed again, because its request did not have `background: true`"
    elif action == StoreAction.CANCEL and not options.background:
        problem = "cannot be cancelled, because its request did not have `background: true`"
    elif action == StoreAction.DELETE and not (options.background or response.is_finished):
        problem = "is still being streamed. Close that stream first"
    elif action == StoreAction.HISTORY and call.model != options.model:
        problem = "comes from another model. To change models, send the conversation in `input`"
    elif action == StoreAction.HISTORY and not response.is_finished:
        problem = "is still in progress. Wait for it or cancel it, and then continue it"
    else:
        return
    raise FmaError("invalid_request", f"Response {call.id!r} {problem}.")


async def _stream(
    response: StoredResponse, starting_after: int, receive: asgi.Receive, send: asgi.Send
) -> None:
    """Send a background response's events, until it is finished or the gateway has left."""
    disconnect = asyncio.ensure_future(receive())
    try:
        await asgi.send_head(send, 200, [(b"content-type", asgi.EVENT_STREAM)])
        async for events in response.events(starting_after):
            if disconnect.done():
                return
            await asgi.send_chunk(send, events)
        await asgi.send_chunk(send, b"", last=True)
    finally:
        disconnect.cancel()
