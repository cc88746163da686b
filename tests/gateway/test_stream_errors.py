"""The scanner finds each kind of error event, and never takes a model's text for one."""

import json

import pytest

from fma_ray.gateway.proxy.stream_errors import ErrorScanner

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
