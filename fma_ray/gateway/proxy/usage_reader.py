"""The usage reader takes a request's tokens and paused time from what its engine's gate reports.

It parses no answer. `protocol/usage_report.py` says how the reports travel.
"""

from collections.abc import Mapping
from contextlib import suppress

import aiohttp

from fma_ray import engine_proxy
from fma_ray.protocol.engine_http import REQUEST_HEADER, SECRET_HEADER
from fma_ray.protocol.routing import Route
from fma_ray.protocol.usage_report import (
    IN_STREAM,
    MARK,
    USAGE_HEADER,
    USAGE_PATH,
    UsageReport,
    decode_report,
)

# Only a request with this header gets reports. Its response must then go through a `UsageReader`.
ASK_FOR_USAGE = (USAGE_HEADER, "1")

_USAGE_HEADER = USAGE_HEADER.encode()
_LOOK_UP_TIMEOUT = aiohttp.ClientTimeout(total=5)  # Longer than the gate holds a look-up.
_NOTHING_KNOWN = UsageReport()


class UsageReader:
    """Reads the reports on one attempt to send a request to an engine."""

    __slots__ = ("_cut_report", "_is_in_stream", "_latest", "_request_id", "_route")

    def __init__(self, route: Route, request_id: str) -> None:
        self._route = route
        self._request_id = request_id  # The value of the request's REQUEST_HEADER.
        self._is_in_stream = False
        self._latest = b""
        self._cut_report = b""  # The start of a report whose end is in the next chunk.

    @property
    def report(self) -> UsageReport:
        """The latest report. If the engine died in a stream, it is that of the last chunk."""
        return decode_report(self._latest) if self._latest else _NOTHING_KNOWN

    def read_headers(self, headers: Mapping[bytes, bytes]) -> None:
        """Take the report of a plain response, or learn that the stream has the reports."""
        value = headers.get(_USAGE_HEADER, b"")
        if value == IN_STREAM:
            self._is_in_stream = True
        else:
            self._latest = value

    def filter(self, chunk: bytes) -> bytes:
        """Take the reports out of a stream's next chunk, and return the rest. That may be empty."""
        if not self._is_in_stream:
            return chunk
        # The parts are the engine's bytes and the reports, in turn.
        parts = (self._cut_report + chunk).split(MARK)
        if len(parts) == 3 and parts[1]:  # This is the usual case, so it skips the loop.
            self._cut_report, self._latest = b"", parts[1]
            return parts[0] + parts[2]
        self._cut_report = b"" if len(parts) % 2 else MARK + parts.pop()
        for index in range(1, len(parts), 2):
            if parts[index]:
                self._latest, parts[index] = parts[index], b""
            else:
                parts[index] = MARK
        return b"".join(parts)

    async def look_up(self, session: aiohttp.ClientSession) -> UsageReport:
        """Ask the gate what a request had used when its client left, and return the report.

        Call this once the request's connection to the engine is closed. If the engine is gone or
        does not answer, the latest report stands.
        """
        url = engine_proxy.url(self._route.url, USAGE_PATH, "")
        headers = {SECRET_HEADER: self._route.secret, REQUEST_HEADER: self._request_id}
        with suppress(aiohttp.ClientError, TimeoutError):
            async with session.get(url, headers=headers, timeout=_LOOK_UP_TIMEOUT) as response:
                await response.read()
                if report := response.headers.get(USAGE_HEADER):
                    self._latest = report.encode()
        return self.report
