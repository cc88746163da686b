"""Records and batches for the tests of the request log."""

import json
import time

import msgspec

from fma_ray.config.schema import RequestLog
from fma_ray.records.log_api import RecordBatch, RequestQuery
from fma_ray.records.record import RequestRecord
from fma_ray.state.request_log.store import FileLogStore


def record(id="r", **fields):
    """Return the record of a request that has just succeeded, unless `fields` say otherwise."""
    defaults = {
        "time": time.time(),
        "key": "alice",
        "model": "a",
        "route": "/v1/completions",
        "status": 200,
        "outcome": "ok",
        "start": "awake",
        "total_ms": 5,
        "prompt_tokens": 3,
        "completion_tokens": 7,
    }
    return RequestRecord(id=str(id), **defaults | fields)


def batch(records, number=1, sender="gateway"):
    lines = b"\n".join(map(msgspec.json.encode, records))
    return RecordBatch(sender=sender, number=number, records=lines)


def open_store(directory, **settings):
    return FileLogStore(directory, RequestLog(**settings))


async def maintain(store):
    """Export and prune until nothing is due."""
    while await store.maintain():
        pass


async def ids(log, **query):
    """Return the ids of the records that a store or a service finds."""
    page = await log.requests(RequestQuery(**{"limit": 10**6} | query))
    return [each.id for each in page.requests]


def json_lines(directory):
    """Return the objects in the files of JSON lines, oldest first."""
    paths = sorted(directory.glob("requests.jsonl*"), reverse=True)
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]
