"""The exchange that creates a response: it adds the history, and tells the gate what to keep."""

import asyncio
import json
from dataclasses import asdict, replace

from fma_ray import asgi
from fma_ray.gateway.body_limits import BodyReader
from fma_ray.gateway.proxy.exchange import Attempt, Exchange
from fma_ray.gateway.responses_api import bodies
from fma_ray.gateway.responses_api.background import BackgroundRelay
from fma_ray.gateway.responses_api.store_client import StoreClient
from fma_ray.protocol.routing import Target
from fma_ray.protocol.stored_responses import STORE_HEADER, StoreAction, StoreCall, StoreOptions


class Creation(Exchange):
    """One POST to /v1/responses. `send` is the request's own, and leads to the client's."""

    def __init__(self, store: StoreClient, owner: str, client_send: asgi.Send) -> None:
        # This has a result once the request has proved to be for a background response.
        self.relay: asyncio.Future[BackgroundRelay] = asyncio.Future()
        self.runs_in_background = False  # An engine may have it, and will then finish it.
        self._store = store
        self._owner = owner
        self._send = client_send

    async def send(self, message: asgi.Message) -> None:
        await self._send(message)

    async def prepare(self, target: Target, body: bytes, reader: BodyReader) -> None:
        fields = bodies.state_fields(body)
        self._options = StoreOptions(
            engine="",
            owner=self._owner,
            model=target.model,
            store=fields.store is not False,
            background=bool(fields.background),
            previous_response_id=fields.previous_response_id,
        )
        history = None
        if (previous := fields.previous_response_id) is not None:
            call = StoreCall(
                action=StoreAction.HISTORY, id=previous, owner=self._owner, model=target.model
            )
            history = await self._store.read(call)
            self.preferred_route = self._store.route_if_awake(previous, target.model)
        self._body = bodies.for_server(body, background=self._options.background, history=history)
        reader.charge(len(self._body))
        if fields.background:
            relay = BackgroundRelay(is_stream=bool(fields.stream))
            self._send = relay.take
            self.relay.set_result(relay)

    async def run(self, attempt: Attempt) -> bool:
        options = replace(self._options, engine=attempt.route.engine)
        attempt.headers.append((STORE_HEADER, json.dumps(asdict(options))))
        attempt.body = self._body
        self._store.remember(attempt.route)
        self.runs_in_background = options.background
        try:
            return await super().run(attempt)
        finally:
            self.runs_in_background = False
