"""This module finds which web page sent a request, and writes the CORS headers for that page.

A browser lets any page post to loopback, so listening only there keeps no site out. But a browser
names the page in `Origin` on every POST, and other clients send no such header.
"""

import re
from collections.abc import Collection

from fma_ray import asgi, ports
from fma_ray.errors import FmaError

_ADDRESS_OR_LOCALHOST = re.compile(rb"(localhost|[0-9.]+|\[[0-9a-f:.]+\])(:[0-9]+)?", re.IGNORECASE)
_ORIGIN = re.compile(
    r"[a-z][a-z0-9+.-]*://(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<host>[a-z0-9._-]+))(?::[0-9]+)?"
)
_EXPOSED_HEADERS = b"x-fma-start, x-fma-wait-ms, x-request-id, x-should-retry, retry-after"


def is_same_origin(headers: asgi.Headers) -> bool:
    """Return whether the page came from the host that it calls. No page can forge these headers."""
    # The browser's own statement comes first, because a reverse proxy may rewrite Host.
    if asgi.header(headers, b"sec-fetch-site") == b"same-origin":
        return True
    return asgi.header(headers, b"origin").partition(b"://")[2] == asgi.header(headers, b"host")


def is_called_by_address(headers: asgi.Headers) -> bool:
    """Return whether `Host` is an IP address or localhost.

    Any site can point its own name at this machine (DNS rebinding), and its page then has the same
    origin as the server.
    """
    return bool(_ADDRESS_OR_LOCALHOST.fullmatch(asgi.header(headers, b"host")))


def is_allowed(origin: bytes, cors_origins: Collection[str]) -> bool:
    """Return whether `origin` is on loopback, or in the config's `cors_origins`."""
    text = origin.decode("latin-1").lower()
    if text in cors_origins or "*" in cors_origins:
        return True
    match = _ORIGIN.fullmatch(text)
    if not match:
        return False
    host = match["ipv6"] or match["host"]
    return ports.is_loopback(host) or host.endswith(".localhost")


def forbidden_error(origin: bytes) -> FmaError:
    """Return the error for a page whose origin is not allowed."""
    message = (
        f"Pages from {origin[:200].decode(errors='replace')!r} may not call this server. Add that "
        "origin to `cors_origins` in the config, or give the server a key."
    )
    return FmaError("forbidden", message)


def with_cors_headers(send: asgi.Send, origin: bytes) -> asgi.Send:
    """Wrap `send` so that the page at `origin` may read the response."""
    added = [
        (b"access-control-allow-origin", origin),
        (b"access-control-expose-headers", _EXPOSED_HEADERS),
        (b"vary", b"origin"),
    ]

    async def send_with_headers(message: asgi.Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message["headers"], *added]
        await send(message)

    return send_with_headers


async def answer_preflight(headers: asgi.Headers, send: asgi.Send) -> None:
    """Tell a browser that it may send its request, with whichever headers it asks for."""
    allowed = [
        (b"access-control-allow-methods", b"DELETE, GET, HEAD, POST"),
        (b"access-control-allow-headers", asgi.header(headers, b"access-control-request-headers")),
        (b"access-control-allow-private-network", b"true"),
        (b"access-control-max-age", b"600"),
    ]
    await asgi.send_head(send, 204, allowed)
    await asgi.send_chunk(send, b"", last=True)
