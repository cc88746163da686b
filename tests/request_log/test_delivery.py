"""Records travel from outboxes through the controller's service to real files, past faults."""

import asyncio
import resource
from contextlib import contextmanager

import pytest

from fma_ray.controller.request_log import RequestLogService
from fma_ray.errors import FmaError, UnreachableError
from fma_ray.gateway.outbox import Outbox
from fma_ray.records.log_api import RequestQuery, UsageGroup
from fma_ray.tasks import Tasks
from testkit.stack import eventually
from tests.request_log.records import ids, json_lines, open_store, record


class Link:
    """A gateway's calls to whichever service is running. They can lose their answers."""

    def __init__(self, service):
        self.service = service
        self.loses_answers = False
        self.pollers = set()

    async def deliver(self, batch):
        await self.service.deliver(batch)
        if self.loses_answers:
            raise UnreachableError("The controller is down.")

    async def next_flush(self, sender, done):
        self.pollers.add(sender)
        return await self.service.next_flush(sender, done)

    async def forget(self, sender):
        await self.service.forget(sender)


@pytest.fixture
async def link(tmp_path):
    link = Link(RequestLogService(open_store(tmp_path), dict))
    yield link
    await link.service.close()


@pytest.fixture
async def tasks():
    running = Tasks()
    yield running
    await running.cancel()


@contextmanager
def no_file_may_grow_past(size_bytes):
    """Make writes fail in this process as on a full disk. Python ignores SIGXFSZ."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


async def start_outboxes(link, tasks, count):
    outboxes = [Outbox(link) for _ in range(count)]
    running = [tasks.spawn(outbox.run()) for outbox in outboxes]

    async def all_poll():
        return len(link.pollers) == count

    await eventually(all_poll)
    return outboxes, running


async def test_a_batch_whose_answer_was_lost_counts_once_under_the_next_controller(link, tmp_path):
    outbox = Outbox(link)
    outbox.add(record(1))
    link.loses_answers = True
    await outbox.flush()
    outbox.add(record(2))
    await outbox.flush()
    assert await ids(link.service) == ["1"]

    link.service = RequestLogService(open_store(tmp_path), dict)
    link.loses_answers = False
    await outbox.close()
    assert await ids(link.service) == ["1", "2"]
    assert link.service.written == 1


async def test_a_query_sees_what_every_gateway_holds(link, tasks):
    outboxes, _ = await start_outboxes(link, tasks, 3)
    for round in range(1, 4):
        for outbox in outboxes:
            outbox.add(record())
        [total] = await link.service.usage(UsageGroup.KEY, None)
        assert total.requests == 3 * round


async def test_a_dead_gateway_does_not_stop_queries(link, tasks, monkeypatch):
    async def query():
        return await ids(link.service)

    monkeypatch.setattr("fma_ray.controller.request_log._QUERY_FLUSH_TIMEOUT_S", 0.2)
    [_, alive], [dead, _] = await start_outboxes(link, tasks, 2)
    dead.cancel()
    alive.add(record(1))
    assert await eventually(query) == ["1"]


async def test_a_stopping_controller_does_not_wait_for_a_gateway_that_has_stopped(
    link, tasks, monkeypatch
):
    monkeypatch.setattr("fma_ray.controller.request_log._CLOSE_TIMEOUT_S", 3600)
    [outbox], [running] = await start_outboxes(link, tasks, 1)
    running.cancel()
    outbox.add(record(1))
    await outbox.close()
    await asyncio.wait_for(link.service.flush(), 30)
    assert await ids(link.service) == ["1"]


@pytest.mark.parametrize("missed_a_flush", [False, True])
async def test_a_stopping_controller_waits_for_a_gateway_that_is_slow_to_call(
    link, tasks, monkeypatch, missed_a_flush
):
    monkeypatch.setattr("fma_ray.controller.request_log._QUERY_FLUSH_TIMEOUT_S", 0)
    monkeypatch.setattr("fma_ray.controller.request_log._CLOSE_TIMEOUT_S", 3600)
    outbox = Outbox(link)
    if missed_a_flush:
        await link.next_flush(outbox._sender, 0)
        await ids(link.service)
    else:
        outbox.add(record("first"))
        await outbox.flush()
    outbox.add(record("last"))
    stopping = tasks.spawn(link.service.flush())
    tasks.spawn(outbox.run())
    await asyncio.wait_for(stopping, 30)
    assert link.service.written == (1 if missed_a_flush else 2)


async def test_records_arrive_without_a_query(link, tasks, tmp_path):
    tasks.spawn(link.service.run())
    [outbox], _ = await start_outboxes(link, tasks, 1)
    outbox.add(record(1))

    async def shipped():
        return json_lines(tmp_path)

    assert [line["id"] for line in await eventually(shipped)] == ["1"]


async def test_a_full_disk_is_shown_and_costs_only_the_rows_beyond_the_outbox(link):
    outbox, service = Outbox(link, max_records=3000), link.service
    outbox.add(record("before"))
    await outbox.flush()

    with no_file_may_grow_past(200_000):
        for index in range(8000):
            outbox.add(record(index))
            if index % 2000 == 1999:
                await outbox.flush()
        notes, found = service.notes, await ids(service)
        for query in service.usage(UsageGroup.KEY, None), service.requests(RequestQuery(id="1")):
            with pytest.raises(FmaError, match="would lack the records that the gateways hold"):
                await query
    assert found == ["before"]
    [note] = notes
    assert "requests.db cannot be used" in note
    assert "Inference goes on" in note

    await outbox.flush()
    assert await ids(service) == ["before", *map(str, range(5000))]
    for group in UsageGroup:
        [total] = await service.usage(group, 3600)
        assert (total.requests, total.completion_tokens) == (8001, 7 * 8001)
    [note] = service.notes
    assert "lacks the rows of 3000 requests" in note


async def test_the_log_is_failing_for_as_long_as_some_gateway_tries_in_vain(link, monkeypatch):
    large, small = Outbox(link), Outbox(link)
    for index in range(5000):
        large.add(record(index))
    small.add(record("small"))
    with no_file_may_grow_past(200_000):
        await large.flush()
        await small.flush()
        assert await ids(link.service) == ["small"]
        assert link.service.is_failing

        monkeypatch.setattr("fma_ray.controller.request_log._GIVEN_UP_S", 0)
        await large.flush()  # This is its last attempt.
    assert not link.service.is_failing


async def test_gpu_time_waits_for_a_log_that_is_failing_and_counts_once(tmp_path):
    (tmp_path / "requests.db").write_bytes(b"not a database" * 100)
    increments = iter([{"a": 1.5}, {"a": 2.0, "b": 0.0}])
    service = RequestLogService(open_store(tmp_path), lambda: next(increments, {}))
    for _ in range(2):
        with pytest.raises(FmaError, match="is damaged"):
            await service.usage(UsageGroup.MODEL, None)
    assert service.is_failing

    (tmp_path / "requests.db").unlink()
    [total] = await service.usage(UsageGroup.MODEL, None)
    assert (total.model, total.gpu_seconds) == ("a", 3.5)
    assert not service.is_failing
    await service.close()


async def test_an_outbox_stops_if_the_log_is_off():
    service = RequestLogService(None, dict)
    outbox = Outbox(service)
    outbox.add(record())
    await asyncio.wait_for(outbox.run(), 30)
    with pytest.raises(FmaError, match=r"request_log\.enabled"):
        await service.requests(RequestQuery())
