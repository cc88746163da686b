"""What an engine receives for a request that names a preset."""

import json

import httpx
import pytest

from fma_ray.errors import FmaError
from fma_ray.gateway import model_field
from fma_ray.gateway.proxy import presets
from fma_ray.protocol.routing import Target

CHAT = "/v1/chat/completions"
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "a"}}


async def filled(preset, body, route=CHAT, content_type=b"application/json"):
    return await presets.apply(Target(model="base", preset=preset), route, body, content_type)


async def fields(preset, request, route=CHAT):
    body = json.loads(await filled(preset, json.dumps({"model": "p", **request}).encode(), route))
    assert body.pop("model") == "base"
    return body


@pytest.mark.parametrize(
    ("preset", "sent", "received"),
    [
        ({"seed": 1, "n": 2}, {"seed": 0}, {"seed": 0, "n": 2}),
        ({"seed": 1}, {"seed": None, "n": None}, {"seed": 1, "n": None}),
        ({"seed": None}, {}, {"seed": None}),
        ({"stop": ["a"]}, {"stop": []}, {"stop": []}),
        (
            {"x": {"a": 1, "b": {"c": 1}}},
            {"x": {"b": {"d": 2}}},
            {"x": {"a": 1, "b": {"c": 1, "d": 2}}},
        ),
        ({"x": {"a": 1, "b": 1}}, {"x": {"a": False}}, {"x": {"a": False, "b": 1}}),
        ({"x": {"a": 1, "b": 1}}, {"x": None}, {"x": {"a": 1, "b": 1}}),
        ({"x": {"a": 1}}, {"x": "text"}, {"x": "text"}),
        ({"x": 1}, {"x": {}}, {"x": {}}),
        ({"stream_options": {"a": 1}}, {"stream": False}, {"stream": False}),
        (
            {"stream_options": {"a": 1}},
            {"stream": True},
            {"stream": True, "stream_options": {"a": 1}},
        ),
    ],
)
async def test_defaults_fill_what_the_request_leaves_unset(preset, sent, received):
    assert await fields(preset, sent) == received


@pytest.mark.parametrize(
    ("preset", "sent"),
    [
        ({"max_completion_tokens": 9}, {"max_tokens": 1}),
        ({"max_tokens": 9}, {"max_completion_tokens": 1}),
        ({"max_tokens": 9}, {"max_output_tokens": 1}),
        ({"stop": ["a"]}, {"stop_sequences": ["b"]}),
        ({"reasoning_effort": "low"}, {"reasoning": {"effort": "high"}}),
        (NO_THINKING, {"reasoning_effort": "high"}),
        ({"response_format": SCHEMA}, {"response_format": {"type": "text"}}),
        ({"response_format": SCHEMA}, {"structured_outputs": {"choice": ["a"]}}),
    ],
)
async def test_a_default_never_overrides_the_request_under_another_field(preset, sent):
    assert await fields(preset, sent) == sent


@pytest.mark.parametrize(
    ("route", "received"),
    [
        (CHAT, {"max_tokens": 9, "stop": ["a"], "reasoning_effort": "low"}),
        ("/v1/completions", {"max_tokens": 9, "stop": ["a"]}),
        ("/v1/responses", {"max_output_tokens": 9, "stop": ["a"], "reasoning": {"effort": "low"}}),
        ("/v1/messages", {"max_tokens": 9, "stop_sequences": ["a"], "reasoning_effort": "low"}),
        ("/v1/embeddings", {}),
    ],
)
async def test_each_route_gets_the_defaults_that_suit_it_in_its_own_spelling(route, received):
    preset = {"max_completion_tokens": 9, "stop": ["a"], "reasoning_effort": "low", "user": "u"}
    assert await fields(preset, {}, route) == received | {"user": "u"}


async def test_a_chat_is_tokenized_as_it_would_be_answered():
    assert (
        await fields(NO_THINKING, {"messages": []}, "/tokenize") == {"messages": []} | NO_THINKING
    )
    assert await fields(NO_THINKING, {"prompt": "a"}, "/tokenize") == {"prompt": "a"}


async def test_the_requests_values_keep_their_bytes_and_their_order():
    values = rf'"z":{10**40},"a":1.10e0,"s":"\u00e9é","l":[ 1e400, {{"b" : 1}} ]'
    body = f'{{{values},"model":"p","x":{{"k":-0.0}}}}'.encode()
    expected = f'{{{values},"model":"base","x":{{"k":-0.0,"d":{10**30}}},"t":0.5}}'
    assert await filled({"x": {"d": 10**30}, "t": 0.5}, body) == expected.encode()


async def test_a_key_that_is_not_utf8_is_the_clients_error():
    with pytest.raises(FmaError, match="not valid JSON"):
        await filled({}, b'{"model": "p", "\xff": 1}')


async def test_a_form_gets_further_fields_and_keeps_its_file():
    audio = bytes(range(256)) + b"\r\n--"
    data = {"model": "p", "temperature": "1"}
    request = httpx.Request("POST", "/", data=data, files={"file": audio})
    content_type = request.headers["content-type"].encode()
    preset = {"language": "né", "temperature": 0, "max_tokens": 9, "a": ["x", True], "b": {"c": 1}}
    body = await filled(preset, request.read(), "/v1/audio/transcriptions", content_type)
    _, temperature, file, *added = model_field.parse_form(body, content_type)
    assert (temperature.value, file.file_object.getvalue()) == (b"1", audio)
    assert [(part.field_name.decode(), part.value.decode()) for part in added] == [
        ("language", "né"),
        ("max_completion_tokens", "9"),
        ("a[]", "x"),
        ("a[]", "true"),
        ("model", "base"),
    ]
    with pytest.raises(FmaError, match="closing boundary"):
        await filled(preset, request.read()[:-8], "/v1/audio/transcriptions", content_type)
