"""A realtime session: it learns its model, and relays events between the client and an engine."""

import asyncio
import json
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from urllib.parse import parse_qs

import aiohttp
import msgspec
from yarl import URL

from fma_ray import asgi
from fma_ray.errors import HTTP_STATUS, FmaError
from fma_ray.gateway.body_limits import BodyBudget, BodyReader
from fma_ray.gateway.draining.clients import draining_error
from fma_ray.gateway.proxy.exchange import Attempt, Exchange
from fma_ray.gateway.proxy.inference import InferenceEndpoint
from fma_ray.gateway.proxy.request_trace import RequestTrace
from fma_ray.gateway.realtime.client_socket import ClientSocket
from fma_ray.keys import Principal
from fma_ray.protocol.engine_http import REFUSED_HEADER
from fma_ray.protocol.realtime import REALTIME_PATH
from fma_ray.protocol.routing import Target

NAMING_TIMEOUT_S = 30.0
_HANDSHAKE_PREFIX = "sec-websocket-"
_NO_MODEL = (
    f"The session names no model. Connect to {REALTIME_PATH}?model=NAME, or send "
    '{"type": "session.update", "model": "NAME"} as the first event.'
)


class _SessionUpdate(msgspec.Struct, tag="session.update"):
    model: str


class RealtimeEndpoint:
    """Serves the WebSockets of /v1/realtime. Once `draining` is set, each ends when it is idle."""

    def __init__(
        self, inference: InferenceEndpoint, body_budget: BodyBudget, draining: asyncio.Event
    ) -> None:
        self._draining = draining
        self._inference = inference
        self._body_budget = body_budget

    async def serve(
        self,
        principal: Principal,
        scope: asgi.Scope,
        receive: asgi.Receive,
        send: asgi.Send,
        check_key: Callable[[], object],
    ) -> None:
        """Serve a session. `send` is an `ErrorTranslator`, so FmaError may come at any time."""
        with BodyReader(self._body_budget, scope, receive) as reader:
            client = ClientSocket(receive, send, reader, check_key)
            tasks = [
                asyncio.create_task(client.read_until_gone()),
                asyncio.create_task(self._serve_as_request(principal, scope, client, send)),
                asyncio.create_task(self._end_for_drain(client)),
            ]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
            for task in done:
                task.result()

    async def _end_for_drain(self, client: ClientSocket) -> None:
        await self._draining.wait()
        await client.wait_until_idle()
        raise draining_error()

    async def _serve_as_request(
        self, principal: Principal, scope: asgi.Scope, client: ClientSocket, send: asgi.Send
    ) -> None:
        in_url = parse_qs(scope["query_string"].decode("latin-1")).get("model")
        name = in_url[-1] if in_url else await _ask_for_model(client)
        body = asgi.replay_body(json.dumps({"model": name}).encode(), asyncio.Future)
        session = _Session(client, has_greeted=not in_url)
        await self._inference.serve(principal, scope, body, send, session)


async def _ask_for_model(client: ClientSocket) -> str:
    """Greet the client as vLLM would, since it waits for that, and read the model that it names."""
    await client.accept()
    created = {"id": f"sess-{secrets.token_hex(16)}", "created": int(time.time())}
    await client.send_event(json.dumps({"type": "session.created", **created}))
    try:
        async with asyncio.timeout(NAMING_TIMEOUT_S):
            return msgspec.json.decode(await client.next_event(), type=_SessionUpdate).model
    except (TimeoutError, msgspec.DecodeError, RecursionError):
        raise FmaError("invalid_request", _NO_MODEL) from None


class _Session(Exchange):
    def __init__(self, client: ClientSocket, *, has_greeted: bool) -> None:
        self._client = client
        self._has_greeted = has_greeted

    async def prepare(self, target: Target, body: bytes, reader: BodyReader) -> None:
        if target.adapter:
            message = f"vLLM applies no adapter on {REALTIME_PATH}. Name the adapter's base."
            raise FmaError("invalid_request", message)
        self._model = target.model
        await self._client.accept()  # A client would give up a handshake that waited for a start.

    async def run(self, attempt: Attempt) -> bool:
        trace = attempt.streamer.trace
        headers = [pair for pair in attempt.headers if not pair[0].startswith(_HANDSHAKE_PREFIX)]
        try:
            url = URL(attempt.route.url + attempt.target, encoded=True)
            engine = await attempt.session.ws_connect(url, headers=headers)
        except aiohttp.WSServerHandshakeError as refusal:
            if REFUSED_HEADER in (refusal.headers or ()):
                return False
            message = (
                f"Model {trace.name!r} does not serve {REALTIME_PATH}. That takes the vLLM engine, "
                "and a model that vLLM can transcribe with in real time."
            )
            raise FmaError("invalid_request", message) from None
        async with engine:
            attempt.streamer.has_begun = trace.is_stream = True
            trace.end(HTTPStatus.SWITCHING_PROTOCOLS.value)  # A session ends as its client leaves.
            trace.follow_up = partial(attempt.usage.look_up, attempt.session)
            sending = asyncio.create_task(self._send_to(engine))
            listening = asyncio.create_task(self._client.await_first_utterance())
            try:
                await self._receive_from(engine, trace)
            finally:
                sending.cancel()
                listening.cancel()
        return True

    async def _send_to(self, engine: aiohttp.ClientWebSocketResponse) -> None:
        with suppress(aiohttp.ClientError, ConnectionError):  # `_receive_from` learns why.
            await engine.send_json({"type": "session.update", "model": self._model})
            while True:
                await engine.send_str(await self._client.next_event())

    async def _receive_from(
        self, engine: aiohttp.ClientWebSocketResponse, trace: RequestTrace
    ) -> None:
        """Pass on the engine's events, and then its close. Raise ClientError if it sends none."""
        is_greeting = True
        while (message := await engine.receive()).type is aiohttp.WSMsgType.TEXT:
            if not is_greeting and trace.first_token_s is None:
                trace.first_token_s = trace.elapsed_s
            if not (is_greeting and self._has_greeted):
                await self._client.send_event(message.data)
            is_greeting = False
        if message.type is not aiohttp.WSMsgType.CLOSE:
            raise aiohttp.ClientConnectionError("The engine's WebSocket broke.")
        # The gate gives its error's code as the reason. `unavailable` comes between utterances.
        reason = message.extra or ""
        if reason in HTTP_STATUS and reason != "unavailable":
            trace.end(HTTP_STATUS[reason], reason)
        await self._client.close(message.data or aiohttp.WSCloseCode.OK, reason)
