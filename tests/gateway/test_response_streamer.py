"""How a stream is sent to the client, and which outcome the metrics give it."""

import asyncio
from contextlib import closing

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from fma_ray.gateway.proxy.engine_connections import ConnectionPool
from fma_ray.gateway.proxy.request_trace import RequestTrace
from fma_ray.gateway.proxy.response_streamer import ResponseStreamer
from fma_ray.gateway.proxy.usage_reader import UsageReader
from fma_ray.gateway.proxy.wait_comments import WaitComments
from fma_ray.keys import ANONYMOUS
from fma_ray.protocol.engine_http import PAUSE_COMMENT, QUEUED_HEADER
from fma_ray.protocol.routing import Route
from fma_ray.protocol.waits import WaitCause

TOKEN = b'data: {"choices": [{"text": "a"}]}\n\n'


def new_streamer(send, path):
    trace = RequestTrace(ANONYMOUS, {"path": path, "headers": []})
    with WaitComments(send, trace, b"{}", find_notice=None) as no_comments:
        return ResponseStreamer(send, trace, no_comments)


async def relay(engine, streamer):
    """Have the streamer send the response of the handler `engine`."""
    async with RawTestServer(engine) as server:
        route = Route("engine", str(server.make_url("/").origin()), "secret")
        with closing(ConnectionPool()) as pool, closing(await pool.take(route.url)) as connection:
            await connection.post("/", [], b"")
            await streamer.send_response(connection, UsageReader(route, "id"))


async def streamed(events, path="/v1/completions", first=TOKEN):
    """Stream events that arrive one by one. Return the streamer and the messages that it sent."""
    sent = []
    responses = []

    async def engine(request):
        headers = {"content-type": "text/event-stream", "Access-Control-Allow-Origin": "*"}
        response = web.StreamResponse(headers=headers)
        responses.append(response)
        await response.prepare(request)
        await response.write(first)
        await asyncio.Event().wait()

    async def send(message):
        sent.append(message)
        if not message.get("more_body"):
            return
        if events:
            await responses[0].write(events.pop(0))
        else:
            await responses[0].write_eof()

    streamer = new_streamer(send, path)
    await relay(engine, streamer)
    return streamer, sent


async def test_a_stream_with_an_error_before_its_end_counts_as_failed():
    streamer, _ = await streamed([b'data: {"error": {"message": "no"}}\n\n', b"data: [DONE]\n\n"])
    assert streamer.trace.outcome == "failed"
    streamer, _ = await streamed([b"data: [DONE]\n\n"])
    assert streamer.trace.outcome == "ok"


@pytest.mark.parametrize(
    ("path", "last"),
    [
        ("/v1/completions", b"data: [DONE]\n\n"),
        ("/v1/messages", b"event: message_stop\ndata: {}\n\n"),
        ("/v1/responses", b"event: response.completed\ndata: {}\n\n"),
    ],
)
async def test_a_client_that_leaves_at_the_last_event_has_been_served(path, last):
    async def engine(_):
        return web.Response(body=TOKEN + last, content_type="text/event-stream")

    async def send(message):
        if last in message.get("body", b""):
            raise asyncio.CancelledError

    streamer = new_streamer(send, path)
    with pytest.raises(asyncio.CancelledError):
        await relay(engine, streamer)
    assert streamer.trace.outcome == "ok"


async def test_a_pauses_comment_reaches_the_client_but_is_not_its_first_token():
    streamer, sent = await streamed([], first=PAUSE_COMMENT)
    assert sent[1]["body"] == PAUSE_COMMENT
    assert (streamer.has_begun, streamer.trace.first_token_s) == (True, None)
    streamer, _ = await streamed([TOKEN], first=PAUSE_COMMENT)
    assert streamer.trace.first_token_s > 0


@pytest.mark.parametrize(
    ("queued", "waited"), [("70", b"320"), ("", b"250"), ("-5", b"250"), ("soon", b"250")]
)
async def test_the_time_that_a_request_queued_in_its_engine_counts_as_its_wait(queued, waited):
    async def engine(_):
        return web.Response(headers={QUEUED_HEADER: queued})

    sent = asyncio.Queue()
    streamer = new_streamer(sent.put, "/v1/completions")
    streamer.trace.waits.add(WaitCause.WAKE, 0.25)
    await relay(engine, streamer)
    headers = dict(sent.get_nowait()["headers"])
    assert headers[b"x-fma-wait-ms"] == waited
    assert QUEUED_HEADER.encode() not in headers


async def test_the_engines_own_cors_headers_are_dropped():
    _, sent = await streamed([])
    assert b"access-control-allow-origin" not in dict(sent[0]["headers"])


@pytest.mark.parametrize(
    ("path", "start"),
    [
        ("/v1/completions", b'data: {"error"'),
        ("/v1/messages", b'event: error\ndata: {"type": "error", "error"'),
    ],
)
async def test_a_broken_stream_ends_with_an_event_that_its_client_raises(path, start):
    streamer, sent = await streamed([], path)
    await streamer.end_broken_response()
    assert sent[-1]["body"].lstrip().startswith(start)
