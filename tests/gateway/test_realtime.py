"""Sessions of /v1/realtime, from a real WebSocket client through a real gateway and gate."""

import asyncio
import json

import pytest
import pytest_asyncio
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from fma_ray import asgi
from fma_ray.gateway.realtime import session as realtime_session
from testkit.doubles.stateless import STATELESS
from testkit.stack import ADMIN, TOKEN, eventually, instant, stack

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("realtime")
    models = {
        "live": instant(engine=STATELESS, gpu=1, args="--pausable", aliases=["alias"]),
        "plain": instant(gpu=1, priority=1),
        "starting": instant(gpu=1, args=f"--hold-start {directory / 'start'}"),
    }
    async with stack(directory, models) as running:
        running.http.headers.update(ADMIN)
        await new_key(running, "first")  # From here on, the server needs a key.
        yield running


async def new_key(server, name, **limits):
    return (await server.http.post("/fma/v1/keys", json={"name": name, **limits})).json()["key"]


def session(server, query="?model=live", key=TOKEN, request_id="any"):
    url = f"ws://{server.http.base_url.netloc.decode()}/v1/realtime{query}"
    headers = {"authorization": f"Bearer {key}", "x-request-id": request_id}
    return connect(url, additional_headers=headers, proxy=None)


async def send(socket, kind, **fields):
    await socket.send(json.dumps({"type": kind, **fields}))


async def receive(socket):
    return json.loads(await asyncio.wait_for(socket.recv(), 30))


async def say(socket, audio):
    await send(socket, "input_audio_buffer.append", audio=audio)
    assert await receive(socket) == {"type": "transcription.delta", "delta": audio}


async def last_error(socket):
    """Return the code of the error with which the server closes a session."""
    events = [json.loads(await socket.recv())]
    while events[-1]["type"] != "error":
        events.append(await receive(socket))
    await socket.wait_closed()
    assert socket.close_reason == events[-1]["code"]
    return events[-1]["code"]


async def record_of(server, request_id):
    async def find():
        return (await server.http.get(f"/fma/v1/requests?id={request_id}")).json()["requests"]

    [record] = await eventually(find)
    return record


@pytest.mark.parametrize("is_named_in_url", [True, False])
async def test_a_session_wakes_its_model_is_in_flight_and_has_a_record(server, is_named_in_url):
    await server.ask("live")
    await server.ask("plain")
    request_id, query = f"named-{is_named_in_url}", "?model=alias" if is_named_in_url else ""
    async with session(server, query, request_id=request_id) as socket:
        assert (await receive(socket))["type"] == "session.created"
        if not is_named_in_url:
            await send(socket, "session.update", model="alias")
        await say(socket, "one")
        await say(socket, "two")
        await server.until("live", in_flight=1)
    await server.until("live", in_flight=0)
    record = await record_of(server, request_id)
    expected = {"route": "/v1/realtime", "model": "live", "start": "hot", "status": 101}
    expected |= {"outcome": "ok", "prompt_tokens": 2, "completion_tokens": 2}
    assert {field: record[field] for field in expected} == expected


async def test_a_switch_waits_for_the_utterance_and_then_closes_the_session(server):
    async with session(server) as socket:
        await receive(socket)
        await say(socket, "one")
        rival = asyncio.create_task(server.ask("plain"))
        await server.until("live", state="draining")
        await say(socket, "two")
        await send(socket, "input_audio_buffer.commit", final=True)
        assert await receive(socket) == {"type": "transcription.done", "text": "onetwo"}
        assert await last_error(socket) == "unavailable"
    assert (await rival).status_code == 200


async def test_a_session_that_has_sent_no_audio_does_not_hold_up_a_switch(server):
    async with session(server) as socket:
        await receive(socket)
        await send(socket, "session.update", model="live")
        rival = asyncio.create_task(server.ask("plain"))
        assert await last_error(socket) == "unavailable"
    assert (await rival).status_code == 200


async def test_the_handshake_is_refused_as_a_request_would_be(server):
    limited = await new_key(server, "limited", models=["live"], rpm=1)
    async with session(server, key=limited) as socket:
        await receive(socket)
    for status, code, options in [
        (401, "invalid_api_key", {"key": "wrong"}),
        (404, "model_not_found", {"query": "?model=nope"}),
        (404, "model_not_found", {"query": "?model=plain", "key": limited}),
        (429, "rate_limit_exceeded", {"key": limited}),
    ]:
        with pytest.raises(InvalidStatus) as raised:
            await session(server, **options)
        response = raised.value.response
        assert (response.status_code, json.loads(response.body)["error"]["code"]) == (status, code)
    assert "WebSocket" in (await server.http.get("/v1/realtime")).json()["error"]["message"]


@pytest.mark.parametrize(
    ("query", "message", "code"),
    [
        ("", '{"type": "session.update", "model": "nope"}', "model_not_found"),
        ("", '{"type": "input_audio_buffer.commit"}', "invalid_request"),
        ("", "{", "invalid_request"),
        ("", None, "invalid_request"),
        ("?model=live", b"audio", "invalid_request"),
        ("?model=plain", None, "invalid_request"),
        ("?model=live", '{"type": "die"}', "engine_failed"),
    ],
)
async def test_a_later_error_is_an_event_that_closes_the_session(
    server, monkeypatch, query, message, code
):
    if message is None:
        monkeypatch.setattr(realtime_session, "NAMING_TIMEOUT_S", 0)
    async with session(server, query) as socket:
        if message:
            await socket.send(message)
        assert await last_error(socket) == code


async def test_a_revoked_key_ends_its_session(server):
    async with session(server, key=await new_key(server, "revoked")) as socket:
        await receive(socket)
        await server.http.post("/fma/v1/keys/revoke", json={"name": "revoked"})
        await send(socket, "input_audio_buffer.append", audio="one")
        assert await last_error(socket) == "invalid_api_key"
    await server.until("live", in_flight=0)


async def test_what_waits_for_a_model_is_bounded_and_leaves_its_queue(server, monkeypatch):
    monkeypatch.setattr(asgi, "MAX_BODY_BYTES", 2**20)
    async with session(server, "?model=starting", request_id="flood") as socket:
        await server.until("starting", state="starting")
        await send(socket, "input_audio_buffer.append", audio="a" * 2**20)
        assert await last_error(socket) == "body_too_large"
    assert (await record_of(server, "flood"))["start"] is None
    (server.directory / "start").touch()
