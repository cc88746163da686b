"""Every inference request ends in one record, which the id in its response finds."""

import asyncio
import json

import pytest
import pytest_asyncio

from fma_ray.gateway.request_id import MAX_CHARS
from testkit.doubles.scripted import SCRIPTED
from testkit.stack import ADMIN, eventually, instant, stack
from testkit.streams import open_stream

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def s(tmp_path_factory):
    models = {
        "smol": instant(engine=SCRIPTED, aliases=["alias"]),
        "busy": instant(),
        "broken": instant(args="--crash-in start"),
    }
    async with stack(tmp_path_factory.mktemp("records"), models) as running:
        yield running


async def record(s, request_id):
    async def find():
        found = await s.http.get("/fma/v1/requests", params={"id": request_id}, headers=ADMIN)
        return found.json()["requests"]

    [only] = await eventually(find)
    assert sum(only["waits_ms"].values()) == only["wait_ms"]
    return only


async def record_of(s, response):
    return await record(s, response.headers["x-request-id"])


def post(s, request_id, model, **fields):
    body, headers = {"model": model, **fields}, {"x-request-id": request_id}
    return asyncio.create_task(s.http.post("/v1/completions", json=body, headers=headers))


async def until_one_waits_for_room(s, model):
    async def waits():
        progress = await s.controller.routing.progress(model)
        return progress and progress.wait.cause == "room"

    await eventually(waits)


async def test_a_record_agrees_with_what_the_client_saw(s):
    await s.controller.admin.stop("smol")
    response = await s.ask("alias", prompt="one two three", chunks=2)
    started = await record_of(s, response)
    assert (started["model"], started["name"], started["status"]) == ("smol", "alias", 200)
    assert (started["prompt_tokens"], started["completion_tokens"]) == (3, 2)
    assert started["start"] == response.headers["x-fma-start"] == "warm"
    assert started["wait_ms"] == int(response.headers["x-fma-wait-ms"])
    assert started["waits_ms"]["start"] <= started["first_token_ms"] <= started["total_ms"]
    assert not [name for name in response.headers if "usage" in name]

    await s.controller.admin.sleep("smol")
    woken = await record_of(s, await s.ask("smol", stream=True, chunks=3))
    assert (woken["start"], woken["stream"], woken["completion_tokens"]) == ("hot", True, 3)
    assert "start" not in woken["waits_ms"]

    awake = await record_of(s, await s.ask("smol", uncounted=True))
    assert (awake["start"], awake["wait_ms"], awake["completion_tokens"]) == ("awake", 0, None)


@pytest.mark.parametrize(
    ("sent", "kept"),
    [(b"mine", "mine"), (b"caf\xe9 <b>", "café <b>"), (b"x" * 5000, "x" * MAX_CHARS), (b"", None)],
    ids=["plain", "latin-1", "long", "empty"],
)
async def test_the_client_the_engine_and_the_record_have_one_id(s, sent, kept):
    context = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "tracestate": "vendor=1"}
    response = await s.http.post(
        "/v1/completions",
        json={"model": "smol", "echo": True},
        headers={b"x-request-id": sent} | context,
    )
    [returned] = response.headers.get_list("x-request-id")
    assert returned == kept if kept else len(returned) == 32
    assert (await record(s, returned))["id"] == returned
    assert (context | {"x-request-id": returned}).items() <= response.json()["headers"].items()


async def test_a_refusal_has_a_record_with_a_bounded_name(s):
    unknown = await record_of(s, await s.ask("y" * 100_000))
    assert (unknown["status"], unknown["error"]) == (404, "model_not_found")
    assert (unknown["model"], unknown["name"], unknown["start"]) == (None, "y" * 128, None)
    assert unknown["prompt_tokens"] is unknown["first_token_ms"] is None
    malformed = await record_of(s, await s.http.post("/v1/embeddings", content="{"))
    assert (malformed["route"], malformed["outcome"]) == ("/v1/embeddings", "rejected")


async def test_an_engines_error_has_its_status_and_only_a_code_of_ours(s):
    def reply(status, content_type, code):
        body = json.dumps({"error": {"message": "No.", "code": code}})
        body = f"data: {body}\n\n" if status == 200 else body
        return {"status": status, "type": content_type, "body": body}

    replies = [
        reply(400, "application/json", "context_length_exceeded"),
        reply(422, "application/json", "its_own"),
        reply(200, "text/event-stream", "request_stalled"),
    ]
    records = [await record_of(s, await s.ask("smol", reply=each)) for each in replies]
    assert [(each["status"], each["outcome"], each["error"]) for each in records] == [
        (400, "rejected", "context_length_exceeded"),
        (422, "rejected", None),
        (504, "failed", "request_stalled"),
    ]
    assert {each["first_token_ms"] for each in records} == {None}


async def test_a_wait_is_explained_also_if_it_fails_or_its_client_leaves(s, tmp_path):
    holder = post(s, "holder", "busy", hold=str(tmp_path / "go"))
    await s.until("busy", in_flight=1)
    leaving = post(s, "leaving", "smol")
    await until_one_waits_for_room(s, "smol")
    leaving.cancel()
    left = await record(s, "leaving")
    assert (left["status"], left["outcome"], left["waited_for"]) == (499, "cancelled", "busy")
    assert left["explanation"].startswith("Its client left after")

    failing = post(s, "failing", "broken")
    await until_one_waits_for_room(s, "broken")
    (tmp_path / "go").touch()
    await asyncio.gather(holder, failing)
    failed = await record(s, "failing")
    assert (failed["status"], failed["error"]) == (503, "engine_start_failed")
    assert failed["waited_for"] == "busy"
    assert {"room", "start"} <= failed["waits_ms"].keys()


async def test_a_slow_upload_is_a_wait_and_one_that_is_given_up_is_no_refusal(s):
    body = json.dumps({"model": "smol", "prompt": "x" * 2**20}).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nx-request-id: %b\r\ncontent-length: %d\r\n"
    for request_id, rest in [(b"slow", body[1:]), (b"given-up", b"")]:
        reader, writer = await asyncio.open_connection(s.http.base_url.host, s.http.base_url.port)
        writer.write(head % (request_id, len(body)) + b"expect: 100-continue\r\n\r\n")
        await reader.readuntil(b"100 Continue\r\n\r\n")
        writer.write(body[:1])
        await asyncio.sleep(0.02)
        if rest:
            writer.write(rest)
            await reader.readuntil(b"200 OK")
        writer.close()
    assert (await record(s, "slow"))["waits_ms"]["upload"] > 10
    left = await record(s, "given-up")
    assert (left["status"], left["outcome"], left["error"]) == (499, "cancelled", None)


async def test_what_was_generated_before_a_disconnect_is_counted(s, tmp_path):
    fields = {"prompt": "one two", "chunks": 3, "hold": str(tmp_path / "never")}
    plain = post(s, "plain", "smol", **fields)
    await s.until("smol", in_flight=1)
    async with open_stream(s.http, "smol", **fields) as stream:
        await stream.wait_for_events(3)
    plain.cancel()

    async def both_recorded():
        found = await s.http.get("/fma/v1/requests", params={"model": "smol"}, headers=ADMIN)
        left = [
            each for each in found.json()["requests"] if each["start"] and each["status"] == 499
        ]
        return len(left) == 2 and left

    for left in await eventually(both_recorded):
        assert (left["prompt_tokens"], left["completion_tokens"]) == (2, 3)
