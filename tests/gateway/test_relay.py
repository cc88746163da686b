"""Choosing a replica, and passing on its reply."""

import asyncio
import json

import pytest
from aiohttp import ClientSession, web
from aiohttp.test_utils import RawTestServer

from fma_ray.gateway.flights import Flights
from fma_ray.gateway.relay import Relay
from fma_ray.gateway.stream_errors import ErrorScanner
from fma_ray.gateway.table import LocalTable
from fma_ray.protocol.routing import Route

ERRORS = [
    b'data: {"error": {"message": "no"}}\n\ndata: [DONE]\n\n',
    b'data:{"error":"no"}\r\n\r\n',
    b'data: {"object": "error", "message": "no"}\n\n',
    b'event: error\ndata: {"error":{"type":"internal_error"},"type":"error"}\n\n',
    b'event: response.failed\ndata: {"response":{"status":"failed"}}\n\n',
    b'data: {"type":"message-end","delta":{"error":"no","finish_reason":"ERROR"}}\n\n',
]
TOKEN = b'data: {"choices": [{"text": "a"}]}\n\n'


def finds_an_error(stream, size):
    scanner = ErrorScanner()
    return any(scanner.feed(stream[at : at + size]) for at in range(0, len(stream), size))


@pytest.mark.parametrize("size", [1, 7, 1000])
@pytest.mark.parametrize("error", ERRORS)
def test_an_error_event_is_found_wherever_the_stream_is_cut(error, size):
    assert finds_an_error(error, size)
    assert finds_an_error(TOKEN + error, size)
    quoted = json.dumps({"error": None, "text": "\n" + error.decode()}).encode()
    assert not finds_an_error(b"data: %s\n\n" % quoted, size)


async def relayed(events, path="/v1/completions"):
    """Relay a stream whose every event arrives by itself."""
    sent, replies = [], []

    async def engine(request):
        headers = {"content-type": "text/event-stream", "Access-Control-Allow-Origin": "*"}
        replies.append(reply := web.StreamResponse(headers=headers))
        await reply.prepare(request)
        await reply.write(TOKEN)
        await asyncio.Event().wait()

    async def send(message):
        sent.append(message)
        if message.get("more_body"):
            await (replies[0].write(events.pop(0)) if events else replies[0].write_eof())

    relay = Relay(send, path)
    async with RawTestServer(engine) as server, ClientSession() as session:
        await relay.copy(await session.get(server.make_url("/")))
    return relay, sent


async def test_a_stream_with_an_error_before_its_end_counts_as_failed():
    relay, _ = await relayed([b'data: {"error": {"message": "no"}}\n\n', b"data: [DONE]\n\n"])
    assert relay.outcome == "failed"
    relay, _ = await relayed([b"data: [DONE]\n\n"])
    assert relay.outcome == "ok"


async def test_a_client_that_leaves_at_done_has_been_served():
    async def engine(_):
        return web.Response(body=TOKEN + b"data: [DONE]\n\n", content_type="text/event-stream")

    async def send(message):
        if b"[DONE]" in message.get("body", b""):
            raise asyncio.CancelledError

    relay = Relay(send, "/v1/completions")
    async with RawTestServer(engine) as server, ClientSession() as session:
        with pytest.raises(asyncio.CancelledError):
            await relay.copy(await session.get(server.make_url("/")))
    assert relay.outcome == "ok"


async def test_the_engines_own_cors_headers_are_dropped():
    _, sent = await relayed([])
    assert b"access-control-allow-origin" not in dict(sent[0]["headers"])


@pytest.mark.parametrize(
    ("path", "start"),
    [
        ("/v1/completions", b'data: {"error"'),
        ("/v1/messages", b'event: error\ndata: {"type": "error", "error"'),
    ],
)
async def test_a_broken_stream_ends_with_an_event_that_its_client_raises(path, start):
    relay, sent = await relayed([], path)
    await relay.break_off()
    assert sent[-1]["body"].lstrip().startswith(start)


async def test_idle_gateways_spread_over_replicas_and_avoid_a_busy_one():
    def choice(flights):
        table = LocalTable(None, {})
        for engine in "abcd":
            table.add("model", Route(engine=engine, url="", secret=""))
        return table.least_loaded("model", flights).engine

    flights = Flights()
    assert {choice(flights) for _ in range(200)} == set("abcd")
    async with flights.to("a"):
        assert {choice(flights) for _ in range(200)} == set("bcd")
