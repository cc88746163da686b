"""The Responses API through real gateways and gates. tests/engines has it on vLLM and llama.cpp."""

import json
import secrets
from contextlib import asynccontextmanager

import httpx
import openai
import pytest
import pytest_asyncio

from fma_ray import devices
from fma_ray.gateway.app import Gateway
from fma_ray.gateway.auth import Access
from fma_ray.protocol.stored_responses import engine_of, new_id
from testkit.doubles.stateless import STATELESS
from testkit.stack import ADMIN, TOKEN, eventually, instant, stack

pytestmark = pytest.mark.asyncio(loop_scope="module")


def stateless(**fields):
    return instant(engine=STATELESS, gpu=1, **fields)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def server(tmp_path_factory):
    models = {
        "a": stateless(args="--pausable", presets={"cold": {"temperature": 0}}),
        "b": stateless(priority=1),
        "cut": stateless(drain_timeout=0),
    }
    async with stack(tmp_path_factory.mktemp("responses"), models) as running:
        yield running


async def new_key(server, name=None, **limits):
    body = {"name": name or secrets.token_hex(4), **limits}
    return (await server.http.post("/fma/v1/keys", json=body, headers=ADMIN)).json()["key"]


def responses_of(http, key):
    url = http.base_url.join("/v1")
    return openai.AsyncOpenAI(base_url=url, api_key=key, http_client=http, max_retries=0).responses


@pytest_asyncio.fixture(loop_scope="module")
async def key(server):
    return await new_key(server)


@pytest.fixture
def responses(server, key):
    return responses_of(server.http, key)


@pytest.fixture
def hold(server):
    """A path. A request that names it as `hold` runs until it exists, or the test has ended."""
    path = server.directory / secrets.token_hex(4)
    yield path
    path.touch()


@asynccontextmanager
async def further_gateway(server, key):
    """Yield the Responses API of a new gateway, which is gone after the block."""
    controller, access = server.controller, Access.from_env({}, local_token=TOKEN)
    app = Gateway(controller.routing, controller.admin, server.config.names(), access)
    http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1")
    try:
        yield responses_of(http, key)
    finally:
        await app.close()


def sent_to_engine(response):
    return json.loads(response.output_text)


def start_in_background(responses, hold, model="a", **options):
    extra = {"hold": str(hold), **options.pop("extra_body", {})}
    return responses.create(model=model, input="Hi", background=True, extra_body=extra, **options)


async def finished(responses, response_id):
    async def retrieve():
        response = await responses.retrieve(response_id)
        return response.status != "in_progress" and response

    return await eventually(retrieve)


async def error_of(call):
    with pytest.raises(openai.APIStatusError) as raised:
        await call
    return raised.value.status_code, raised.value.body["message"]


async def record_of(server, request_id):
    async def find():
        found = await server.http.get("/fma/v1/requests", params={"id": request_id}, headers=ADMIN)
        return found.json()["requests"]

    [record] = await eventually(find)
    return record


async def test_a_continuation_carries_every_earlier_turn_but_no_instructions(responses):
    first = await responses.create(model="a", input="One", instructions="Be brief.")
    turn = [{"role": "user", "content": "Two"}]
    stream = await responses.create(
        model="cold", input=turn, previous_response_id=first.id, stream=True
    )
    events = [event async for event in stream]
    second = events[-1].response
    assert (events[0].response.id, second.previous_response_id) == (second.id, first.id)
    assert await responses.retrieve(second.id) == second

    third = await responses.create(model="a", input="Three", previous_response_id=second.id)
    assert sent_to_engine(third) == {
        "model": "a",
        "input": [
            {"role": "user", "content": "One"},
            first.output[0].to_dict(),
            *turn,
            second.output[0].to_dict(),
            {"role": "user", "content": "Three"},
        ],
    }


async def test_another_key_gets_the_error_of_an_unknown_id_and_changes_nothing(
    server, responses, hold
):
    mine = await start_in_background(responses, hold)
    unknown = new_id(engine_of(mine.id))
    for other in (responses_of(server.http, key) for key in (await new_key(server), TOKEN)):
        for call in (
            other.retrieve,
            other.cancel,
            other.delete,
            lambda id, other=other: other.retrieve(id, stream=True),
            lambda id, other=other: other.create(model="a", input="", previous_response_id=id),
        ):
            status, message = await error_of(call(mine.id))
            assert (status, message.replace(mine.id, unknown)) == await error_of(call(unknown))
            assert status == 404
        theirs = await other.create(model="a", input="Hi", extra_body={"request_id": mine.id})
        assert theirs.id != mine.id
        assert "request_id" not in sent_to_engine(theirs)
    assert await responses.retrieve(mine.id) == mine


async def test_a_new_key_does_not_inherit_the_responses_of_a_revoked_one_of_its_name(server):
    earlier = responses_of(server.http, await new_key(server, "reused"))
    response = await earlier.create(model="a", input="Hi")
    await server.http.post("/fma/v1/keys/revoke", json={"name": "reused"}, headers=ADMIN)
    later = responses_of(server.http, await new_key(server, "reused"))
    assert (await error_of(later.retrieve(response.id)))[0] == 404


async def test_a_sleeper_gives_its_response_to_a_new_gateway_and_controller_and_sleeps_on(tmp_path):
    async with stack(tmp_path, {"a": stateless()}) as server:
        key = await new_key(server)
        first = await responses_of(server.http, key).create(model="a", input="Hi")
        await server.controller.admin.sleep("a")
        await server.restart_controller()
        async with further_gateway(server, key) as responses:
            assert await responses.retrieve(first.id) == first
            assert (await server.states())["a"] == "asleep"
            second = await responses.create(model="a", input="More", previous_response_id=first.id)
        assert len(sent_to_engine(second)["input"]) == 3


async def test_a_continuation_goes_to_the_replica_that_holds_it(tmp_path):
    models = {"a": stateless(replicas={"min": 2})}
    async with stack(tmp_path, models, held=devices.cpu_slots(2, "test")) as server:
        await server.ready()
        responses, by_replica = responses_of(server.http, "none"), {}

        async def both_have_answered():
            response = await responses.create(model="a", input="Hi")
            by_replica[response.pid] = response
            return len(by_replica) == 2

        await eventually(both_have_answered)
        for pid, first in [*by_replica.items()] * 5:
            assert await responses.retrieve(first.id) == first
            second = await responses.create(model="a", input="", previous_response_id=first.id)
            assert second.pid == pid


async def test_a_response_that_is_gone_gets_an_error_that_says_why_and_starts_nothing(
    server, responses
):
    unstored = await responses.create(model="cut", input="Hi", store=False)
    deleted = await responses.create(model="cut", input="Hi")
    lost = await responses.create(model="cut", input="Hi")
    await responses.delete(deleted.id)
    for response in (unstored, deleted):
        assert (await error_of(responses.retrieve(response.id)))[0] == 404
    await server.controller.admin.stop("cut")
    for response_id in (lost.id, lost.id, "resp_123", "../../sleep"):
        call = responses.create(model="cut", input="Hi", previous_response_id=response_id)
        status, message = await error_of(call)
        assert status == 404
        assert "kept until its engine stops" in message
    assert "cut" not in await server.engines()


async def test_what_a_response_does_not_allow_is_a_400_that_wakes_nothing(server, responses, hold):
    plain = await responses.create(model="a", input="Hi")
    running = await start_in_background(responses, hold)

    def create(model="a", **fields):
        return responses.create(model=model, **{"input": "Hi"} | fields)

    for problem, call in {
        "cannot be cancelled": responses.cancel(plain.id),
        "cannot be streamed again": responses.retrieve(plain.id, stream=True),
        "starting_after": responses.retrieve(running.id, stream=True, starting_after="x"),
        "still in progress": create(previous_response_id=running.id),
        "comes from another model": create("b", previous_response_id=plain.id),
        "has to be stored": create("b", background=True, store=False),
        "$.previous_response_id": create("b", previous_response_id=7),
        "$.input": create(previous_response_id=plain.id, input=7),
    }.items():
        status, message = await error_of(call)
        assert status == 400
        assert problem in message
    assert (await server.states())["a"] == "awake"


async def test_a_background_response_is_in_flight_is_paused_and_is_charged(server, hold):
    responses = responses_of(server.http, await new_key(server, tpm=1000))
    options = {"extra_headers": {"x-request-id": "charged"}, "extra_body": {"chunks": 2000}}
    response = await start_in_background(responses, hold, **options)
    assert (response.status, response.background) == ("in_progress", True)
    await server.until("a", in_flight=1)

    other = responses_of(server.http, TOKEN)
    in_the_way = await start_in_background(other, server.directory / "never", "b")
    await server.until("a", state="asleep", paused=1)
    hold.touch()
    assert (await responses.retrieve(response.id)).status == "in_progress"
    await other.cancel(in_the_way.id)

    assert (await finished(responses, response.id)).status == "completed"
    record = await record_of(server, "charged")
    assert (record["status"], record["completion_tokens"]) == (200, 2000)
    assert record["paused_ms"] > 0
    assert (await error_of(responses.create(model="a", input="Hi")))[0] == 429


async def test_a_cancel_ends_the_work_and_the_streams_and_the_tokens_are_recorded(
    server, responses, hold
):
    headers = {"x-request-id": "cancelled"}
    stream = await start_in_background(responses, hold, stream=True, extra_headers=headers)
    events = [await anext(stream) for _ in range(4)]
    follower = await responses.retrieve(events[0].response.id, stream=True)
    for _ in range(2):
        assert (await responses.cancel(events[0].response.id)).status == "cancelled"
    assert [event async for event in stream] == []
    assert [event async for event in follower] == events
    await server.until("a", in_flight=0)
    assert (await record_of(server, "cancelled"))["completion_tokens"] == 3


async def test_a_client_that_leaves_a_background_stream_can_resume_it(server, responses, hold):
    headers = {"x-request-id": "resumed"}
    async with await start_in_background(
        responses, hold, stream=True, extra_headers=headers
    ) as stream:
        response_id = (await anext(stream)).response.id
    resumed = await responses.retrieve(response_id, stream=True, starting_after=1)
    assert [(await anext(resumed)).sequence_number for _ in range(2)] == [2, 3]
    hold.touch()
    [last] = [event async for event in resumed]
    assert last.response == await responses.retrieve(response_id)
    assert (await record_of(server, "resumed"))["status"] == 200


async def test_a_client_that_leaves_any_other_stream_ends_its_response(server, responses, hold):
    options = {"stream": True, "extra_body": {"hold": str(hold)}}
    async with await responses.create(model="a", input="Hi", **options) as stream:
        response_id = (await anext(stream)).response.id
    assert (await finished(responses, response_id)).status == "cancelled"
    await server.until("a", in_flight=0)


async def test_a_stream_that_its_server_breaks_off_is_stored_as_failed(responses):
    stream = await responses.create(model="a", input="x", stream=True, extra_body={"raise": True})
    created = await anext(stream)
    with pytest.raises(openai.APIError):
        [event async for event in stream]
    assert (await responses.retrieve(created.response.id)).status == "failed"


async def test_a_background_response_outlives_its_gateway(server, responses, key, hold):
    async with further_gateway(server, key) as elsewhere:
        response = await start_in_background(elsewhere, hold)
    await server.until("a", in_flight=1)
    hold.touch()
    assert (await finished(responses, response.id)).status == "completed"


async def test_a_background_response_that_is_cut_off_has_failed_and_says_why(responses, hold):
    response = await start_in_background(responses, hold, "cut")
    await responses.create(model="b", input="Hi")
    failed = await responses.retrieve(response.id)
    assert (failed.status, failed.error.code) == ("failed", "drain_timeout")
    with pytest.raises(openai.APIError, match="cut off"):
        [event async for event in await responses.retrieve(response.id, stream=True)]


async def test_the_stream_of_a_response_whose_engine_dies_ends_in_an_error(server, responses, hold):
    options = {"extra_headers": {"x-request-id": "died"}, "extra_body": {"die": True}}
    response = await start_in_background(responses, hold, "cut", **options)
    follower = await responses.retrieve(response.id, stream=True)
    hold.touch()
    with pytest.raises(openai.APIError, match="engine ended"):
        [event async for event in follower]
    assert (await record_of(server, "died"))["error"] == "engine_failed"
