"""Pausing requests in real vLLM, across real sleeps.

The tests share one engine, and play its launcher. test_vllm.py has pauses under `fma serve`.
"""

import asyncio
import base64
import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from fma_ray.engines import gate
from fma_ray.protocol.engine import AfterDrain
from fma_ray.protocol.engine_http import SECRET_HEADER
from fma_ray.protocol.routing import Route
from testkit.load import post
from testkit.processes import SMOL, wait_for
from tests.engines import usage_client
from tests.engines.usage_client import WITH_USAGE, call, events, stated
from tests.engines.vllm_engine import MODEL, SECRETS, controlled_engine

pytestmark = pytest.mark.slow

MAX_RUNNING = 4
# With so few tokens in a step, a resumed request's prefill takes several steps.
ARGS = (
    "--dtype float32 --enforce-eager --max-model-len 2048 "
    f"--max-num-batched-tokens 128 --max-num-seqs {MAX_RUNNING}"
)
STEPS_TO_PREFILL = MAX_RUNNING * 2048 // 128 + 2  # After these, the other requests count as queued.
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
GREEDY = {"temperature": 0}
SEEDED = {"temperature": 1, "seed": 7}
STREAM = {"stream": True}
LONG = {"model": MODEL, "prompt": "Hello", "max_tokens": 2000, "ignore_eos": True}
NUMBERS = {"type": "array", "items": {"enum": [1, 22, 333]}, "minItems": 200}
# A request runs for some steps before each of its pauses, and still has tokens left after the last.
PAUSES, STEPS_BEFORE_PAUSE, MAX_TOKENS = 5, 12, 70


@pytest.fixture(scope="module")
def shared_engine(tmp_path_factory, model_directory):
    directory = tmp_path_factory.mktemp("pause")
    tokenizer = model_directory(SMOL)
    with controlled_engine(directory, ARGS.split(), tokenizer=tokenizer) as engine:
        yield engine


@pytest.fixture
def pool():
    with ThreadPoolExecutor(2 * MAX_RUNNING) as pool:
        yield pool


@pytest.fixture
def engine(shared_engine, pool):
    """The engine, awake and open. Afterwards, its requests are cut off."""
    yield shared_engine
    shared_engine.release()
    shared_engine.drain(AfterDrain.CUT_OFF)
    shared_engine.wake()


def image(seed):
    pixels = b"P6 32 32 255\n" + random.Random(seed).randbytes(32 * 32 * 3)
    url = f"data:image/x-portable-pixmap;base64,{base64.b64encode(pixels).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def question(*images):
    """Return messages that fill a block of 128 tokens, so the prefix cache can cover an image."""
    return [{"role": "user", "content": [*images, {"type": "text", "text": "What is it? " * 40}]}]


def generate(engine, path, fields):
    """Return the token ids of each choice, from a stream or from a plain response."""
    body = {"model": MODEL, "max_tokens": MAX_TOKENS, "return_token_ids": True} | fields
    body.setdefault("ignore_eos", "structured_outputs" not in fields)
    response = engine.requests.post(path, json=body)
    assert response.status_code == 200, response.text
    lines = response.text.splitlines()
    events = [line.removeprefix("data: ") for line in lines if line.startswith("data: {")]
    tokens = {}
    for event in map(json.loads, events or [response.text]):
        for choice in event["choices"]:
            tokens.setdefault(choice["index"], []).extend(choice.get("token_ids") or [])
    return tokens


def switch(engine, count=1):
    """Pause `count` requests as soon as they allow it, and sleep and wake with them."""
    engine.wait_until_pausable(count)
    assert engine.pause() == count
    engine.store("host")  # As before an engine's first sleep.
    engine.sleep()
    engine.store("disk")  # As when host memory runs short.
    engine.wake()


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (COMPLETIONS, GREEDY | STREAM | {"prompt": "Once upon a time"}),
        (COMPLETIONS, SEEDED | {"prompt": "Once upon a time " * 50, "presence_penalty": 1}),
        (COMPLETIONS, GREEDY | {"prompt": ["One", "Two"], "echo": True, "logprobs": 1}),
        (CHAT, SEEDED | STREAM | {"messages": question(), "n": 3}),
        (CHAT, SEEDED | {"messages": question(), "structured_outputs": {"json": NUMBERS}}),
        (CHAT, GREEDY | STREAM | {"messages": question(image(1))}),
    ],
    ids=["greedy stream", "seeded", "prompt logprobs", "n=3", "structured", "image"],
)
def test_the_output_through_many_pauses_equals_an_unbroken_runs(engine, pool, path, fields):
    # This run also fills vLLM's caches of prefixes and of images, which the next one then uses.
    unbroken = generate(engine, path, fields)
    assert all(len(tokens) == MAX_TOKENS for tokens in unbroken.values())
    preemptions = engine.metric("num_preemptions_total")
    engine.hold()
    response = pool.submit(generate, engine, path, fields)
    for _ in range(PAUSES):
        engine.step(STEPS_BEFORE_PAUSE)
        switch(engine)
    engine.release()
    assert response.result() == unbroken
    assert engine.metric("num_preemptions_total") > preemptions


def test_an_image_can_be_sent_again_while_its_request_is_resumed_and_after_that(engine, pool):
    def describe(seed):
        return generate(engine, CHAT, GREEDY | {"messages": question(image(seed))})

    engine.hold()
    resumed = pool.submit(describe, 2)
    engine.step(STEPS_BEFORE_PAUSE)
    switch(engine)
    again = pool.submit(describe, 2)
    engine.wait_until_pausable(1)  # That is the new request, because the other has yet to advance.
    engine.release()
    assert again.result() == resumed.result() == describe(2) != describe(3)


def test_a_beam_search_of_text_is_paused(engine, pool):
    def search():
        fields = LONG | GREEDY | {"use_beam_search": True, "n": 2, "max_tokens": 30}
        return engine.requests.post(COMPLETIONS, json=fields).json()["choices"]

    unbroken = search()
    engine.hold()
    response = pool.submit(search)
    for _ in range(2):
        engine.step(STEPS_BEFORE_PAUSE)
        switch(engine)
    engine.release()
    assert response.result() == unbroken


def test_a_beam_search_of_an_image_is_drained(engine, pool):
    fields = LONG | {"messages": question(image(4)), "use_beam_search": True, "max_tokens": 1000}
    engine.hold()
    pool.submit(engine.requests.post, CHAT, json=fields)
    engine.step(STEPS_BEFORE_PAUSE)
    counts = engine.drain(AfterDrain.PAUSE)
    assert (counts.in_flight, counts.pausable, counts.paused) == (1, 0, 0)


def test_requests_resume_if_no_sleep_follows_the_pause(engine, pool):
    fields = SEEDED | {"prompt": "Hello"}
    engine.hold()
    response = pool.submit(generate, engine, COMPLETIONS, fields)
    engine.step(STEPS_BEFORE_PAUSE)
    assert engine.pause() == 1
    engine.release()
    engine.command(gate.GATE_RESUME_PATH)
    resumed = response.result()
    engine.open()
    assert resumed == generate(engine, COMPLETIONS, fields)


def test_requests_that_wait_for_others_do_not_hold_up_the_next_pause(engine, pool):
    count = MAX_RUNNING + 2
    engine.hold()
    for _ in range(count):
        pool.submit(engine.requests.post, COMPLETIONS, json=LONG | GREEDY)
    engine.wait_until_pausable(count)
    for steps in (STEPS_BEFORE_PAUSE, STEPS_TO_PREFILL + 2):
        engine.step(steps)
        switch(engine, count)


def requests_running(engine):
    """Return how many requests the engine core still ran when a new, short one had ended."""
    engine.release()
    engine.requests.post(COMPLETIONS, json=LONG | {"max_tokens": 10}).raise_for_status()
    return engine.metric("num_requests_running")


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_while_paused_frees_its_request(engine, stream):
    address = engine.requests.base_url
    engine.hold()
    with socket.create_connection((address.host, address.port)) as connection:
        secret = {SECRET_HEADER: SECRETS["inference"]}
        connection.sendall(post(COMPLETIONS, LONG | {"stream": stream}, secret))
        engine.step(STEPS_BEFORE_PAUSE)
        assert engine.pause() == 1
        engine.sleep()
    wait_for(lambda: engine.counts().in_flight == 0)
    engine.wake()
    assert requests_running(engine) == 0


def test_a_plain_request_that_the_gate_ends_stops_generating_without_a_sleep(engine, pool):
    engine.hold()
    response = pool.submit(engine.requests.post, COMPLETIONS, json=LONG)
    engine.step(STEPS_BEFORE_PAUSE)
    engine.drain(AfterDrain.CUT_OFF)
    assert response.result().json()["error"]["code"] == "drain_timeout"
    engine.open()
    assert requests_running(engine) == 0


# Tokens


@pytest.fixture
def route(engine):
    return Route(engine="", url=str(engine.requests.base_url), secret=SECRETS["inference"])


async def counted(route, path, fields):
    """Return a response's body, and the prompt and completion tokens that the gate reports."""
    body, report = await call(route, path, {"model": MODEL, "max_tokens": 6} | GREEDY | fields)
    return body, usage_client.tokens(report)


async def test_the_tokens_are_those_of_the_usage_whether_or_not_a_stream_has_it(route):
    hello = {"prompt": "Hello", "max_tokens": 20}
    text = events((await counted(route, COMPLETIONS, hello))[0])[0]["choices"][0]["text"]
    for path, fields in [
        (COMPLETIONS, SEEDED | {"prompt": ["One", "Two and three"], "n": 2}),
        (COMPLETIONS, hello | {"stop": text[10:14]}),
        (CHAT, SEEDED | {"messages": question(image(5)), "n": 3}),
    ]:
        plain, expected = await counted(route, path, fields)
        assert stated(plain) == expected
        with_usage, counts = await counted(route, path, fields | WITH_USAGE)
        assert stated(with_usage) == counts == expected
        without_usage, counts = await counted(route, path, fields | STREAM)
        assert counts == expected
        assert not any(event.get("usage") for event in events(without_usage))
    body, counts = await counted(route, COMPLETIONS, hello | {"use_beam_search": True, "n": 2})
    assert stated(body) == counts
    assert (await counted(route, COMPLETIONS, hello | {"max_tokens": -1}))[1] == (None, None)


@pytest.mark.parametrize("stream", [False, True])
async def test_the_tokens_of_messages_and_responses_are_those_of_their_usage(route, stream):
    for path, fields in [
        ("/v1/messages", {"messages": [{"role": "user", "content": "Hello you"}]}),
        ("/v1/responses", {"input": "Hello you", "max_output_tokens": 6}),
    ]:
        body, counts = await counted(route, path, fields | {"stream": stream})
        holders = [event.get("response", event) for event in events(body)]
        usage = [holder["usage"] for holder in holders if holder.get("usage")][-1]
        assert (usage["input_tokens"], usage["output_tokens"]) == counts


async def test_the_time_in_vllms_queue_is_reported(engine, route):
    fields = {"model": MODEL, "prompt": "Hello", "max_tokens": 20, "ignore_eos": True}
    engine.hold()
    calls = asyncio.gather(*(call(route, COMPLETIONS, fields) for _ in range(MAX_RUNNING + 1)))
    await asyncio.to_thread(engine.wait_until_pausable, MAX_RUNNING + 1)
    engine.release()
    queued_ms = [report.queued_ms for _, report in await calls]
    assert max(queued_ms) > min(queued_ms)


async def test_the_tokens_before_a_disconnect_are_counted_although_the_engine_sleeps(engine, route):
    def leaves_asleep(body):
        if has_begun := body.count(b"data: ") >= 5:
            assert engine.pause() == 1
            engine.sleep()
        return has_begun

    fields = LONG | STREAM | {"prompt": [[1, 2, 3], [4, 5]], "n": 2, "return_token_ids": True}
    body, _, report = await call(route, COMPLETIONS, fields, until=leaves_asleep)
    received = sum(len(event["choices"][0]["token_ids"]) for event in events(body))
    assert report.prompt_tokens == 5
    assert received <= report.completion_tokens < 4 * LONG["max_tokens"]
    assert report.paused_ms > 0
