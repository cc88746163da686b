"""Requests written byte for byte, since HTTP clients tidy up their paths."""

import asyncio

from yarl import URL

# Ways to write the path of an engine's control route. The gateway must pass none of them on.
CONTROL_SPELLINGS = [
    spelling.format(route)
    for route in ("sleep", "collective_rpc", "fma/gate/close")
    for spelling in (
        "/{}",
        "//{}",
        "/./{}",
        "/v1/../{}",
        "/v1/completions/../../{}",
        "/v1/completions/%2e%2e/%2E%2E/{}",
        "/v1/completions%2f..%2f..%2f{}",
        "/v1/completions/%252e%252e/%252e%252e/{}",
        "/v1/completions//../../../{}",
        "/v1/completions/..;/..;/{}",
        "/v1/completions\\..\\..\\{}",
        "/v1/completions%00/../../{}",
        "/v1/completions%3f/../../{}",
        "/v1/completions%20HTTP/1.1%0d%0a%0d%0aPOST%20/{}",
        "/{}?/v1/completions",
        "/{}#/v1/completions",
        "http://127.0.0.1/{}",
    )
]


async def raw_request(url, target, body, length=None):
    """Send a POST whose request line has `target` as it is. Return the reader and the writer."""
    url = URL(str(url))
    reader, writer = await asyncio.open_connection(url.host, url.port)
    head = f"POST {target} HTTP/1.1\r\nhost: {url.host}\r\ncontent-length: {length or len(body)}"
    writer.write(f"{head}\r\n\r\n".encode() + body)
    return reader, writer


async def raw_status(url, target):
    """Return the status of the response to a POST to `target`."""
    reader, writer = await raw_request(url, target, b'{"model": "a"}')
    try:
        return int((await reader.readline()).split()[1])
    finally:
        writer.close()
