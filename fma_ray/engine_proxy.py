"""These are the rules for proxying a request to an engine, and its response back.

The gateway and the provider Pod's program are both such proxies. The provider runs in a small
image, so this module needs no library but aiohttp.
"""

from collections.abc import Awaitable, Callable, Iterable

import aiohttp
from yarl import URL

from fma_ray import asgi
from fma_ray.errors import FmaError
from fma_ray.protocol.engine_http import KEEP_ALIVE_S, LOAD_HEADER, QUEUED_HEADER, REFUSED_HEADER
from fma_ray.protocol.usage_report import USAGE_HEADER

_HOP_BY_HOP = frozenset(
    {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"}
)
_CLIENT_CREDENTIALS = {"authorization", "proxy-authorization", "cookie", "x-api-key"}
# These describe the client's own exchange with the proxy. Without Accept-Encoding an engine does
# not compress its response, so a proxy can read a stream's events and add one.
_CLIENT_EXCHANGE = {"host", "content-length", "expect", "accept-encoding"}
_NOT_FORWARDED = _HOP_BY_HOP | _CLIENT_CREDENTIALS | _CLIENT_EXCHANGE
# An engine's gate trusts the headers with this prefix, so a client may not set any of them.
_OWN_PREFIX = "x-fma-"

# These headers of an engine's response, in lower case, are not passed back to the client.
NOT_RETURNED = _HOP_BY_HOP | {LOAD_HEADER, QUEUED_HEADER, REFUSED_HEADER, USAGE_HEADER}

CONNECT_TIMEOUT_S = 10
# A proxy drops an idle connection before the engine does, so it never reuses a dead one.
MAX_IDLE_S = KEEP_ALIVE_S / 2


def open_session() -> aiohttp.ClientSession:
    """Return a session for requests to engines. Call it inside a running event loop.

    It limits neither the number of requests nor their duration, keeps no cookies, and leaves
    bodies as they are.
    """
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=MAX_IDLE_S),
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=["accept-encoding"],
    )


def url(engine_url: str, path: str, raw_query: str) -> URL:
    """Return the URL of `path` on an engine, with the client's query unchanged.

    `path` must come from an allow-list, and never be the client's own spelling, which could lead
    to one of the engine's control routes.
    """
    return URL(engine_url + request_target(path, raw_query), encoded=True)


def request_target(path: str, raw_query: str) -> str:
    """Return the part of `url` that follows the engine's address."""
    return f"{path}?{raw_query}" if raw_query else path


def forwarded_headers(headers: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Return those of a client's headers that the engine may see. Names must be in lower case."""
    return [
        (name, value)
        for name, value in headers
        if name not in _NOT_FORWARDED and not name.startswith(_OWN_PREFIX)
    ]


async def copy_body(
    response: aiohttp.ClientResponse, write: Callable[[bytes], Awaitable[None]]
) -> None:
    """Pass the rest of a response's body to `write`, each chunk as soon as it arrives.

    The next chunk is read only when `write` returns, so a slow client slows the engine down and
    does not fill the proxy's memory.
    """
    while chunk := await response.content.readany():
        await write(chunk)


def broken_stream_event(path: str) -> bytes:
    """Return the last event for a stream on `path` whose engine died before the end."""
    error = FmaError("engine_failed", "The engine ended in the middle of its response.")
    return asgi.error_event(error, path)
