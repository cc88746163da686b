"""The requests that a gate has admitted, which it counts, pauses and resumes together."""

import asyncio
import time
from collections.abc import Callable, Iterator

from fma_ray.engines.gate.pausing import Pauser
from fma_ray.engines.gate.request import GatedRequest
from fma_ray.engines.in_flight_record import InFlightWriter
from fma_ray.errors import FmaError
from fma_ray.tasks import until


class InFlightRequests:
    """One engine's requests in flight, oldest first."""

    def __init__(self, pauser: Pauser | None) -> None:
        self.is_paused = False
        self.resume_s = 0.0  # How long the requests took to advance after the last resume.
        self.version = 0  # It rises with each change that `GateCounts` shows.
        self.resume_version = 0  # The version at which `resume_s` was measured.
        self.completed = 0  # How many have ever ended without the gate's doing.
        self._pauser = pauser
        self._requests: dict[GatedRequest, None] = {}
        self._resuming: set[GatedRequest] = set()  # Those that must advance before the next pause.
        self._resumed_at_s = 0.0
        self._record = InFlightWriter.from_env()
        self._changed = asyncio.Event()

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[GatedRequest]:
        return iter(self._requests)

    @property
    def pausable(self) -> int:
        return sum(request.is_pausable for request in self) if self._pauser else 0

    def add(self, request: GatedRequest) -> None:
        self._requests[request] = None
        self._record_change()

    def remove(self, request: GatedRequest) -> None:
        del self._requests[request]
        request.response.drop_comment()
        request.usage.end()
        self.completed += request.error is None
        self._record_change()
        self._stop_waiting_for(request)

    def on_request_change(self, request: GatedRequest) -> None:
        self.version += 1
        self._changed.set()
        if not request.must_advance:
            self._stop_waiting_for(request)

    async def pause(self) -> None:
        """Pause all of the requests, or none if one of them cannot be paused."""
        if self.is_paused or not self or self.pausable < len(self):
            return
        assert self._pauser is not None
        await self._pauser.pause()
        self.is_paused = True
        for request in self:
            request.mark_paused()
            request.response.keep_alive(at_once=True)
        self._record_change()

    async def resume(self) -> None:
        """Resume the requests, if they are paused."""
        if not self.is_paused:
            return
        assert self._pauser is not None
        self.is_paused = False
        for request in self:
            request.mark_resumed()
        self._resuming = {request for request in self if request.must_advance}
        self._resumed_at_s = time.monotonic()
        self._record_change()
        await self._pauser.resume()

    def forget_resume(self) -> None:
        """Reset `resume_s`, which describes only the engine's last wake."""
        if self.resume_s:
            self.resume_s = 0.0
            self._record_change()

    async def cut_off(self, error: FmaError) -> int:
        """End every request with `error`, wait until they are gone, and return their number."""
        count = len(self)
        for request in self:
            request.end(error)
        await self.wait_until(lambda: not self)
        return count

    async def wait_until(
        self, condition: Callable[[], bool], timeout_s: float | None = None
    ) -> None:
        """Return once `condition` holds, or the time is up. Each change and `notify` test it."""
        await until(self._changed, condition, timeout_s)

    def notify(self) -> None:
        self._changed.set()

    def _stop_waiting_for(self, request: GatedRequest) -> None:
        if request in self._resuming:
            self._resuming.remove(request)
            if not self._resuming:
                self.resume_s = time.monotonic() - self._resumed_at_s
                self.resume_version = self.version

    def _record_change(self) -> None:
        self.version += 1
        self._changed.set()
        # A paused request does not run, so it cannot be the cause of a crash.
        if self._requests and not self.is_paused:
            self._record.write(len(self._requests), next(reversed(self._requests)).id)
        else:
            self._record.write(0, b"")
