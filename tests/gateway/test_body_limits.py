"""Large requests, slow clients and many switches cannot use up the gateway's resources."""

import asyncio
import gzip
import json

import psutil
import pytest
import pytest_asyncio

from fma_ray.gateway import body_limits
from fma_ray.launcher import stats
from testkit.raw_http import raw_request
from testkit.stack import eventually, instant, stack

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def server(tmp_path_factory):
    models = {"a": instant(drain_timeout="200ms"), "b": instant()}
    async with stack(tmp_path_factory.mktemp("limits"), models) as running:
        yield running


async def test_a_body_that_is_too_large_is_refused_before_it_is_sent(server):
    reader, writer = await raw_request(server.http.base_url, "/v1/completions", b"", length=10**12)
    assert b" 413 " in await reader.readline()
    writer.close()

    async def chunked_body():
        for _ in range(65):
            yield b" " * 2**20

    assert (await server.http.post("/v1/completions", content=chunked_body())).status_code == 413


async def test_a_large_image_and_deep_json_pass(server):
    deep = json.loads("[" * 500 + "]" * 500)
    assert (await server.ask("a", prompt=["A" * 30 * 2**20, deep])).status_code == 200


async def test_large_bodies_share_a_budget_that_small_ones_are_exempt_from(
    server, tmp_path, monkeypatch
):
    monkeypatch.setattr(body_limits, "MAX_HELD_BYTES", 2**20)
    large = {"prompt": "x" * 700_000}
    held = asyncio.create_task(server.ask("b", hold=str(tmp_path / "go"), **large))
    await server.until("b", in_flight=1)
    refused = await server.ask("b", **large)
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert (await server.ask("b")).status_code == 200
    (tmp_path / "go").touch()
    await held
    assert (await server.ask("b", **large)).status_code == 200


async def test_a_compressed_body_is_held_to_both_limits_at_its_full_size(server, monkeypatch):
    four_gib_compressed = gzip.compress(b" " * 2**20) * 4096
    request = {"content": four_gib_compressed, "headers": {"content-encoding": "gzip"}}
    assert (await server.http.post("/v1/completions", **request)).status_code == 413
    monkeypatch.setattr(body_limits, "MAX_HELD_BYTES", 2**23)
    assert (await server.http.post("/v1/completions", **request)).status_code == 429
    # The refused body is no longer charged to the budget.
    assert (await server.ask("a", prompt="x" * 2**22)).status_code == 200


async def test_an_upload_that_stalls_times_out(server, monkeypatch):
    monkeypatch.setattr(body_limits, "UPLOAD_TIMEOUT_S", 0.1)
    reader, writer = await raw_request(server.http.base_url, "/v1/completions", b"{", length=10**6)
    assert b"did not arrive within" in await reader.readuntil(b"}}")
    writer.close()


async def test_a_client_that_does_not_read_holds_neither_memory_nor_the_device(server):
    processes = [psutil.Process(), psutil.Process((await server.ask("a")).json()["pid"])]
    before = sum(process.memory_info().rss for process in processes)
    body = {"model": "a", "stream": True, "chunks": 10**6, "pad": 10**5}  # It asks for 100 GB.
    reader, writer = await raw_request(
        server.http.base_url, "/v1/completions", json.dumps(body).encode()
    )
    await server.until("a", in_flight=1)
    assert (await server.ask("b")).status_code == 200
    assert sum(process.memory_info().rss for process in processes) - before < 50 * 2**20

    received = bytearray()

    async def has_drain_error():
        received.extend(await reader.read(2**24))
        return b'"code": "drain_timeout"' in received[-1000:]

    await eventually(has_drain_error)
    assert len(received) < 50 * 2**20
    writer.close()


async def test_switches_leave_no_task_thread_or_descriptor_behind(server, monkeypatch):
    monkeypatch.setattr(stats, "_IDLE_REPORT_INTERVAL_S", 0.005)  # Each switch waits for a report.

    async def resources_after(switches):
        for model in "ab" * (switches // 2):
            await server.ask(model)
        return len(asyncio.all_tasks()), psutil.Process().num_fds(), psutil.Process().num_threads()

    first = await resources_after(10)
    second = await resources_after(100)
    assert all(late <= early + 10 for early, late in zip(first, second, strict=True))
