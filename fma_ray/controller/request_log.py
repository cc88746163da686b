"""The controller's side of the request log, between the gateways and the log's files.

It holds no records: a gateway's batch is acknowledged only when the store has committed it, so a
controller may be killed at any moment.
"""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from fma_ray.errors import FmaError
from fma_ray.records.log_api import (
    Counts,
    Increment,
    LogStore,
    RecordBatch,
    RequestLogApi,
    RequestPage,
    RequestQuery,
    UsageGroup,
)
from fma_ray.records.record import UsageTotal
from fma_ray.tasks import Version, until
from fma_ray.units import plural

logger = logging.getLogger(__name__)

GPU_TIME_INTERVAL_S = 10.0
_LONG_POLL_S = 30.0
_QUERY_FLUSH_TIMEOUT_S = 1.0
_CLOSE_TIMEOUT_S = 5.0
_SLOW_STORE_S = 15.0
_GIVEN_UP_S = 3 * GPU_TIME_INTERVAL_S  # A living caller repeats a failed call sooner than this.
_DROP_NOTE_S = 3600.0

_OFF = "The request log is off. Set request_log.enabled to true, and restart the server."
_SLOW = f"The request log's disk or node has not answered for over {_SLOW_STORE_S:.0f} s."
_WAITING = "Inference goes on, and the gateways hold their records meanwhile."
_INCOMPLETE = "The answer would lack the records that the gateways hold until it can be written."


class RequestLogService(RequestLogApi):
    """The controller's RequestLogApi. Without a `store`, the log is off.

    `take_gpu_seconds` returns the GPU-seconds that each model has used since it was last called.
    """

    def __init__(
        self, store: LogStore | None, take_gpu_seconds: Callable[[], Mapping[str, float]]
    ) -> None:
        self._store = store
        self._take_gpu_seconds = take_gpu_seconds
        self._gpu_batch = RecordBatch(sender=secrets.token_hex(8), number=1)
        self._writing_gpu_time = asyncio.Lock()
        self._is_closed = False
        self._written = asyncio.Event()
        # Flushes are numbered from the clock, so that those of an earlier controller are lower.
        self._flush = Version(time.time_ns())
        self._flushes_done: dict[str, int] = {}  # By gateway.
        # When a gateway was found not to be asking for flushes. Only a stop waits for these.
        self._absent_since_s: dict[str, float] = {}
        self._gateway_flushed = asyncio.Event()
        self._write_problem = _Problem()
        self._maintenance_problem = _Problem()
        # The records that this controller has committed, and those that gateways have dropped.
        self.written = 0
        self.dropped = 0
        self._dropped_at_s = 0.0

    @property
    def is_failing(self) -> bool:
        """Whether the log, or its JSON lines, could not be written at the last attempt."""
        return bool(self._write_problem.text or self._maintenance_problem.text)

    @property
    def notes(self) -> list[str]:
        """What the status says about the log."""
        notes = []
        if self._write_problem.text:
            notes.append(f"{self._write_problem.text} {_WAITING}")
        elif self._maintenance_problem.text:
            notes.append(self._maintenance_problem.text)
        if self.dropped and time.monotonic() < self._dropped_at_s + _DROP_NOTE_S:
            notes.append(
                f"The request log lacks the rows of {plural(self.dropped, 'request')}, which a "
                "gateway could not hold any longer. The totals of `fma usage` include them."
            )
        return notes

    async def deliver(self, batch: RecordBatch) -> None:
        """Return once the batch is committed, or raise FmaError if it has to be sent again."""
        if self._store is None:
            return
        if batch.records and batch.sender not in self._flushes_done:
            self._absent_since_s[batch.sender] = time.monotonic()
        with self._write_problem.watch(batch.sender):
            written = await self._store.write(batch)
        self.written += written
        self._written.set()
        if written and batch.dropped:  # A repeat writes nothing.
            self.dropped += batch.dropped
            self._dropped_at_s = time.monotonic()

    async def next_flush(self, sender: str, done: int) -> int | None:
        """Note that a gateway has done flush number `done`, and wait until another is wanted.

        Return the number of the latest flush, or None if the log is off.
        """
        if self._store is None:
            return None
        if self._is_closed:
            raise FmaError("unavailable", "This controller has stopped.")
        self._flushes_done[sender] = done
        self._gateway_flushed.set()
        await self._flush.wait_changed(done, _LONG_POLL_S)
        return self._flush.current

    async def forget(self, sender: str) -> None:
        """Wait for no more flushes from a gateway that is stopping."""
        self._flushes_done.pop(sender, None)
        self._absent_since_s.pop(sender, None)
        self._gateway_flushed.set()

    async def requests(self, query: RequestQuery) -> RequestPage:
        """Return the records that match, among those of all requests that have ended."""
        store = self._require_store()
        await self._flush_gateways(_QUERY_FLUSH_TIMEOUT_S)
        page = await store.requests(query)
        if query.id is not None and not page.requests:
            self._require_complete()
        return page

    async def usage(self, group: UsageGroup, since_s: float | None) -> list[UsageTotal]:
        """Return the totals of the last `since_s` seconds, or of all time."""
        store = self._require_store()
        await self._flush_gateways(_QUERY_FLUSH_TIMEOUT_S)
        if group is UsageGroup.MODEL or self._gpu_batch.increments:
            await self.write_gpu_time()
        self._require_complete()
        return await store.usage(group, since_s)

    async def run(self) -> None:
        """Write GPU time and maintain the log's files, until cancelled."""
        if self._store is not None:
            await asyncio.gather(self._write_gpu_time_periodically(), self._maintain(self._store))

    async def flush(self) -> None:
        """Write all that the gateways and this controller hold, before the server stops."""
        for sender, since_s in self._absent_since_s.items():
            if time.monotonic() < since_s + _CLOSE_TIMEOUT_S:  # It may only be slow.
                self._flushes_done.setdefault(sender, 0)
        await self._flush_gateways(_CLOSE_TIMEOUT_S)
        self._absent_since_s.clear()
        with suppress(TimeoutError):
            await asyncio.wait_for(self.write_gpu_time(), _CLOSE_TIMEOUT_S)

    async def close(self) -> None:
        """Close the log's files, so that another controller can open them."""
        self._is_closed = True
        self._flush.increment()  # This ends the long polls.
        if self._store is not None:
            with suppress(FmaError, TimeoutError):
                await asyncio.wait_for(self._store.close(), _CLOSE_TIMEOUT_S)

    def _require_store(self) -> LogStore:
        if self._store is None:
            raise FmaError("not_found", _OFF)
        return self._store

    def _require_complete(self) -> None:
        """Refuse an answer that would be wrong, because the log can be read but not written."""
        if problem := self._write_problem.text:
            raise FmaError("unavailable", f"{problem} {_INCOMPLETE}")

    async def _flush_gateways(self, timeout_s: float) -> None:
        """Have every gateway deliver its records. One that does not is absent until it calls."""
        wanted = self._flush.increment()

        def late() -> list[str]:
            return [sender for sender, done in self._flushes_done.items() if done < wanted]

        await until(self._gateway_flushed, lambda: not late(), timeout_s)
        for sender in late():
            del self._flushes_done[sender]
            self._absent_since_s[sender] = time.monotonic()

    async def _write_gpu_time_periodically(self) -> None:
        while True:
            await asyncio.sleep(GPU_TIME_INTERVAL_S)
            await self.write_gpu_time()

    async def write_gpu_time(self) -> None:
        """Add the GPU time since the last write to the totals, or keep it for the next attempt."""
        async with self._writing_gpu_time:
            with suppress(FmaError):
                await self._deliver_gpu_batch()  # One that failed is repeated unchanged.
                self._gpu_batch.increments = _gpu_increments(self._take_gpu_seconds())
                await self._deliver_gpu_batch()

    async def _deliver_gpu_batch(self) -> None:
        batch = self._gpu_batch
        if batch.increments:
            await self.deliver(batch)
            self._gpu_batch = RecordBatch(sender=batch.sender, number=batch.number + 1)

    async def _maintain(self, store: LogStore) -> None:
        """Export and prune after each write, and now and then while there is none."""
        while True:
            self._written.clear()
            with suppress(FmaError), self._maintenance_problem.watch():
                if await store.maintain():
                    continue
            await until(self._written, self._written.is_set, GPU_TIME_INTERVAL_S)


class _Problem:
    """Why calls of one kind to the store are failing.

    It is kept for each caller, because a disk that is nearly full takes small batches only.
    """

    def __init__(self) -> None:
        self._by_caller: dict[str, tuple[str, float]] = {}  # A text, and when it expires.

    @property
    def text(self) -> str:
        """The reason, or else empty text."""
        now_s = time.monotonic()
        return next((text for text, until_s in self._by_caller.values() if now_s < until_s), "")

    @contextmanager
    def watch(self, caller: str = "") -> Iterator[None]:
        """Set the text from how the block ends, and also while it takes too long."""
        loop = asyncio.get_running_loop()
        timer = loop.call_later(_SLOW_STORE_S, self._set, caller, _SLOW, math.inf)
        try:
            yield
        except FmaError as error:
            self._set(caller, error.message, _GIVEN_UP_S)
            raise
        else:
            self._by_caller.pop(caller, None)
        finally:
            timer.cancel()

    def _set(self, caller: str, text: str, lasts_s: float) -> None:
        if not self.text:
            logger.warning("%s", text)
        self._by_caller[caller] = text, time.monotonic() + lasts_s


def _gpu_increments(seconds_by_model: Mapping[str, float]) -> list[Increment]:
    now = time.time()
    return [
        Increment(group=UsageGroup.MODEL, name=model, time=now, counts=Counts(gpu_ms=gpu_ms))
        for model, seconds in seconds_by_model.items()
        if (gpu_ms := round(seconds * 1000))
    ]
