"""Counts each request's tokens and paused time, and reports them to the gateway.

The server counts the tokens in `current_request().usage`, before it sends them. The gate counts the
paused time. `protocol/usage_report.py` says how the reports travel.
"""

import time
from collections import OrderedDict
from collections.abc import Awaitable

from fma_ray import asgi
from fma_ray.protocol.usage_report import IN_STREAM, MARK, USAGE_HEADER, encode_report

_USAGE_HEADER = USAGE_HEADER.encode()
_ESCAPED_MARK = MARK + MARK
# A gateway asks as soon as its client has left, so this only has to cover a moment of full load.
_KEPT_METERS = 4096


class Stopwatch:
    """Adds up the time between each `start` and the next `stop`, or in `with` blocks."""

    _stopped_ms = 0
    _started_at_s: float | None = None

    def start(self) -> None:
        self._started_at_s = time.monotonic()

    def stop(self) -> None:
        self._stopped_ms, self._started_at_s = self.elapsed_ms(), None

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def elapsed_ms(self) -> int:
        if self._started_at_s is None:
            return self._stopped_ms
        return self._stopped_ms + round((time.monotonic() - self._started_at_s) * 1000)


class UsageMeter:
    """One request's tokens and times so far. A count is None until its server knows it."""

    def __init__(self) -> None:
        self.prompt_tokens: int | None = None
        self.completion_tokens: int | None = None
        self.queued_ms: int | None = None
        self.paused = Stopwatch()
        self.adapter_wait = Stopwatch()
        self.has_ended = False

    def add(self, prompt_tokens: int = 0, completion_tokens: int = 0) -> None:
        """Count more tokens, for a server that sees all of them. Both counts are then known."""
        self.prompt_tokens = (self.prompt_tokens or 0) + prompt_tokens
        self.completion_tokens = (self.completion_tokens or 0) + completion_tokens

    def end(self) -> None:
        self.paused.stop()
        self.has_ended = True

    def report(self) -> bytes:
        return encode_report(
            self.prompt_tokens,
            self.completion_tokens,
            self.paused.elapsed_ms(),
            self.adapter_wait.elapsed_ms(),
            self.queued_ms or 0,
        )


class ReportingResponse:
    """A wrapper for `send` that adds a meter's reports to a response."""

    def __init__(self, send: asgi.Send, meter: UsageMeter) -> None:
        self._send = send
        self._meter = meter
        self._is_stream = False

    def send(self, message: asgi.Message) -> Awaitable[None]:
        if self._is_stream:
            escaped = bytes(message.get("body", b"")).replace(MARK, _ESCAPED_MARK)
            message = {**message, "body": MARK.join((b"", self._meter.report(), escaped))}
        elif message["type"] == "http.response.start":
            headers = list(message.get("headers", ()))
            is_events = asgi.header(headers, b"content-type").startswith(asgi.EVENT_STREAM)
            self._is_stream = is_events and not asgi.header(headers, b"content-length")
            value = IN_STREAM if self._is_stream else self._meter.report()
            message = {**message, "headers": [(_USAGE_HEADER, value), *headers]}
        return self._send(message)


class MeterTable:
    """The meters of the requests in flight and of the latest that ended, for a gateway to look up.

    A meter is found by its request's id, together with the secret that the request had. So a
    gateway still finds it after a swap has changed the secret, and nobody else ever does.
    """

    def __init__(self) -> None:
        self._running: dict[tuple[bytes, bytes], UsageMeter] = {}
        self._ended = OrderedDict[tuple[bytes, bytes], UsageMeter]()

    def add(self, secret: bytes, request_id: bytes, meter: UsageMeter) -> None:
        self._running[secret, request_id] = meter

    def mark_ended(self, secret: bytes, request_id: bytes) -> None:
        if meter := self._running.pop((secret, request_id), None):
            self._ended[secret, request_id] = meter
            if len(self._ended) > _KEPT_METERS:
                self._ended.popitem(last=False)

    def find(self, secret: bytes, request_id: bytes) -> UsageMeter | None:
        return self._running.get((secret, request_id)) or self._ended.get((secret, request_id))
