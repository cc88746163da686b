"""Passes the requests that the gate has admitted to the server on loopback, and streams replies."""

import asyncio
from contextlib import suppress
from functools import cached_property
from http import HTTPStatus

import aiohttp
from yarl import URL

from fma_ray import asgi, ports
from fma_ray.engines import stated_usage
from fma_ray.engines.command import child, model_names
from fma_ray.engines.command.child import ServerCommand
from fma_ray.engines.command.port import HOST
from fma_ray.engines.command.settings import NO_HEALTH
from fma_ray.engines.command.usage import KnownQuestions, UsageExchange
from fma_ray.engines.gate import current_request
from fma_ray.errors import FmaError

# These describe one connection, or a body that may be changed on the way.
_CONNECTION_HEADERS = frozenset(
    {b"connection", b"content-length", b"keep-alive", b"te", b"transfer-encoding", b"upgrade"}
)
_DROPPED_FROM_REQUESTS = _CONNECTION_HEADERS | {b"accept-encoding", b"expect", b"host"}
_DROPPED_FROM_REPLIES = _CONNECTION_HEADERS | {b"content-encoding"}
_OWN_HEADER_PREFIX = b"x-fma-"  # One of these has the gate's secret.
# When a server dies, its connections break just before its exit is known. This process then exits
# too, without having answered, so that the gateway tries another engine.
_EXIT_WAIT_S = 0.5
_HEALTH_RETRY_S = 1.0
_LLAMA_SERVER = "llama.cpp"  # What llama-server calls itself in its Server header.


class Proxy:
    """An ASGI application for one server, whose replies it gives the model's name `name`."""

    def __init__(self, command: ServerCommand, port: int, name: str) -> None:
        self._command = command
        self._url = ports.http_url(HOST, port)
        self._name = name
        self._questions = KnownQuestions(has_timings=command.has_timings)

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        """Forward one request. If its client leaves, close the connection, so the server stops."""
        try:
            body = await asgi.read_body(receive)
        except FmaError as error:
            return await asgi.send_error(send, error)
        forwarding = asyncio.create_task(self._forward(scope, body, send))
        disconnect = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([forwarding, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            forwarding.cancel()
            disconnect.cancel()
        if forwarding.done():
            forwarding.result()
        return None

    async def wait_until_healthy(self) -> None:
        """Return once the server passes a health check.

        Some servers fail these while they are merely busy. So one failure does not end an engine,
        and the launcher's `hang_timeout` decides.
        """
        last_problem = ""
        while problem := await self._check_health():
            if problem != last_problem:
                child.note_unhealthy(problem)
            last_problem = problem
            await asyncio.sleep(_HEALTH_RETRY_S)

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        # Each request has a connection of its own. Servers close idle ones at times that we cannot
        # know, and some give each open connection one of their few threads.
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"accept-encoding": "identity", **self._command.headers},
        )

    async def _check_health(self) -> str:
        path = self._command.health
        if path == NO_HEALTH:
            return ""
        with suppress(aiohttp.ClientError):
            async with self._session.get(self._url + path, allow_redirects=False) as response:
                await response.read()
                if response.headers.get("server") == _LLAMA_SERVER:
                    self._questions.learn_of_timings()
                if response.status == HTTPStatus.OK:
                    return ""
                return f"GET {path} answers with HTTP {response.status}"
        return f"GET {path} gets no answer"

    async def _forward(self, scope: asgi.Scope, body: bytes, send: asgi.Send) -> None:
        is_form = asgi.header(scope["headers"], b"content-type").lower().startswith(b"multipart/")
        rename = model_names.in_form if is_form else model_names.in_json
        body = rename(body, self._command.model_name)
        exchange = UsageExchange(self._questions, scope["path"], body, current_request().usage)
        is_streaming = False
        try:
            async with await self._request(scope, exchange) as response:
                is_streaming = response.content_type == asgi.EVENT_STREAM.decode()
                if is_streaming:
                    await self._send_stream(response, exchange, send)
                else:
                    await self._send_whole(response, send)
        except aiohttp.ClientError as cause:
            await asyncio.sleep(_EXIT_WAIT_S)
            print(f"[fma] The server dropped a request: {cause!r}", flush=True)
            error = FmaError(
                "engine_failed",
                f"The server of model '{self._name}' dropped the connection. Run `fma logs` for "
                "its output.",
            )
            if is_streaming:
                await asgi.end_stream_with_error(send, error, scope["path"])
            else:
                await asgi.send_error(send, error)

    async def _request(self, scope: asgi.Scope, exchange: UsageExchange) -> aiohttp.ClientResponse:
        """Send a request to the server, and again if that rejects the question about its tokens."""
        headers = [
            (name.decode("latin-1"), value.decode("latin-1"))
            for name, value in _without(scope["headers"], _DROPPED_FROM_REQUESTS)
        ]
        query = scope["query_string"].decode("latin-1")
        while True:
            response = await self._session.request(
                scope["method"],
                URL(self._url + scope["path"] + (query and f"?{query}"), encoded=True),
                data=exchange.request_body() or None,
                headers=headers,
                allow_redirects=False,
            )
            if not exchange.must_resend(response.status):
                return response
            response.close()

    async def _send_whole(self, response: aiohttp.ClientResponse, send: asgi.Send) -> None:
        body = model_names.in_json(await response.read(), self._name)
        stated_usage.count_body(current_request().usage, body)
        headers = _without(response.raw_headers, _DROPPED_FROM_REPLIES)
        headers.append((b"content-length", b"%d" % len(body)))
        await asgi.send_head(send, response.status, headers)
        await asgi.send_chunk(send, body, last=True)

    async def _send_stream(
        self, response: aiohttp.ClientResponse, exchange: UsageExchange, send: asgi.Send
    ) -> None:
        headers = _without(response.raw_headers, _DROPPED_FROM_REPLIES)
        await asgi.send_head(send, response.status, headers)
        renamer = model_names.EventRenamer(self._name)
        while chunk := await response.content.readany():
            if lines := exchange.filter(renamer.feed(chunk)):
                await asgi.send_chunk(send, lines)
        rest = exchange.filter(renamer.rest)
        exchange.finish()
        await asgi.send_chunk(send, rest, last=True)


def _without(headers: asgi.Headers, dropped: frozenset[bytes]) -> list[tuple[bytes, bytes]]:
    """Return the headers that are passed on, with their names in lower case."""
    lowered = ((name.lower(), value) for name, value in headers)
    return [
        (name, value)
        for name, value in lowered
        if name not in dropped and not name.startswith(_OWN_HEADER_PREFIX)
    ]
