"""These raw ASGI helpers are shared by the gateway's token path, the gate and the engines.

The gate also runs under vLLM's interpreter, which may lack our dependencies, so this module uses
only the standard library.
"""

import json
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from typing import Any

from fma_ray.errors import ClientLeftError, FmaError, error_body, http_status, openai_body

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]
Headers = Iterable[tuple[bytes, bytes]]

EVENT_STREAM = b"text/event-stream"
# This leaves room for a few large images or an hour of compressed audio.
MAX_BODY_BYTES = 64 * 2**20


def header(headers: Headers, name: bytes) -> bytes:
    """Return the first value of the lower-case header `name`, or b"" if it is absent."""
    for key, value in headers:
        if key == name:
            return value
    return b""


def check_size(body_bytes: int) -> None:
    """Raise `body_too_large` if a request's body of this size is over the limit."""
    if body_bytes > MAX_BODY_BYTES:
        raise FmaError("body_too_large", f"The body is over {MAX_BODY_BYTES >> 20} MiB.")


async def read_body(receive: Receive) -> bytes:
    """Return a request's whole body. Raise an error if it is too large, or if the client leaves."""
    chunks: list[bytes] = []
    size = 0
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientLeftError
        chunks.append(message.get("body", b""))
        size += len(chunks[-1])
        check_size(size)
        if not message.get("more_body"):
            return b"".join(chunks)


def replay_body(body: bytes, receive: Receive) -> Receive:
    """Return a `receive` that gives a body which has been read, and then calls `receive`."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def receive_again() -> Message:
        return unread.pop() if unread else await receive()

    return receive_again


async def send_head(send: Send, status: int, headers: Headers) -> None:
    """Send a response's status and headers."""
    await send({"type": "http.response.start", "status": status, "headers": headers})


async def send_chunk(send: Send, body: bytes, *, last: bool = False) -> None:
    """Send a piece of a response's body. `last` ends the response."""
    await send({"type": "http.response.body", "body": body, "more_body": not last})


async def send_json(send: Send, value: object, status: int = 200, headers: Headers = ()) -> None:
    """Send a whole response whose body is `value` as JSON."""
    body = json.dumps(value).encode()
    body_headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send_head(send, status, [*body_headers, *headers])
    await send_chunk(send, body, last=True)


async def send_error(send: Send, error: FmaError, headers: Headers = ()) -> None:
    """Send a whole response that gives `error` in OpenAI's shape."""
    if error.retry_after_s:
        headers = [*headers, (b"retry-after", b"%d" % error.retry_after_s)]
    await send_json(send, openai_body(error), http_status(error), headers)


def event(value: object) -> bytes:
    """Return a server-sent event whose data is `value` as JSON."""
    return b"data: " + json.dumps(value).encode() + b"\n\n"


def error_event(error: FmaError, path: str = "") -> bytes:
    """Return a stream's last event, in the form that the clients of `path` take for an error."""
    body, name = error_body(error, path), b""
    if path == "/v1/messages":  # Anthropic's clients skip an event that has no name.
        name = b"event: error\n"
    elif path.startswith("/v1/responses"):
        # The API's own error event has these fields. OpenAI's clients raise only for `error`.
        name = b"event: error\n"
        body |= body["error"] | {"type": "error", "sequence_number": 0}
    elif path == "/cohere/v2/chat":  # Cohere's clients skip an event of an unknown type.
        body |= {"type": "message-end", "delta": {"finish_reason": "ERROR", "error": error.message}}
    # The blank line ends an earlier event that was cut in half.
    return b"\n\n" + name + event(body)


async def end_stream_with_error(send: Send, error: FmaError, path: str = "") -> None:
    """End a stream that has begun with the `error_event` for `error`."""
    await send_chunk(send, error_event(error, path), last=True)
