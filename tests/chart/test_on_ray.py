"""The chart's serveConfigV2, environment and probes, on a real Ray. The tests go in order."""

import json
import subprocess
import tempfile
from pathlib import Path

import httpx
import pytest

from fma_ray import Client
from fma_ray.errors import FmaError
from testkit.control_plane import BIN, CHART
from testkit.doubles.kuberay import SERVE_PORT, Operator, eventually
from testkit.helm import Release
from testkit.processes import SMOL, alive, environment, running, spare_port
from testkit.stack import instant

pytestmark = pytest.mark.slow

PASSWORD = "redis-password"


class Trial:
    """The CPU example, with Redis."""

    def __init__(self, folder, redis_port):
        self._redis = {"address": f"127.0.0.1:{redis_port}", "existingSecret": "redis"}
        self.operator = Operator(folder, self.release(), {"redis": {"password": PASSWORD}})
        self.keys, self.pods = self.operator.secrets["fma-ray-keys"], self.operator.pods

    def release(self, **values):
        values |= {"redis": self._redis, "upgrade": {"strategy": "overlap"}}
        return Release("-f", CHART / "examples/cpu-trial.yaml", values=values)

    def upgrade(self, status="RUNNING", **values):
        self.operator.submit(self.release(**values))
        return self.operator.settled(status)

    def admin(self):
        return Client(self.pods["headgroup"].url, self.keys["admin-key"])

    def request(self, model, pod="headgroup", **fields):
        body = {"model": model, "prompt": "The capital of France is", "max_tokens": 4} | fields
        headers = {"authorization": f"Bearer {self.keys['api-key']}"}
        url = f"{self.pods[pod].url}/v1/completions"
        return {"method": "POST", "url": url, "json": body, "headers": headers, "timeout": 120}

    def ask(self, model, pod="headgroup"):
        return httpx.request(**self.request(model, pod, temperature=0))

    def engines(self):
        with self.admin() as admin:
            return {e.model: e.pid for at in admin.status().launchers for e in at.engines}

    def notes(self):
        with self.admin() as admin:
            return " ".join(admin.status().notes)


@pytest.fixture(scope="module")
def trial(model_folder):
    model_folder(SMOL)
    port = spare_port()
    redis = [BIN / "redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with (
        tempfile.TemporaryDirectory() as name,  # Short, for the sake of Ray's socket paths.
        running([*redis, "--requirepass", PASSWORD], Path(name, "redis"), environment()) as server,
    ):
        server.expect("Ready to accept")
        made = Trial(Path(name), port)
        with made.operator as operator:
            operator.start("headgroup")
            operator.submit(operator.release)
            yield made


def test_a_worker_that_joins_later_serves_and_the_head_does_not(trial):
    head = trial.pods["headgroup"]
    eventually(lambda: httpx.get(f"{head.url}/-/healthz").status_code == 200)  # As KubeRay asks.
    assert trial.ask("smol").json()["error"]["code"] == "no_device"
    assert trial.operator.application()["status"] == "DEPLOYING"  # For the strategy is `overlap`.

    worker = trial.operator.start("cpu")
    trial.operator.settled()
    reply = trial.ask("smol")
    assert "Paris" in reply.json()["choices"][0]["text"]
    assert reply.headers["x-fma-start"] == "hot"  # It was preloaded before the cluster was ready.
    assert trial.engines()["smol"] in [process.pid for process in worker.program.tree()]
    assert all(pod.passes(p) for pod in (head, worker) for p in ("livenessProbe", "readinessProbe"))
    # The fast path: the replica itself has the port.
    assert "ServeReplica" in head.listener(SERVE_PORT)[0].cmdline()[0]


def test_keys_are_needed_and_show_nowhere(trial):
    head = trial.pods["headgroup"]
    assert httpx.get(f"{head.url}/v1/models").status_code == 401
    assert httpx.get(f"{trial.operator.dashboard_url}/api/serve/applications/").status_code == 401
    with Client(head.url, trial.keys["api-key"]) as user, pytest.raises(FmaError, match="ADMIN"):
        user.sleep("smol")
    shown = json.dumps([trial.operator.application(), trial.operator.release.spec])
    shown += subprocess.check_output(["ps", "-eww", "-o", "args"], text=True)
    assert [name for name, key in trial.keys.items() if key in shown] == []


def test_fma_apply_changes_nothing(trial, tmp_path):
    (tmp_path / "c.yaml").write_text("models: {other: other/model}")
    with trial.admin() as admin:
        with pytest.raises(FmaError, match="Helm owns") as refusal:
            admin.apply(tmp_path / "c.yaml")
        assert refusal.value.code == "forbidden"
        assert [model.name for model in admin.status().models] == ["smol", "smol-360m"]


def test_an_upgrade_changes_models_in_place_or_says_why_not(trial):
    head, engines = trial.pods["headgroup"], trial.engines()
    gateway, _ = head.listener(SERVE_PORT)
    added = {"added": instant(env={"INSTANT_SETTING": 1000000}), "smol-360m": None}
    trial.upgrade(models=added)
    eventually(lambda: trial.ask("added").status_code == 200)
    assert (
        httpx.request(**trial.request("added", echo=1)).json()["env"]["INSTANT_SETTING"]
        == "1000000"
    )
    assert trial.ask("smol-360m").status_code == 404

    failed = trial.upgrade("DEPLOY_FAILED", models={"smol-360m": None, "lost": "/no/such/folder"})
    why = "lost: there is no folder /no/such/folder on any launcher's node"
    assert why in failed["deployments"]["models"]["message"]
    assert why in trial.notes()
    assert trial.engines()["smol"] == engines["smol"]
    assert head.listener(SERVE_PORT)[0] == gateway

    gateway.kill()  # Its successor has the models that were last accepted.
    eventually(lambda: not alive(gateway))
    assert [trial.ask(model).status_code for model in ("added", "lost")] == [200, 404]

    trial.upgrade(models=added)
    assert "refused" not in trial.notes()


def test_a_second_gateway_serves_while_the_head_is_away(trial):
    models = {"late": instant(), "smol-360m": None}  # The Pods have no hub to find that one on.
    trial.operator.submit(trial.release(gateway={"replicas": 2}, models=models))
    second = trial.operator.start("gateway")
    trial.operator.settled()
    assert second.passes("readinessProbe")
    assert trial.ask("smol", "gateway").status_code == 200
    engines = trial.engines()

    trial.pods["headgroup"].kill()
    assert trial.ask("smol", "gateway").headers["x-fma-start"] == "awake"
    assert second.passes("readinessProbe")

    trial.operator.start("headgroup")
    eventually(lambda: trial.ask("late", "gateway").status_code == 200)
    assert trial.ask("smol").headers["x-fma-start"] == "hot"
    assert trial.engines()["smol"] == engines["smol"]
