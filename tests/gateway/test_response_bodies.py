"""What of a previous response becomes the input of the next."""

import json

import pytest

from fma_ray import FmaError
from fma_ray.gateway.responses_api import bodies


def test_a_continuation_keeps_the_tool_calls_and_leaves_out_what_no_server_takes_as_input():
    call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "1", "output": "42"}
    output = [
        {"type": "message", "role": "assistant", "content": []},
        {"type": "web_search_call", "id": "2"},
        call | {"namespace": None},
    ]
    history = json.dumps({"request": {"input": "Hi"}, "response": {"output": output}}).encode()
    body = json.dumps({"previous_response_id": "resp_1", "input": [result]}).encode()
    sent = json.loads(bodies.for_server(body, background=False, history=history))
    assert sent == {"input": [{"role": "user", "content": "Hi"}, call, result]}


def test_a_request_that_needs_no_state_reaches_its_engine_unchanged():
    body = b'{"model": "a",  "input": "Hi", "temperature": 1.10}'
    assert bodies.for_server(body, background=False, history=None) == body


def test_a_field_whose_name_is_not_utf8_is_the_clients_mistake():
    with pytest.raises(FmaError, match="not a valid request"):
        bodies.for_server(b'{"model": "a", "caf\xe9": 1}', background=False, history=None)
