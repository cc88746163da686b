"""One inference request, as the gate knows it from its admission to its end."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fma_ray import asgi
from fma_ray.engines.gate.pausing import RequestProgress
from fma_ray.engines.gate.response import TrackedResponse
from fma_ray.engines.gate.usage import ReportingResponse
from fma_ray.errors import FmaError


class GatedRequest(RequestProgress):
    """A request's response, its progress, and the means to end it.

    It calls `on_change` whenever its server may have changed `is_pausable` or `is_refusable`.
    """

    def __init__(
        self,
        request_id: bytes,
        send: asgi.Send,
        on_change: Callable[["GatedRequest"], None],
        *,
        reports_usage: bool = False,
    ) -> None:
        super().__init__()
        if reports_usage:
            send = ReportingResponse(send, self.usage).send
        self.id = request_id
        self.response = TrackedResponse(send, self._record_sent)
        self.deadline = asyncio.timeout(None)  # The request runs under it, and `end` expires it.
        self.error: FmaError | None = None  # Why the gate has ended it.
        self.reports_progress = False  # Whether its server has called `allow_pause`.
        self.is_refusable = False
        self.was_paused = False
        self.must_advance = False  # It has been resumed, and may not be paused before it advances.
        self.has_advanced = False  # Since it was last resumed, or the model got its latest prompt.
        # The watcher changes these three at each of its ticks, and progress changes them back.
        self.has_just_advanced = False
        self.silent_s = 0.0
        self.unread_s = 0.0
        self._is_pause_forbidden = False
        self._on_change = on_change

    @property
    def is_pausable(self) -> bool:
        return self.reports_progress and not (self.must_advance or self._is_pause_forbidden)

    def allow_pause(self) -> None:
        self.has_advanced = False
        if not self.reports_progress:
            self.reports_progress = True
            self._on_change(self)

    def forbid_pause(self) -> None:
        self._is_pause_forbidden = True
        self._on_change(self)

    def advance(self) -> None:
        self.has_advanced = self.has_just_advanced = True
        self.silent_s = 0.0
        self._allow_next_pause()

    def mark_queued(self) -> None:
        self._allow_next_pause()

    @contextmanager
    def refusable(self) -> Iterator[None]:
        self.is_refusable = True
        try:
            self._on_change(self)
            yield
        finally:
            self.is_refusable = False

    def mark_paused(self) -> None:
        self.was_paused = True
        self.usage.paused.start()

    def mark_resumed(self) -> None:
        self.usage.paused.stop()
        self.has_advanced = False
        # A request that waits for its client may have all of its tokens, and never advance again.
        self.must_advance = not self.response.is_blocked

    def end(self, error: FmaError) -> None:
        """Cancel the request, and have its client told why. Only the first call counts."""
        if self.error is None:
            self.error = error
            self.deadline.reschedule(0)

    def _allow_next_pause(self) -> None:
        if self.must_advance:
            self.must_advance = False
            self._on_change(self)

    def _record_sent(self) -> None:
        self.unread_s = 0.0
        if not self.reports_progress:
            self.advance()
