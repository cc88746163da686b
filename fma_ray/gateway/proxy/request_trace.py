"""A trace collects the facts of one request while it is served, and ends as its record."""

import time
from collections.abc import Awaitable, Callable

from fma_ray import asgi
from fma_ray.errors import ClientLeftError, FmaError, http_status
from fma_ray.gateway import request_id
from fma_ray.gateway.keys.policy import Reservation
from fma_ray.gateway.proxy.usage_reader import UsageReader
from fma_ray.gateway.proxy.waits import Waits
from fma_ray.keys import ANONYMOUS, Principal
from fma_ray.protocol.request_metrics import RequestOutcome
from fma_ray.protocol.usage_report import UsageReport
from fma_ray.protocol.waits import WaitCause
from fma_ray.records.record import RequestRecord

CLIENT_LEFT = 499  # This is nginx's status for it.
# An unknown name can be as long as a body, so only this much of it is recorded.
_MAX_UNKNOWN_NAME_CHARS = 128
_NO_USAGE = UsageReport()
_OTHER_CAUSES = (WaitCause.UPLOAD.value, WaitCause.ADAPTER.value, WaitCause.ENGINE.value)


class RequestTrace:
    """What is known of a request so far. Until it is told otherwise, its client has left."""

    def __init__(self, principal: Principal, scope: asgi.Scope) -> None:
        self.principal = principal
        self.reservation: Reservation | None = None  # Of its key's tokens a minute.
        self.path: str = scope["path"]
        self.content_type = asgi.header(scope["headers"], b"content-type")
        self.name: str | None = None
        self.model: str | None = None
        self.engine: str | None = None  # The one that has the request, or had it last.
        self.usage: UsageReader | None = None  # It reads that engine's reports.
        self.is_stream = False
        self.waits = Waits()
        self.upload_s = 0.0
        self.first_token_s: float | None = None  # From its arrival.
        # If the client has left, this finds out the rest of what the record needs.
        self.follow_up: Callable[[], Awaitable[object]] | None = None
        self.status = CLIENT_LEFT
        self.outcome = RequestOutcome.CANCELLED
        self._error: str | None = None
        self._id = request_id.from_headers(scope["headers"])
        self._arrived = time.time()
        self._arrived_s = time.monotonic()

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._arrived_s

    def end(self, status: int, error: str | None = None) -> None:
        """Record the HTTP status that the request ends in, and the code of its error."""
        self.status, self._error = status, error
        if status < 400:
            self.outcome = RequestOutcome.OK
        elif error == "rate_limit_exceeded":
            self.outcome = RequestOutcome.RATE_LIMITED
        elif status == 429:
            self.outcome = RequestOutcome.QUEUE_FULL
        else:
            self.outcome = RequestOutcome.REJECTED if status < 500 else RequestOutcome.FAILED

    def fail(self, error: FmaError) -> None:
        if not isinstance(error, ClientLeftError):
            self.end(http_status(error), error.code)

    def to_record(self, total_s: float) -> RequestRecord:
        """Return the record of the request, which has taken `total_s`."""
        name, first_token_s = self.name, self.first_token_s
        usage = self.usage.report if self.usage else _NO_USAGE
        waits_ms = self._waits_ms(usage)
        return RequestRecord(
            id=self._id,
            time=self._arrived,
            key=self.principal.name,
            model=self.model,
            name=name[:_MAX_UNKNOWN_NAME_CHARS] if name and not self.model else name,
            route=self.path,
            stream=self.is_stream,
            status=self.status,
            outcome=self.outcome.value,
            error=self._error,
            start=self.waits.start.value if self.engine else None,
            engine=self.engine,
            wait_ms=sum(waits_ms.values()),
            waits_ms=waits_ms,
            waited_for=self.waits.longest_blocker(),
            paused_ms=usage.paused_ms,
            first_token_ms=None if first_token_s is None else round(first_token_s * 1000),
            total_ms=round(total_s * 1000),
            prompt_tokens=usage.prompt_tokens,
            completion_tokens=usage.completion_tokens,
        )

    def _waits_ms(self, usage: UsageReport) -> dict[str, int]:
        """Return the waits that x-fma-wait-ms has told the client of, and those that it lacks."""
        waits_ms = self.waits.by_cause_ms()
        others_ms = (round(self.upload_s * 1000), usage.adapter_ms, usage.queued_ms)
        if any(others_ms):
            for cause, ms in zip(_OTHER_CAUSES, others_ms, strict=True):
                if ms:
                    waits_ms[cause] = waits_ms.get(cause, 0) + ms
        return waits_ms


def refusal_record(scope: asgi.Scope, error: FmaError) -> RequestRecord:
    """Return the record of a request that was refused before it had a principal."""
    trace = RequestTrace(ANONYMOUS, scope)
    trace.fail(error)
    return trace.to_record(trace.elapsed_s)
