"""Requests that are too large, too slow, or spelled to get past the allow-list."""

import asyncio
import gzip
import hashlib
import json

import psutil
import pytest
import pytest_asyncio
from aiohttp.test_utils import TestClient, TestServer

from fma_ray.gateway import intake
from k8s_bridge import names
from k8s_bridge.programs.provider import Provider
from testkit.http import CONTROL_SPELLINGS, raw_request, raw_status
from testkit.stack import eventually, instant, stack

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def s(tmp_path_factory):
    models = {"a": instant(drain_timeout="200ms"), "b": instant()}
    async with stack(tmp_path_factory.mktemp("limits"), models) as running:
        yield running


async def test_no_spelling_of_a_path_reaches_a_control_route(s):
    pid = (await s.ask("a")).json()["pid"]
    for target in CONTROL_SPELLINGS:
        assert await raw_status(s.http.base_url, target) in (400, 404), target
    assert await raw_status(s.http.base_url, "/v1/%63ompletions?/../sleep") == 200
    assert (await s.ask("a")).json()["pid"] == pid  # The double dies if it is asked while asleep.


async def test_nor_does_one_through_a_provider_pod(s, tmp_path):
    pid = (await s.ask("a")).json()["pid"]
    [route] = (await s.controller.routing.routes(None)).routes["a"]
    (tmp_path / "url").write_text(route.url)
    (tmp_path / "secret").write_text(route.secret)
    token = {"authorization": f"Bearer {hashlib.sha256(route.secret.encode()).hexdigest()}"}
    async with TestClient(TestServer(Provider(tmp_path).app)) as provider:
        await provider.put(names.PROVIDER_SERVING, headers=token)
        for target in CONTROL_SPELLINGS:
            assert await raw_status(provider.make_url("/"), target) in (400, 404), target
        assert await raw_status(provider.make_url("/"), "/v1/%63ompletions?/../sleep") == 200
    assert (await s.ask("a")).json()["pid"] == pid


async def test_a_body_that_is_too_large_is_refused_before_it_is_sent(s):
    reader, writer = await raw_request(s.http.base_url, "/v1/completions", b"", length=10**12)
    assert b" 413 " in await reader.readline()
    writer.close()

    async def of_no_stated_length():
        for _ in range(65):
            yield b" " * 2**20

    assert (await s.http.post("/v1/completions", content=of_no_stated_length())).status_code == 413


async def test_a_large_image_and_deep_json_pass(s):
    deep = json.loads("[" * 500 + "]" * 500)
    assert (await s.ask("a", prompt=["A" * 30 * 2**20, deep])).status_code == 200


async def test_large_bodies_share_a_cap_that_small_ones_are_not_held_to(s, tmp_path, monkeypatch):
    monkeypatch.setattr(intake, "MAX_HELD_BYTES", 2**20)
    large = {"prompt": "x" * 700_000}
    held = asyncio.create_task(s.ask("b", hold=str(tmp_path / "go"), **large))
    await s.until("b", in_flight=1)
    refused = await s.ask("b", **large)
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert (await s.ask("b")).status_code == 200
    (tmp_path / "go").touch()
    await held
    assert (await s.ask("b", **large)).status_code == 200


async def test_a_compressed_body_is_held_to_both_limits_at_its_full_size(s, monkeypatch):
    request = {"content": gzip.compress(b" " * 2**20) * 4096}  # 4 GiB.
    request["headers"] = {"content-encoding": "gzip"}
    assert (await s.http.post("/v1/completions", **request)).status_code == 413
    monkeypatch.setattr(intake, "MAX_HELD_BYTES", 2**23)
    assert (await s.http.post("/v1/completions", **request)).status_code == 429
    assert (await s.ask("a", prompt="x" * 2**22)).status_code == 200  # It gave its room back.


async def test_an_upload_that_stalls_gives_its_room_back(s, monkeypatch):
    monkeypatch.setattr(intake, "UPLOAD_TIMEOUT_S", 0.1)
    reader, writer = await raw_request(s.http.base_url, "/v1/completions", b"{", length=10**6)
    assert b"did not arrive within" in await reader.readuntil(b"}}")
    writer.close()


async def test_a_client_that_does_not_read_holds_neither_memory_nor_the_device(s):
    processes = [psutil.Process(), psutil.Process((await s.ask("a")).json()["pid"])]
    before = sum(process.memory_info().rss for process in processes)
    body = {"model": "a", "stream": True, "chunks": 10**6, "pad": 10**5}  # 100 GB.
    reader, writer = await raw_request(
        s.http.base_url, "/v1/completions", json.dumps(body).encode()
    )
    await s.until("a", in_flight=1)
    assert (await s.ask("b")).status_code == 200
    assert sum(process.memory_info().rss for process in processes) - before < 50 * 2**20

    received = bytearray()

    async def told_why():
        received.extend(await reader.read(2**24))
        return b'"code": "drain_timeout"' in received[-1000:]

    await eventually(told_why)
    assert len(received) < 50 * 2**20
    writer.close()


async def test_switches_leave_no_task_thread_or_descriptor_behind(s):
    async def after(switches):
        for model in "ab" * (switches // 2):
            await s.ask(model)
        return len(asyncio.all_tasks()), psutil.Process().num_fds(), psutil.Process().num_threads()

    first, second = await after(10), await after(100)
    assert all(late <= early + 10 for early, late in zip(first, second, strict=True))
