"""`fma serve --address`, on a Ray whose nodes are started as an operator would start them."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from fma_ray import Client, ports
from fma_ray.cluster.local import private_environment
from tests.support.processes import ROOT, SMOL, alive, environment, running, serving, wait_for
from tests.support.stack import instant

pytestmark = pytest.mark.slow

ANY_PORTS = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
# A Ray that is kept to loopback refuses further nodes, so the command alone is told otherwise.
RAY_COMMAND = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main

ray_constants.ENABLE_RAY_CLUSTER = True
services.get_node_ip_address = lambda address=None: "127.0.0.1"
main()
"""


class Ray:
    def __init__(self, folder):
        self.folder = folder
        self.port = ports.free_port("127.0.0.1")
        self.address = f"127.0.0.1:{self.port}"
        self.token = secrets.token_hex(32)
        self.env = environment(**private_environment(folder), RAY_AUTH_TOKEN=self.token)

    @contextmanager
    def node(self, *options, **env):
        command = [
            sys.executable,
            "-c",
            RAY_COMMAND,
            "start",
            "--block",
            "--node-ip-address=127.0.0.1",
        ]
        command += ["--num-cpus=1", "--object-store-memory=100000000", *ANY_PORTS, *options]
        with running(command, self.folder / secrets.token_hex(), self.env | env) as program:
            program.expect("block forever")
            yield program

    def worker(self, gpus=0):
        nvml = {"PYTHONPATH": f"{ROOT}/tests/doubles/nvml:{ROOT}"} if gpus else {}
        return self.node(f"--address={self.address}", f"--num-gpus={gpus}", **nvml)

    def serving(self, folder, config, *options):
        env = environment(RAY_AUTH_TOKEN=self.token)
        return serving(folder, config, "--address", self.address, *options, env=env)

    def evaluate(self, expression, before=""):
        script = f"import json, ray\nray.init({self.address!r})\n{before}\n"
        script += f"print('=', json.dumps({expression}))"
        output = subprocess.check_output([sys.executable, "-c", script], env=self.env, text=True)
        return json.loads(next(line[1:] for line in output.splitlines() if line.startswith("= ")))


@pytest.fixture(scope="module")
def ray():
    with tempfile.TemporaryDirectory() as folder:  # Short, for the sake of Ray's socket paths.
        cluster = Ray(Path(folder))
        options = ["--head", f"--port={cluster.port}", f"--temp-dir={folder}", "--num-gpus=0"]
        options += ["--include-dashboard=false", "--disable-usage-stats"]
        with cluster.node(*options, f"--ray-client-server-port={ports.free_port('127.0.0.1')}"):
            yield cluster


def test_two_nodes_serve_and_the_cluster_is_left_as_it_was_found(ray, tmp_path, model_folder):
    (tmp_path / "actors.py").write_text("raise ImportError('the user has an actors.py too')")
    models = {"smol": model_folder(SMOL), "gpt2": model_folder("distilbert/distilgpt2")}
    with ray.serving(tmp_path, {"models": models}) as server, Client(server.url) as admin:

        def start_of(model):
            body = {"model": model, "prompt": "Hello", "max_tokens": 2}
            reply = httpx.post(f"{server.url}/v1/completions", json=body, timeout=120)
            assert reply.json()["model"] == model
            return reply.headers["x-fma-start"]

        assert start_of("smol") == "warm"
        with ray.worker() as worker:
            wait_for(lambda: len(admin.status().launchers) == 2)
            assert [start_of(model) for model in ("gpt2", "smol")] == ["warm", "awake"]
            places = {
                e.model: (at.node, e.pid) for at in admin.status().launchers for e in at.engines
            }
            assert places["smol"][0] != places["gpt2"][0]
            assert places["gpt2"][1] in [process.pid for process in worker.tree()]
            on_worker = worker.tree()
        wait_for(lambda: not any(map(alive, on_worker)))
        assert start_of("gpt2") == "warm"

        (tmp_path / "second").mkdir()
        with pytest.raises(RuntimeError, match="already running on this Ray cluster"):
            ray.serving(tmp_path / "second", {"models": models}).__enter__()
        pids = [engine.pid for engine in admin.status().launchers[0].engines]
        assert server.interrupt() == 0
    assert not any(Path("/proc", str(pid)).exists() for pid in pids)
    assert ray.evaluate("ray.util.list_named_actors(all_namespaces=True)") == []


def test_launchers_hold_their_gpus_in_rays_books(ray, tmp_path):
    """With a double for NVML."""
    config = {"models": {"a": instant(), "b": instant()}, "launchers": {"gpus": 0.4, "per_node": 2}}
    with ray.worker(gpus=1), ray.serving(tmp_path, config) as server, Client(server.url) as admin:
        held = [(d.id, d.portion) for at in admin.status().launchers for d in at.devices]
        assert held == [("GPU-aaaa-0", 0.4)] * 2
        assert ray.evaluate("ray.available_resources()['GPU']") == pytest.approx(0.2)
        for model in "ab":
            admin.wake(model)
        assert [model.state for model in admin.status().models] == ["awake", "awake"]
        reply = httpx.post(f"{server.url}/v1/completions", json={"model": "a", "echo": 1}).json()
        assert reply["env"]["CUDA_VISIBLE_DEVICES"] == "0"
        if not os.access("/dev/nvidiactl", os.F_OK):  # No driver, so the canary must have failed.
            assert "CUDA does not initialise in a fork" in admin.status().notes[0]


def test_it_moves_in_beside_a_serve_application_that_is_already_there(ray, tmp_path):
    port = ports.free_port("127.0.0.1")
    theirs = f"""
from ray import serve
serve.start(http_options={{"host": "127.0.0.1", "port": {port}}})
hello = serve.deployment(lambda: "theirs", name="hello", ray_actor_options={{"num_cpus": 0}})
serve.run(hello.bind(), name="theirs", route_prefix="/theirs")
"""
    ray.evaluate("None", theirs)
    with ray.serving(tmp_path, {"models": {"a": instant()}}, "--port", str(port)) as server:
        assert server.url == f"http://127.0.0.1:{port}"
        reply = httpx.post(f"{server.url}/v1/completions", json={"model": "a"}, timeout=60)
        assert reply.json()["model"] == "a"
        assert server.interrupt() == 0
    assert httpx.get(f"http://127.0.0.1:{port}/theirs").text == "theirs"
