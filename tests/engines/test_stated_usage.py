"""The tokens of a server that fma-ray cannot look into are read from its responses."""

import json

import pytest

from fma_ray import Engine, EngineSpec, asgi
from fma_ray.engines.base import _dispatch
from fma_ray.engines.command.usage import KnownQuestions, UsageExchange
from fma_ray.engines.gate import UsageMeter
from fma_ray.engines.stated_usage import count_body
from tests.engines.gate_caller import GateCaller
from tests.engines.usage_client import tokens

USAGE = {"prompt_tokens": 5, "completion_tokens": 3}
UNKNOWN = (None, None)
TEXT = {"choices": [{"delta": {"content": "a"}}]}


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ({"choices": [], "usage": USAGE, "timings": {}}, (5, 3)),
        ({"usage": {"prompt_tokens": 5, "total_tokens": 5}}, (5, 0)),
        ({"usage": {"input_tokens": 1, "cache_read_input_tokens": 4, "output_tokens": 3}}, (5, 3)),
        ({"usage": USAGE, "metadata": {"usage": {"prompt_tokens": 1}}}, (5, 3)),
        ({"usage": USAGE, "text": '"usage": {"prompt_tokens": 1}}', "word": "usage"}, (5, 3)),
        ({"tool": {"usage": USAGE}}, UNKNOWN),
        ({"usage": {"type": "duration", "seconds": 2}}, UNKNOWN),
        ({"usage": {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}}, UNKNOWN),
        ({"usage": {"prompt_tokens": -1, "completion_tokens": 2**70}}, UNKNOWN),
        ({"usage": {"prompt_tokens": True, "completion_tokens": "3"}}, UNKNOWN),
        ({"usage": None}, UNKNOWN),
        (["usage"], UNKNOWN),
    ],
)
def test_only_a_responses_own_usage_counts(document, expected):
    meter = UsageMeter()
    count_body(meter, json.dumps(document).encode())
    assert tokens(meter) == expected


class Scripted(Engine):
    """A user's engine, which sends what the request says."""

    async def __call__(self, scope, receive, send):
        request = json.loads(await asgi.read_body(receive))
        if "events" not in request:
            return await asgi.send_json(send, request["answer"])
        await asgi.send_head(send, 200, [(b"content-type", asgi.EVENT_STREAM)])
        for byte in b"".join(map(asgi.event, request["events"])):
            await asgi.send_chunk(send, bytes([byte]))
        return await asgi.send_chunk(send, b"", last=True)

    async def sleep(self):
        pass

    async def wake(self):
        pass


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"answer": {"usage": USAGE}}, (5, 3)),
        ({"answer": {}}, UNKNOWN),
        ({"events": [TEXT, {"choices": [], "usage": USAGE}]}, (5, 3)),
        ({"events": [TEXT, TEXT]}, UNKNOWN),
    ],
)
async def test_a_users_engine_is_counted_by_the_usage_that_it_sends(fields, expected):
    engine = Scripted(EngineSpec(names=["m"], model="none"))
    gate = GateCaller(lambda *arguments: _dispatch(engine, *arguments))
    await gate.open()
    call = await gate.infer(usage=True, **fields)
    assert tokens(call.report) == expected
    assert (call.events() or call.json()) == next(iter(fields.values()))


def exchange(meter, *, has_timings=False):
    questions = KnownQuestions(has_timings=has_timings)
    return UsageExchange(questions, "/v1/completions", b'{"stream": true}', meter)


@pytest.mark.parametrize(
    ("sent", "passed_on"),
    [
        (b'data: {"choices": [1],  "usage": null}\n\n', b'data: {"choices": [1]}\n\n'),
        (b'data:{"usage":{"a":1},"choices":[1]}\r\n\r\n', b'data:{"choices":[1]}\r\n\r\n'),
        (b'data: {"choices":[],"usage":{"a":1}}\r\n\r\n: ping\n\n', b": ping\n\n"),
        (b'data: {"usage":{"a":1}}\ndata: [DONE]\n', b"data: [DONE]\n"),
        (b'data: {"choices":[],"usage":null}\n\n', b'data: {"choices":[]}\n\n'),
        (b'data: {"error":"e","usage":{"a":1}}\n\n', b'data: {"error":"e"}\n\n'),
        (b'data: {"choices":[{"usage":1}]}\n\n', b'data: {"choices":[{"usage":1}]}\n\n'),
        (b'data: {"usage\xff\n\n', b'data: {"usage\xff\n\n'),
    ],
)
def test_the_usage_that_was_asked_for_is_taken_out_and_nothing_else(sent, passed_on):
    assert exchange(UsageMeter()).filter(sent) == passed_on


@pytest.mark.parametrize(("refusal", "is_remembered"), [(400, True), (422, True), (500, False)])
def test_a_refusal_is_remembered_unless_it_may_be_a_passing_fault(refusal, is_remembered):
    questions = KnownQuestions(has_timings=False)
    body = b'{"stream": 1, "stream_options": {"own": 1}}'
    first = UsageExchange(questions, "/v1/completions", body, UsageMeter())
    best = first.request_body()
    assert first.must_resend(refusal)
    assert json.loads(first.request_body())["stream_options"] == {"own": 1, "include_usage": True}
    assert not first.must_resend(200)
    second = UsageExchange(questions, "/v1/completions", body, UsageMeter())
    assert second.request_body() == (first.request_body() if is_remembered else best)
    assert second.must_resend(400) != is_remembered


def test_an_anthropic_stream_that_is_cut_short_has_its_prompt_and_a_token_for_each_delta():
    meter = UsageMeter()
    start = {"type": "message_start", "message": {"usage": {"input_tokens": 5, "output_tokens": 1}}}
    stream = asgi.event(start) + 3 * asgi.event({"type": "content_block_delta"})
    questions = KnownQuestions(has_timings=False)
    assert UsageExchange(questions, "/v1/messages", b"{}", meter).filter(stream) == stream
    assert tokens(meter) == (5, 3)


@pytest.mark.parametrize("has_timings", [False, True])
def test_no_value_in_an_event_breaks_the_counting(has_timings):
    for odd in (None, -1, 1.5, float("nan"), 2**70, "a", [], [None], {}, {"a": []}):
        for event in [
            odd,
            dict.fromkeys(("usage", "choices", "timings", "message", "type"), odd),
            {"choices": [odd], "usage": {"prompt_tokens": odd, "total_tokens": odd}},
            {"choices": [{"index": odd, "delta": odd}], "timings": {"prompt_n": odd}},
        ]:
            meter = UsageMeter()
            exchange(meter, has_timings=has_timings).filter(asgi.event(event))
            assert tokens(meter) == UNKNOWN
