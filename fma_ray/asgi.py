"""The few ASGI helpers that the gateway, the gate and the engines share."""

import json
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from typing import Any

from fma_ray.errors import FmaError, http_status, openai_body

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]
Headers = Iterable[tuple[bytes, bytes]]

EVENT_STREAM = b"text/event-stream"
# Room for a few large images or an hour of compressed audio.
MAX_BODY_BYTES = 64 * 2**20


def header(headers: Headers, name: bytes) -> bytes:
    """Return the first value of the lower-case header `name`, or nothing."""
    for key, value in headers:
        if key == name:
            return value
    return b""


def check_size(body_bytes: int) -> None:
    if body_bytes > MAX_BODY_BYTES:
        raise FmaError("body_too_large", f"The body is over {MAX_BODY_BYTES >> 20} MiB.")


async def read_body(receive: Receive) -> bytes:
    chunks: list[bytes] = []
    size = 0
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise FmaError("invalid_request", "The client left before it had sent its request.")
        chunks.append(message.get("body", b""))
        size += len(chunks[-1])
        check_size(size)
        if not message.get("more_body"):
            return b"".join(chunks)


def replaying(body: bytes, receive: Receive) -> Receive:
    """Return a `receive` that gives `body`, which has been read already, and then what follows."""
    first: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return first.pop() if first else await receive()

    return replay


async def send_head(send: Send, status: int, headers: Headers) -> None:
    await send({"type": "http.response.start", "status": status, "headers": headers})


async def send_chunk(send: Send, body: bytes, *, last: bool = False) -> None:
    await send({"type": "http.response.body", "body": body, "more_body": not last})


async def send_whole(
    send: Send, body: bytes, content_type: bytes, status: int = 200, headers: Headers = ()
) -> None:
    own = [(b"content-type", content_type), (b"content-length", b"%d" % len(body))]
    await send_head(send, status, [*own, *headers])
    await send_chunk(send, body, last=True)


async def send_json(send: Send, value: object, status: int = 200, headers: Headers = ()) -> None:
    await send_whole(send, json.dumps(value).encode(), b"application/json", status, headers)


async def send_error(send: Send, error: FmaError, headers: Headers = ()) -> None:
    if error.retry_after_s:
        headers = [*headers, (b"retry-after", b"%d" % error.retry_after_s)]
    await send_json(send, openai_body(error), http_status(error), headers)


def event(value: object) -> bytes:
    """Frame a server-sent event."""
    return b"data: " + json.dumps(value).encode() + b"\n\n"


async def end_stream_with_error(send: Send, error: FmaError, path: str = "") -> None:
    """End a stream with an event that the clients of the route `path` raise as an error."""
    if path == "/v1/messages":  # Anthropic's clients skip an event that has no name.
        last = b"event: error\n" + event({"type": "error", **openai_body(error)})
    else:
        last = event(openai_body(error))
    # The blank line closes an event that was cut in half.
    await send_chunk(send, b"\n\n" + last, last=True)
