"""A stream that waits for long gets its headers and comments, and real clients take them."""

import asyncio
import json
import re
from contextlib import asynccontextmanager
from pathlib import Path
from subprocess import PIPE

import openai
import pytest
import pytest_asyncio
from langchain_openai import ChatOpenAI

from fma_ray import asgi
from fma_ray.gateway.proxy import controller_queue, wait_comments
from testkit.doubles.scripted import SCRIPTED
from testkit.processes import VLLM_PYTHON
from testkit.stack import ADMIN, eventually, instant, stack

pytestmark = pytest.mark.asyncio(loop_scope="module")

MESSAGES = [{"role": "user", "content": "Hi"}]
# This is how vLLM refuses a prompt.
TOO_LONG = {
    "status": 400,
    "type": "application/json",
    "body": json.dumps({"error": {"message": "Too long.", "type": "BadRequestError", "code": 400}}),
}


def events_reply(*events):
    named = [(f"event: {e['type']}\n" if "type" in e else "", asgi.event(e)) for e in events]
    body = "".join(name + data.decode() for name, data in named)
    return {"status": 200, "type": "text/event-stream", "body": body}


CHOICE = {"index": 0, "delta": {"role": "assistant", "content": "Hello"}, "finish_reason": "stop"}
CHAT = events_reply({"id": "1", "object": "chat.completion.chunk", "choices": [CHOICE]})
TEXT = {"type": "message", "content": [{"type": "output_text", "text": "Hello"}]}
RESPONSE = events_reply(
    {"type": "response.created", "response": {"id": "1", "status": "queued", "output": []}},
    {"type": "response.completed", "response": {"id": "1", "output": [TEXT]}},
)
MESSAGE = events_reply(
    {"type": "message_start", "message": {"id": "1", "content": [], "usage": {}}},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Hello"}},
    {"type": "message_stop"},
)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def s(tmp_path_factory):
    directory = tmp_path_factory.mktemp("waits")
    models = {
        "busy": instant(),
        "smol": instant(engine=SCRIPTED, aliases=["alias"]),
        "slow": instant(args=f"--hold-start {directory / 'start'}"),
        "remote": instant(args="--hang-in fetch"),
        **{name: instant(args="--crash-in start") for name in ("broken", "broken2")},
    }
    async with stack(directory, models) as running:
        await running.ask("smol")
        yield running


@pytest.fixture(autouse=True)
def short_delays(monkeypatch):
    monkeypatch.setattr(wait_comments, "FIRST_COMMENT_S", 0.05)
    monkeypatch.setattr(wait_comments, "COMMENT_INTERVAL_S", 0.05)
    monkeypatch.setattr(controller_queue, "_PROGRESS_LIFETIME_S", 0.01)


@asynccontextmanager
async def device_held(s, tmp_path):
    """Keep the one device busy with a request that cannot be paused, until the block ends."""
    release = tmp_path / "release"
    holder = asyncio.create_task(s.ask("busy", hold=str(release)))
    await s.until("busy", in_flight=1)
    try:
        yield
    finally:
        release.touch()
        await holder


async def open_stream(s, model, path="/v1/completions", headers=None, **fields):
    """Return a stream's response once it has its headers, and an iterator over its lines."""
    body = {"model": model, "stream": True, **fields}
    request = s.http.build_request("POST", path, json=body, headers=headers)
    response = await s.http.send(request, stream=True)
    return response, response.aiter_lines()


async def read_until(lines, text):
    async with asyncio.timeout(60):
        while text not in (line := await anext(lines)):
            assert not line or line.startswith(": waiting "), line
    return line


async def all_have_had_comments(s, requests):
    """Wait until so many requests are queued, and one that came after them has had comments."""

    async def are_queued():
        return sum(m.waiting for m in (await s.controller.admin.status()).models) >= requests

    await eventually(are_queued, timeout_s=120)
    response, lines = await open_stream(s, "smol")
    for _ in range(3):
        await read_until(lines, "waiting")
    await response.aclose()


async def record_of(s, response):
    async def find():
        query = {"id": response.headers["x-request-id"]}
        found = await s.http.get("/fma/v1/requests", params=query, headers=ADMIN)
        return found.json()["requests"]

    [record] = await eventually(find)
    return record


async def test_a_waiting_stream_is_told_who_is_in_the_way_and_then_gets_its_answer(s, tmp_path):
    async with device_held(s, tmp_path):
        response, lines = await open_stream(s, "alias", chunks=2)
        expected = (
            r": waiting \d+ s: Model 'alias' is waiting for room on its device, behind 'busy'."
        )
        for _ in range(2):
            assert re.fullmatch(expected, await read_until(lines, "room"))
    assert response.status_code == 200
    assert response.headers["content-type"].startswith("text/event-stream")
    assert (response.headers["x-fma-start"], response.headers["x-accel-buffering"]) == ("hot", "no")
    assert await read_until(lines, "x-fma-start") == ": x-fma-start: hot"
    final_wait, *events = [line async for line in lines if line]
    assert [event[:7] for event in events] == ["data: {", "data: {", "data: ["]
    record = await record_of(s, response)
    assert final_wait == f": x-fma-wait-ms: {record['wait_ms']}"
    assert (
        0 < int(response.headers["x-fma-wait-ms"]) < record["wait_ms"] <= record["first_token_ms"]
    )
    assert (record["status"], record["waited_for"], record["completion_tokens"]) == (200, "busy", 2)


async def test_a_stream_is_told_of_a_start_and_of_a_downloads_progress(s):
    response, lines = await open_stream(s, "slow")
    await read_until(lines, "Model 'slow' is starting.")
    (s.directory / "start").touch()
    assert response.headers["x-fma-start"] == "warm"
    assert await read_until(lines, "x-fma-start") == ": x-fma-start: warm"
    await response.aclose()

    response, lines = await open_stream(s, "remote")
    assert (await read_until(lines, "MiB")).endswith("'remote' is downloading (0 MiB of 0 MiB).")
    await response.aclose()
    record = await record_of(s, response)
    assert (record["status"], record["start"], record["stream"]) == (499, None, True)
    assert max(record["waits_ms"], key=record["waits_ms"].get) == "download"


async def test_a_shorter_wait_and_a_request_without_a_stream_keep_their_status(
    s, tmp_path, monkeypatch
):
    async with device_held(s, tmp_path):
        plain = asyncio.create_task(s.ask("smol", reply=TOO_LONG))
        body = {"model": "smol", "stream": True, "reply": TOO_LONG}
        unstreamed = asyncio.create_task(s.http.post("/tokenize", json=body))
        await all_have_had_comments(s, requests=2)
        monkeypatch.setattr(wait_comments, "FIRST_COMMENT_S", 60)
        short = asyncio.create_task(s.ask("smol", stream=True, reply=TOO_LONG))
    for response in await asyncio.gather(plain, unstreamed, short):
        assert (response.status_code, response.text) == (400, TOO_LONG["body"])


async def test_an_awake_server_is_left_to_send_its_own_headers(s, tmp_path):
    await s.ask("smol")
    go = str(tmp_path / "go")
    whole = {"status": 200, "type": "application/json", "body": "{}"}
    ignoring_stream = asyncio.create_task(s.ask("smol", stream=True, reply=whole, hold=go))
    await s.until("smol", in_flight=1)
    # For this request the engine sends a stream's headers, and then no event.
    response, lines = await open_stream(s, "smol", hold=go, chunks=0)
    for _ in range(3):
        await read_until(lines, "Model 'smol' has the request")
    await response.aclose()
    (tmp_path / "go").touch()
    assert response.headers["x-fma-start"] == "awake"
    assert (await ignoring_stream).json() == {}


async def test_a_request_is_still_resent_after_its_comments(s, tmp_path):
    go = tmp_path / "go"
    async with device_held(s, tmp_path):
        response, lines = await open_stream(s, "smol", hold=str(go), chunks=0)
    await read_until(lines, "has the request")
    await s.until("smol", in_flight=1)
    # The newest request is blamed for the crash, so the first one is resent.
    assert (await s.ask("smol", die=True)).status_code == 502
    go.touch()
    assert await read_until(lines, "x-fma-start") == ": x-fma-start: warm"
    assert [line async for line in lines if line.startswith("data")] == ["data: [DONE]"]
    record = await record_of(s, response)
    assert record["status"] == 200
    assert {"room", "retry", "start"} <= record["waits_ms"].keys()


async def test_a_whole_answer_or_an_engines_error_becomes_the_routes_error_event(s, tmp_path):
    whole = {"status": 200, "type": "application/json", "body": "{}"}
    cases = [
        ("/v1/completions", whole),
        ("/v1/completions", {"status": 500, "type": "text/plain", "body": "Oh\nno"}),
        ("/v1/responses", TOO_LONG),
        ("/cohere/v2/chat", TOO_LONG),
    ]
    async with device_held(s, tmp_path):
        streams = [await open_stream(s, "smol", path, reply=reply) for path, reply in cases]
    ends = [[line async for line in lines if line][-1] for _, lines in streams]
    whole, crashed, responses, cohere = (json.loads(end.removeprefix("data: ")) for end in ends)
    assert "without a stream" in whole["error"]["message"]
    assert (crashed["error"]["code"], crashed["error"]["message"]) == ("engine_failed", "Oh\nno")
    assert (responses["type"], responses["message"]) == ("error", "Too long.")
    assert cohere["type"] == "message-end"
    assert cohere["delta"] == {"finish_reason": "ERROR", "error": "Too long."}
    records = [await record_of(s, response) for response, _ in streams]
    assert [record["status"] for record in records] == [502, 500, 400, 400]


async def chat(client, model, reply):
    stream = await client.chat.completions.create(
        model=model, messages=MESSAGES, stream=True, extra_body={"reply": reply or CHAT}
    )
    return "".join([chunk.choices[0].delta.content async for chunk in stream])


async def chat_helper(client, model, reply):
    body = {"reply": reply or CHAT}
    async with client.chat.completions.stream(model=model, messages=MESSAGES, extra_body=body) as s:
        return (await s.get_final_completion()).choices[0].message.content


async def responses_helper(client, model, reply):
    body = {"reply": reply or RESPONSE}
    async with client.responses.stream(model=model, input="Hi", extra_body=body) as stream:
        return (await stream.get_final_response()).output_text


async def langchain(client, model, reply):
    options = {"base_url": str(client.base_url), "api_key": "none", "max_retries": 0}
    llm = ChatOpenAI(model=model, extra_body={"reply": reply or CHAT}, **options)
    return "".join([chunk.text async for chunk in llm.astream("Hi")])


async def transcription(client, model):
    stream = await client.audio.transcriptions.create(model=model, file=b"RIFF", stream=True)
    return [event async for event in stream]


async def test_openais_client_and_langchain_skip_comments_and_raise_a_later_error(s, tmp_path):
    calls = (chat, chat_helper, responses_helper, langchain)
    url = f"{s.http.base_url}/v1"
    async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
        async with device_held(s, tmp_path):
            served = asyncio.gather(*(call(client, "smol", None) for call in calls))
            refused = [call(client, "smol", TOO_LONG) for call in calls]
            failed = [call(client, "broken", None) for call in calls]
            failed.append(transcription(client, "broken"))
            errors = asyncio.gather(*refused, *failed, return_exceptions=True)
            await all_have_had_comments(s, requests=13)
        assert await served == ["Hello"] * 4
        raised = await errors
    assert all(isinstance(error, openai.APIError) for error in raised)
    assert not any(isinstance(error, openai.APIStatusError) for error in raised)
    assert {(error.code, error.message) for error in raised[:4]} == {
        ("invalid_request", "Too long.")
    }
    assert {error.code for error in raised[4:]} == {"engine_start_failed"}


@pytest.mark.slow
async def test_anthropics_client_skips_comments_and_raises_a_later_error(s, tmp_path):
    bodies = [
        {"model": "smol", "reply": MESSAGE},
        {"model": "smol", "reply": TOO_LONG},
        {"model": "broken2"},
    ]
    script = Path(__file__).with_name("anthropic_caller.py")
    async with device_held(s, tmp_path):
        caller = await asyncio.create_subprocess_exec(
            VLLM_PYTHON, script, str(s.http.base_url), json.dumps(bodies), stdout=PIPE
        )
        await all_have_had_comments(s, requests=6)
    outcomes = json.loads((await caller.communicate())[0])
    assert outcomes[:2] == ["Hello"] * 2
    assert [(each["status"], each["code"]) for each in outcomes[2:]] == [
        *[(200, "invalid_request")] * 2,
        *[(200, "engine_start_failed")] * 2,
    ]


async def test_a_limited_key_is_not_told_the_name_of_a_model_that_it_may_not_use(tmp_path):
    async with stack(tmp_path, {"busy": instant(), "smol": instant(aliases=["alias"])}) as s:
        key = {"name": "team", "models": ["alias"]}
        key = (await s.http.post("/fma/v1/keys", json=key, headers=ADMIN)).json()["key"]
        s.http.headers.update(ADMIN)
        async with device_held(s, tmp_path):
            headers = {"authorization": f"Bearer {key}"}
            response, lines = await open_stream(s, "alias", headers=headers)
            comment = await read_until(lines, "behind")
            await response.aclose()
    assert comment.endswith("'alias' is waiting for room on its device, behind another model.")
