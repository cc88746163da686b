"""Every request has an id, which its client, its engine and its record all see.

A client may choose the id by sending `x-request-id`. It is stored, so its length is bounded.
"""

import secrets
import time

from fma_ray import asgi

HEADER = b"x-request-id"
MAX_CHARS = 128


def from_headers(headers: asgi.Headers) -> str:
    """Return the id that `with_request_id` has put in a request's headers."""
    return asgi.header(headers, HEADER).decode()


def _id_and_encoding(headers: asgi.Headers) -> tuple[str, str]:
    """Return the client's id, cut to MAX_CHARS, or a new one if it has sent none."""
    given = asgi.header(headers, HEADER)
    try:
        text, encoding = given.decode(), "utf-8"
    except UnicodeDecodeError:  # Python's clients, and browsers, write headers in Latin-1.
        text, encoding = given.decode("latin-1"), "latin-1"
    return text[:MAX_CHARS].strip() or _new_id(), encoding


def _new_id() -> str:
    """Return 32 hex digits that begin with the time, so the log's index grows only at its end."""
    return f"{time.time_ns() // 10**6:012x}{secrets.token_hex(10)}"


def with_request_id(app: asgi.App) -> asgi.App:
    """Wrap `app` so that each request and its response have one `x-request-id`, and the same one.

    It takes the place of Ray Serve's middleware, which echoes an id that is empty or of any length.
    """

    async def identified(scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        if scope["type"] == "lifespan":
            return await app(scope, receive, send)
        text, encoding = _id_and_encoding(scope["headers"])
        header = (HEADER, text.encode())
        echoed = (HEADER, text.encode(encoding))  # The client gets its own bytes back.
        scope["headers"] = [*(other for other in scope["headers"] if other[0] != HEADER), header]

        async def send_with_id(message: asgi.Message) -> None:
            if message["type"] in ("http.response.start", "websocket.accept"):
                message["headers"] = [*message.get("headers", ()), echoed]
            await send(message)

        return await app(scope, receive, send_with_id)

    return identified
