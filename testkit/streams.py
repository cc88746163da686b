"""This module reads a stream from the instant engine in the background, while a test goes on."""

import asyncio
import json
from contextlib import asynccontextmanager

import httpx

from fma_ray.protocol.engine_http import SECRET_HEADER
from testkit.stack import eventually


class BackgroundStream:
    """What has arrived so far of one response with server-sent events."""

    def __init__(self, response):
        self.events = []
        self.comments = 0
        self._has_had_done = False
        self._reading = asyncio.create_task(self._read(response))

    async def wait_for_events(self, count):
        async def have_arrived():
            return len(self.events) >= count

        await eventually(have_arrived)

    async def end(self):
        """Wait for the end, and return the code of its error event, or "whole" or "broken"."""
        await asyncio.wait_for(self._reading, 60)
        if error := self.events[-1].get("error"):
            return error["code"]
        return "whole" if self._has_had_done else "broken"

    async def close(self):
        self._reading.cancel()
        await asyncio.wait([self._reading])

    async def _read(self, response):
        async for line in response.aiter_lines():
            if line == "data: [DONE]":
                self._has_had_done = True
            elif line.startswith("data: "):
                self.events.append(json.loads(line.removeprefix("data: ")))
            elif line.startswith(":"):
                self.comments += 1


def engine_client(route):
    """Return an HTTP client that calls an engine directly, as a gateway does."""
    headers = {SECRET_HEADER: route.secret}
    return httpx.AsyncClient(base_url=route.url, headers=headers, timeout=60, verify=False)


@asynccontextmanager
async def open_stream(http, model, **fields):
    """Begin a stream, and yield it after its first event. The client leaves when the block ends."""
    body = {"model": model, "stream": True, **fields}
    async with http.stream("POST", "/v1/completions", json=body) as response:
        stream = BackgroundStream(response)
        try:
            await stream.wait_for_events(1)
            yield stream
        finally:
            await stream.close()
