"""The routes of the Responses API."""

import asyncio
from functools import partial
from typing import Any
from urllib.parse import unquote

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fma_ray import asgi
from fma_ray.errors import FmaError
from fma_ray.gateway.proxy.inference import InferenceEndpoint
from fma_ray.gateway.responses_api.creation import Creation
from fma_ray.gateway.responses_api.store_client import StoreClient
from fma_ray.keys import Principal
from fma_ray.protocol.stored_responses import RESPONSES_PATH, StoreAction, StoreCall


class _Query(msgspec.Struct):
    stream: bool = False
    starting_after: int = -1


class ResponsesEndpoints:
    """Creates responses through the inference endpoint, and answers the routes of stored ones."""

    def __init__(self, inference: InferenceEndpoint, store: StoreClient) -> None:
        self._inference = inference
        self._store = store
        self._requests: set[asyncio.Task[None]] = set()

    def routes(self) -> list[Route]:
        one = RESPONSES_PATH + "/{id}"
        return [
            Route(one, self._retrieve_or_delete, methods=["GET", "DELETE"]),
            Route(one + "/cancel", partial(self._answer, StoreAction.CANCEL), methods=["POST"]),
        ]

    async def create(
        self, principal: Principal, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send
    ) -> None:
        """Serve a POST to /v1/responses. Raise FmaError only before the response has begun.

        The request runs in a task of its own, because a background response outlives this call.
        """
        creation = Creation(self._store, principal.id, send)
        request = asyncio.create_task(
            self._inference.serve(principal, scope, receive, creation.send, creation)
        )
        self._requests.add(request)
        request.add_done_callback(self._requests.remove)
        try:
            either: list[asyncio.Future[Any]] = [request, creation.relay]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if creation.relay.done():
                relay = creation.relay.result()
                request.add_done_callback(lambda _: relay.finish())
                if await relay.send_to_client(send):
                    return
            await request
        except asyncio.CancelledError:
            if not creation.runs_in_background:
                request.cancel()
            raise

    async def close(self) -> None:
        """Stop following the background responses, which go on in their engines."""
        for request in self._requests:
            request.cancel()
        await asyncio.gather(*self._requests, return_exceptions=True)
        await self._store.close()

    async def _retrieve_or_delete(self, request: Request) -> asgi.App:
        if request.method == "DELETE":
            return await self._answer(StoreAction.DELETE, request)
        try:
            query = msgspec.convert(dict(request.query_params), _Query, strict=False)
        except msgspec.ValidationError as error:
            raise FmaError("invalid_request", f"The query is not valid: {error}.") from None
        if not query.stream:
            return await self._answer(StoreAction.RETRIEVE, request)
        call = _call(StoreAction.STREAM, request, max(query.starting_after, -1))
        return lambda scope, receive, send: self._store.stream(call, send)

    async def _answer(self, action: StoreAction, request: Request) -> Response:
        body = await self._store.read(_call(action, request))
        return Response(body, media_type="application/json")


def _call(action: StoreAction, request: Request, starting_after: int = -1) -> StoreCall:
    return StoreCall(
        action=action,
        id=unquote(request.path_params["id"]),
        owner=request.state.principal.id,
        starting_after=starting_after,
    )
