"""`fma serve --address`, on a Ray whose nodes are started as an operator would start them."""

import os
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from fma_ray import Client
from testkit.processes import alive, unused_port, wait_for
from testkit.ray_cluster import Ray
from testkit.stack import instant

pytestmark = pytest.mark.slow

# This does what a controller does if the state directory is on another node, or if it has none.
LOG_ON_NODE = """
import asyncio
from actors.request_log import RequestLog, StateDirectory, open_log_store
from tests.request_log.records import batch, ids, record

async def write_and_read():
    found = []
    for state in StateDirectory(path={path!r}, node={node!r}), None:
        store = open_log_store(RequestLog(), state)
        await store.write(batch([record(type(store).__name__)]))
        found += await ids(store)
    return found
"""


@pytest.fixture(scope="module")
def ray():
    with tempfile.TemporaryDirectory() as directory:  # Short, for the sake of Ray's socket paths.
        cluster = Ray(Path(directory))
        with cluster.head():
            yield cluster


def test_two_nodes_serve_and_the_cluster_is_left_as_it_was_found(ray, tmp_path):
    (tmp_path / "actors.py").write_text("raise ImportError('the user has an actors.py too')")
    models = dict.fromkeys("ab", instant(gpu=1, max_wait="10m"))
    config = {"models": models, "budgets": {"spare_copies": False}}
    with ray.serving(tmp_path, config) as server, Client(server.url) as admin:

        def start_of(model, **fields):
            body = {"model": model, **fields}
            response = httpx.post(f"{server.url}/v1/completions", json=body, timeout=120)
            assert response.json()["model"] == model
            return response.headers["x-fma-start"]

        def engines():
            return [(at.node, engine) for at in admin.status().launchers for engine in at.engines]

        assert start_of("a") == "warm"
        with ray.worker() as worker, ThreadPoolExecutor() as pool:
            wait_for(lambda: len(admin.status().launchers) == 2)
            keeps_head_busy = pool.submit(start_of, "a", hold=str(tmp_path / "finish"))
            wait_for(lambda: any(engine.in_flight for _, engine in engines()))
            assert start_of("b") == "warm"
            (tmp_path / "finish").touch()
            assert keeps_head_busy.result() == "awake"
            places = {engine.model: (node, engine.pid) for node, engine in engines()}
            assert admin.status().gateways == []  # The worker has not asked for one.
            assert places["a"][0] != places["b"][0]
            assert places["b"][1] in [process.pid for process in worker.tree()]
            script = LOG_ON_NODE.format(path=str(tmp_path / "log"), node=places["b"][0])
            found = ray.evaluate("asyncio.run(write_and_read())", before=script)
            assert found == ["ActorClient", "FileLogStore"]
            assert (ray.directory / "session_latest/fma-ray/requests.db").exists()
            on_worker = worker.tree()
        wait_for(lambda: not any(map(alive, on_worker)))
        assert start_of("b") == "warm"

        (tmp_path / "second").mkdir()
        with pytest.raises(RuntimeError, match="already running on this Ray cluster"):
            ray.serving(tmp_path / "second", config).__enter__()
        pids = [engine.pid for engine in admin.status().launchers[0].engines]
        assert server.interrupt() == 0
    assert not any(Path("/proc", str(pid)).exists() for pid in pids)
    assert ray.evaluate("ray.util.list_named_actors(all_namespaces=True)") == []


def test_launchers_hold_their_gpus_as_ray_resources(ray, tmp_path):
    """The GPU is that of the NVML double."""
    config = {"models": {"a": instant(), "b": instant()}, "launchers": {"gpus": 0.4, "per_node": 2}}
    with ray.worker(gpus=1), ray.serving(tmp_path, config) as server, Client(server.url) as admin:
        held = [(d.id, d.portion) for at in admin.status().launchers for d in at.devices]
        assert held == [("GPU-aaaa-0", 0.4)] * 2
        assert ray.evaluate("ray.available_resources()['GPU']") == pytest.approx(0.2)
        for model in "ab":
            admin.wake(model)
        assert [model.state for model in admin.status().models] == ["awake", "awake"]
        body = {"model": "a", "echo": 1}
        response = httpx.post(f"{server.url}/v1/completions", json=body, timeout=60).json()
        assert response["env"]["CUDA_VISIBLE_DEVICES"] == "0"
        if not os.access("/dev/nvidiactl", os.F_OK):  # No driver, so the canary must have failed.
            assert "CUDA does not initialise in a fork" in admin.status().notes[0]


def test_two_workers_share_one_gpu_and_the_one_that_asks_gets_a_gateway(ray, tmp_path):
    port = unused_port()
    with (
        ray.worker(gpus=1, gateway_port=port, GPU_PORTION="0.50"),
        ray.worker(gpus=1, FMA_GPU_SHARE="12288"),
        ray.serving(tmp_path, {"models": {"a": instant()}}, FMA_API_KEY="key") as server,
        Client(server.url) as admin,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as on_worker,
    ):
        held = [(d.id, d.portion) for at in admin.status().launchers for d in at.devices]
        assert held == [("GPU-aaaa-0", 0.5)] * 2
        assert not [note for note in admin.status().notes if "is not used" in note]

        [gateway] = wait_for(lambda: admin.status().gateways)
        process = psutil.Process(gateway.pid)
        listening = {each.laddr for each in process.net_connections() if each.status == "LISTEN"}
        assert ("127.0.0.1", port) in listening  # That is the default of --host.
        assert on_worker.post("/v1/completions", json={"model": "a"}).status_code == 401
        on_worker.headers["authorization"] = "Bearer key"
        response = on_worker.post("/v1/completions", json={"model": "a", "echo": 1})
        assert response.json()["spec"]["memory_fraction"] == pytest.approx(((24 - 4) / 2 - 1) / 24)

        held_back = {"model": "a", "stream": True, "hold": str(tmp_path / "finish")}
        with on_worker.stream("POST", "/v1/completions", json=held_back) as stream:
            server.process.send_signal(signal.SIGINT)
            server.expect("Requests still to finish: 1")
            (tmp_path / "finish").touch()
            assert stream.read().endswith(b"[DONE]\n\n")
        assert server.process.wait(120) == 0
        wait_for(lambda: not alive(process))


def test_it_runs_beside_a_serve_application_that_is_already_there(ray, tmp_path, request):
    port = unused_port()
    theirs = f"""
from ray import serve
serve.start(http_options={{"host": "127.0.0.1", "port": {port}}})
hello = serve.deployment(lambda: "theirs", name="hello", ray_actor_options={{"num_cpus": 0}})
serve.run(hello.bind(), name="theirs", route_prefix="/theirs")
"""
    request.addfinalizer(lambda: ray.evaluate("serve.shutdown()", "from ray import serve"))
    ray.evaluate("None", theirs)
    with ray.serving(tmp_path, {"models": {"a": instant()}}, "--port", str(port)) as server:
        assert server.url == f"http://127.0.0.1:{port}"
        response = httpx.post(f"{server.url}/v1/completions", json={"model": "a"}, timeout=60)
        assert response.json()["model"] == "a"
        assert server.interrupt() == 0
    assert httpx.get(f"http://127.0.0.1:{port}/theirs", timeout=60).text == "theirs"
