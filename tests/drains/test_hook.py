"""The preStop hook drains a node, or a whole cluster, with no request refused or cut."""

import asyncio
import json
import math
import stat

import httpx
import pytest
from websockets.asyncio.client import connect

from fma_ray.client import Client
from fma_ray.controller.launchers import cluster_manager, drain_table
from fma_ray.errors import FmaError
from fma_ray.gateway.draining import clients, node_drain
from fma_ray.records.log_api import RequestQuery
from fma_ray.scheduling import settings
from testkit.doubles.stateless import STATELESS
from testkit.stack import TOKEN, eventually, instant
from tests.drains.pods import cluster

pytestmark = pytest.mark.slow

DONE = "data: [DONE]\n\n"


@pytest.fixture(autouse=True)
def short_delays(monkeypatch):
    monkeypatch.setattr(cluster_manager, "RECONCILE_INTERVAL_S", 0.05)
    monkeypatch.setattr(node_drain, "INTERVAL_S", 0.02)
    monkeypatch.setattr(node_drain, "_FLUSH_TIMEOUT_S", 60)  # The disk may be slow.
    monkeypatch.setattr(clients, "REFUSE_AFTER_S", math.inf)
    for module, name in [
        (clients, "QUIET_S"),
        (clients, "LEAVE_S"),
        (drain_table, "NOTICE_S"),
        (drain_table, "RESTART_S"),
        (settings, "LINGER_S"),
    ]:
        monkeypatch.setattr(module, name, 0.05)


def held(pod, model, path, **fields):
    """Begin a request that runs until `path` exists."""
    return asyncio.create_task(pod.ask(model, hold=str(path), **fields))


async def test_an_evicted_worker_replaces_its_pinned_model_and_finishes_its_stream(tmp_path):
    start, finish = tmp_path / "start", tmp_path / "finish"
    start.touch()
    models = {"a": instant(gpu=1, replicas={"min": 1}, args=f"--hold-start {start}")}
    async with cluster(tmp_path, models, ["one", "two"]) as pods:
        name = await pods.until("a", state="awake")
        evicted, head = pods[name], pods["head"]
        assert stat.S_IMODE(evicted.socket.stat().st_mode) == 0o600
        old_pid = (await head.ask("a")).json()["pid"]
        stream = held(evicted, "a", finish, stream=True)
        await pods.until("a", in_flight=1)
        start.unlink()

        hook = await pods.hook(name)
        await hook.until("Waiting for a to start on another node.")
        late = await evicted.ask("a")
        assert (late.json()["pid"], late.headers["connection"]) == (old_pid, "close")
        assert (await evicted.http.get("/-/healthz")).status_code == 503
        assert (await head.http.get("/health")).status_code == 200
        status = await pods.status()
        assert [each.node for each in status.launchers if each.draining] == [evicted.node.id]
        assert f"Node {name} is draining. It waits for a to start on another node." in status.notes

        start.touch()
        while (await head.ask("a")).raise_for_status().json()["pid"] == old_pid:
            pass
        await pods.until("a", state="draining", in_flight=1)
        await hook.until("Waiting for 1 request on its engines.")
        finish.touch()
        assert (await stream).text.endswith(DONE)
        await hook.succeeds()
        assert await pods.events("node") == [
            f"Node {name} is draining.",
            f"Node {name} is drained.",
        ]
        assert (await evicted.ask("a")).json()["error"]["code"] == "unavailable"


async def test_the_only_workers_requests_outlast_the_controller_and_others_wait_for_the_next(
    tmp_path,
):
    finish = tmp_path / "finish"
    async with cluster(tmp_path, {"a": instant(gpu=1)}, ["only"]) as pods:
        running = held(pods["head"], "a", finish)
        await pods.until("a", in_flight=1)
        hook = await pods.hook("only")
        await pods.until("a", state="draining")
        waiting = asyncio.create_task(pods["head"].ask("a"))
        await pods.until_waiting("a")

        async def is_saved():
            return pods.record.draining_nodes

        await eventually(is_saved)
        await pods.kill_controller()
        pods.start_controller()
        await pods.until("a", state="draining", in_flight=1)
        await pods.until_waiting("a")
        assert hook.process.returncode is None
        finish.touch()
        await hook.succeeds()

        await pods.remove("only")
        pods.add("only")  # Its container restarts in place, and finds the old socket.
        assert (await waiting).json()["pid"] != (await running).json()["pid"]
        assert (await pods["only"].http.get("/-/healthz")).status_code == 200
        assert not any("drain" in note for note in (await pods.status()).notes)


async def test_the_only_worker_serves_its_gateways_queue_and_holds_no_request_for_the_next(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(drain_table, "NOTICE_S", 0)
    start, finish = tmp_path / "start", tmp_path / "finish"
    models = {"a": instant(gpu=1), "b": instant(gpu=1, args=f"--hold-start {start}")}
    async with cluster(tmp_path, models, ["only"]) as pods:
        queued = held(pods["only"], "b", finish)
        await pods.until("b", state="starting")
        hook = await pods.hook("only")
        await hook.until("Waiting for 1 request on its engines.")
        start.touch()
        await pods.until("b", state="draining", in_flight=1)

        # The next worker comes only once this one is gone, so this request cannot wait for it.
        late = await pods["only"].ask("a")
        assert (late.status_code, late.headers["retry-after"]) == (503, "1")
        finish.touch()
        assert (await queued).status_code == 200
        await hook.succeeds()


async def test_without_a_controller_the_hook_waits_for_the_requests_on_its_engines(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(node_drain, "CONTROLLER_PATIENCE_S", 0.05)
    finish = tmp_path / "finish"
    async with cluster(tmp_path, {"a": instant(gpu=1)}, ["only"]) as pods:
        monkeypatch.setattr(node_drain, "_FLUSH_TIMEOUT_S", 0.05)
        await pods["only"].ask("a")
        running = held(pods["head"], "a", finish)
        await pods.until("a", in_flight=1)
        await pods.kill_controller()
        hook = await pods.hook("only")
        await hook.until("Waiting for 1 request on its engines, without the controller.")
        finish.touch()
        assert (await running).status_code == 200
        await hook.succeeds()


@pytest.mark.parametrize("has_redis", [True, False])
async def test_a_deleted_cluster_serves_its_queue_and_its_idle_worker_goes_first(
    tmp_path, monkeypatch, has_redis
):
    monkeypatch.setattr(drain_table, "NOTICE_S", math.inf)  # All hooks begin within it.
    finish = tmp_path / "finish"
    models = {
        "pinned": instant(gpu=1, replicas={"min": 1}),
        "a": instant(gpu=1),
        "b": instant(gpu=1),
    }
    async with cluster(tmp_path, models, ["one", "two"]) as pods:
        idle = await pods.until("pinned", state="awake")
        running = held(pods["head"], "a", finish, stream=True)
        busy = await pods.until("a", in_flight=1)
        queued = asyncio.create_task(pods[busy].ask("b"))
        await pods.until_waiting("b")

        head = await pods.hook("head", *[] if has_redis else ["--cluster"])
        if not has_redis:  # The workers would end with this head, even if they were not deleted.
            await eventually(lambda: fails_health_check(pods[busy]))
        hooks = {name: await pods.hook(name) for name in (idle, busy)}
        await hooks[idle].succeeds()
        await pods.remove(idle)
        assert (head.process.returncode, hooks[busy].process.returncode) == (None, None)

        finish.touch()
        await head.succeeds()
        assert pods.controller.request_log.written == 2
        await hooks[busy].succeeds()
        assert (await running).text.endswith(DONE)
        assert (await queued).status_code == 200
        assert await pods.events("start") == ["pinned", "a", "b"]


async def fails_health_check(pod):
    return (await pod.http.get("/health")).status_code == 503


async def test_a_head_with_redis_drains_only_its_gateway_with_its_sessions(tmp_path):
    finish = tmp_path / "finish"
    async with cluster(tmp_path, {"a": instant(engine=STATELESS, gpu=1)}, ["only"]) as pods:
        head, worker = pods["head"], pods["only"]
        body = {"model": "a", "background": True, "hold": str(finish)}
        response_id = (await head.http.post("/v1/responses", json=body)).json()["id"]
        host, port = head.http.base_url.host, head.http.base_url.port
        kept_alive, writer = await asyncio.open_connection(host, port)
        writer.write(b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n")
        await kept_alive.readuntil(b"}")

        async with connect(f"ws://{host}:{port}/v1/realtime?model=a", proxy=None) as session:
            await session.send(json.dumps({"type": "input_audio_buffer.append", "audio": "hi"}))
            while "transcription.delta" not in await session.recv():
                pass
            hook = await pods.hook("head")
            await hook.until("Waiting for 2 requests through its gateway.")
            await session.send(json.dumps({"type": "input_audio_buffer.commit", "final": True}))
            assert json.loads(await session.recv()) == {"type": "transcription.done", "text": "hi"}
            await session.wait_closed()
            assert session.close_reason == "unavailable"

        await hook.until("Waiting for 1 request through its gateway.")
        assert await asyncio.wait_for(kept_alive.read(), 30) == b""
        writer.close()
        finish.touch()
        await hook.succeeds()
        stored = await worker.http.get(f"/v1/responses/{response_id}")
        assert (stored.json()["status"], await fails_health_check(worker)) == ("completed", False)
        assert len((await pods.controller.request_log.requests(RequestQuery())).requests) == 2


async def test_an_administrator_drains_a_node_and_puts_it_back(tmp_path):
    async with cluster(tmp_path, {"a": instant(gpu=1)}, ["one", "two"]) as pods:
        running = held(pods["head"], "a", tmp_path / "finish")
        name = await pods.until("a", in_flight=1)
        causes = []

        def finish_request(cause):
            causes.append(cause)
            (tmp_path / "finish").touch()

        with Client(str(pods["head"].http.base_url), TOKEN) as client:
            await asyncio.to_thread(client.drain, name, finish_request)
            assert (causes[0], (await running).status_code) == ("1 request on its engines", 200)
            note = f"Node {name} is drained. `fma drain --undo {name}` puts it back."
            assert note in (await pods.status()).notes
            await pods[name].ask("a")
            assert await pods.until("a", state="awake") != name

            await asyncio.to_thread(client.undrain, name)
            assert not any(each.draining for each in (await pods.status()).launchers)
            with pytest.raises(FmaError, match="No node is called 'three'"):
                await asyncio.to_thread(client.drain, "three")
            await (await pods.hook(name)).succeeds()
            with pytest.raises(FmaError, match="cannot be undone"):
                await asyncio.to_thread(client.undrain, name)
        refused = await pods["head"].http.post("/fma/v1/drain", json={"node": 1})
        assert refused.status_code == httpx.codes.BAD_REQUEST
