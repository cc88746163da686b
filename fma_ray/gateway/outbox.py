"""The outbox holds a gateway's request records until the request log has committed them.

Adding a record only encodes it. A background task delivers the records once a second, and sooner
when the controller asks for a flush, which it does before a query and before it stops.
"""

import asyncio
import logging
import secrets
from contextlib import suppress

import msgspec

from fma_ray.errors import FmaError
from fma_ray.records.log_api import Counts, Increment, RecordBatch, RequestLogApi, UsageGroup
from fma_ray.records.record import RequestRecord

logger = logging.getLogger(__name__)

DELIVERY_INTERVAL_S = 1.0
MAX_RECORDS = 100_000  # They take about 40 MiB.
_BATCH_RECORDS = 5000
_CLOSE_TIMEOUT_S = 10.0

_encode = msgspec.json.Encoder().encode


class Outbox:
    """Delivers each record to the log exactly once, for as long as this process lives.

    While the log cannot be reached or written, it holds up to `max_records`. A record beyond those
    is dropped, but still counts in the totals. Without a `log`, it keeps nothing.
    """

    def __init__(self, log: RequestLogApi | None, max_records: int = MAX_RECORDS) -> None:
        self._log = log
        self._max_records = max_records
        self._sender = secrets.token_hex(8)
        self._lines: list[bytes] = []
        self._dropped: dict[tuple[UsageGroup, str | None], Increment] = {}
        self._dropped_count = 0
        self._batches_made = 0
        self._unacknowledged: RecordBatch | None = None
        self._delivering = asyncio.Lock()

    def add(self, record: RequestRecord) -> None:
        """Take the record of a request that has ended."""
        if self._log is None:
            return
        if len(self._lines) < self._max_records:
            self._lines.append(_encode(record))
        else:
            self._drop(record)

    async def run(self) -> None:
        """Deliver records until cancelled, or until the controller says that the log is off."""
        await asyncio.gather(self._flush_periodically(), self._flush_on_demand())

    async def flush(self, timeout_s: float | None = None) -> None:
        """Deliver the records that are here now. If that fails, they stay for the next attempt."""
        with suppress(FmaError, TimeoutError):
            async with asyncio.timeout(timeout_s), self._delivering:
                await self._deliver()
                # Records that come meanwhile are left, or a busy gateway would never finish.
                for _ in range(0, len(self._lines), _BATCH_RECORDS):
                    self._unacknowledged = self._take_batch()
                    await self._deliver()

    async def close(self) -> None:
        """Deliver what is left, after `run` has been cancelled."""
        with suppress(FmaError, TimeoutError):
            async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                await self.flush()
                if self._log is not None:
                    await self._log.forget(self._sender)
        if self._unacknowledged:
            logger.error("The gateway is stopping with records that the request log has not taken.")

    async def _flush_periodically(self) -> None:
        while self._log is not None:
            await asyncio.sleep(DELIVERY_INTERVAL_S)
            await self.flush()

    async def _flush_on_demand(self) -> None:
        done = 0
        while self._log is not None:
            try:
                wanted = await self._log.next_flush(self._sender, done)
            except FmaError:
                await asyncio.sleep(DELIVERY_INTERVAL_S)
                continue
            if wanted is None:
                self._log = self._unacknowledged = None
                self._lines.clear()
            elif wanted != done:
                await self.flush()
                done = wanted

    async def _deliver(self) -> None:
        if self._unacknowledged and self._log is not None:
            await self._log.deliver(self._unacknowledged)
            self._unacknowledged = None

    def _take_batch(self) -> RecordBatch:
        self._batches_made += 1
        batch = RecordBatch(
            sender=self._sender,
            number=self._batches_made,
            records=b"\n".join(self._lines[:_BATCH_RECORDS]),
            increments=list(self._dropped.values()),
            dropped=self._dropped_count,
        )
        del self._lines[:_BATCH_RECORDS]
        self._dropped.clear()
        self._dropped_count = 0
        return batch

    def _drop(self, record: RequestRecord) -> None:
        """Keep only the record's usage. That takes one entry for each key and each model."""
        self._dropped_count += 1
        for group, name in (UsageGroup.KEY, record.key), (UsageGroup.MODEL, record.model):
            empty = Increment(group=group, name=name, time=record.time, counts=Counts())
            self._dropped.setdefault((group, name), empty).counts.add(record)
