"""How request records travel to the request log, and how the log is queried.

A sender numbers its batches, and repeats each one until it is acknowledged. The log commits a batch
together with its number, so it recognizes a repeat even after a restart.
"""

from enum import StrEnum, auto
from typing import Protocol

import msgspec

from fma_ray.protocol.request_metrics import RequestOutcome
from fma_ray.records.record import RequestRecord, UsageTotal

DEFAULT_LIMIT = 100
MAX_LIMIT = 1000

_NOT_FAILED = (RequestOutcome.OK, RequestOutcome.CANCELLED)


class UsageGroup(StrEnum):
    """What usage is added up by."""

    KEY = auto()
    MODEL = auto()


class Counts(msgspec.Struct, kw_only=True):
    """The sums that the log keeps for each key and each model."""

    requests: int = 0
    failed: int = 0
    uncounted: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    # How many requests are in each of those two sums, which tells "none" from "not known".
    prompts_counted: int = 0
    completions_counted: int = 0
    gpu_ms: int = 0

    def add(self, record: RequestRecord) -> None:
        self.requests += 1
        self.failed += record.outcome not in _NOT_FAILED
        if record.prompt_tokens is not None:
            self.prompt_tokens += record.prompt_tokens
            self.prompts_counted += 1
        if record.completion_tokens is not None:
            self.completion_tokens += record.completion_tokens
            self.completions_counted += 1
        if record.start and record.prompt_tokens is None and record.completion_tokens is None:
            self.uncounted += 1


class Increment(msgspec.Struct, kw_only=True):
    """An addition to the total of one key or model."""

    group: UsageGroup
    name: str | None
    time: float  # Unix time.
    counts: Counts


class RecordBatch(msgspec.Struct, kw_only=True):
    """What one sender has for the log."""

    sender: str  # An id that no other process has had.
    number: int  # 1 for the sender's first batch, and so on.
    records: bytes = b""  # A line of JSON for each RequestRecord.
    increments: list[Increment] = []  # The usage that is not in `records`.
    dropped: int = 0  # The records that are only in `increments`, because the outbox was full.


class RequestQuery(msgspec.Struct, kw_only=True):
    """Which records to return. A filter that is None matches every record."""

    id: str | None = None
    key: str | None = None
    model: str | None = None
    name: str | None = None
    after: int | None = None  # A cursor. Without one, the newest records are returned.
    limit: int = DEFAULT_LIMIT


class RequestPage(msgspec.Struct, kw_only=True):
    """The answer to a RequestQuery."""

    requests: list[RequestRecord]  # In the order in which they were recorded.
    cursor: str  # The `after` that gives the records which follow.


class RequestLogApi(Protocol):
    """The calls that a gateway makes to the controller about the request log."""

    async def deliver(self, batch: RecordBatch) -> None: ...
    async def next_flush(self, sender: str, done: int) -> int | None: ...
    async def forget(self, sender: str) -> None: ...
    async def requests(self, query: RequestQuery) -> RequestPage: ...
    async def usage(self, group: UsageGroup, since_s: float | None) -> list[UsageTotal]: ...


class LogStore(Protocol):
    """The log's files, as the controller sees them. They may be on another node."""

    async def write(self, batch: RecordBatch) -> int: ...
    async def maintain(self) -> bool: ...
    async def requests(self, query: RequestQuery) -> RequestPage: ...
    async def usage(self, group: UsageGroup, since_s: float | None) -> list[UsageTotal]: ...
    async def close(self) -> None: ...
