"""Runs the chart's serveConfigV2, variables, probes and preStop hooks on a real Ray.

The tests share one cluster, because it is slow to start. Each sets up the models that it needs, and
leaves the head and the worker running, with `smol` among the models. The last one ends the cluster,
so a test that is run after it starts another.
"""

import json
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import cache, partial
from http.client import HTTPConnection
from pathlib import Path

import httpx
import pytest

from fma_ray import Client
from fma_ray.errors import FmaError
from fma_ray.keys import digest
from fma_ray.protocol.drain import DRAINED
from testkit.control_plane import BIN, CHART
from testkit.doubles.kuberay import HEAD, KubeRayOperator, poll_slowly
from testkit.helm import Release
from testkit.processes import SMOL, alive, environment, running, unused_port
from testkit.stack import instant

pytestmark = pytest.mark.slow

REDIS_PASSWORD = "redis-password"
WORKER = "cpu"

get = partial(httpx.get, timeout=60, verify=False)


class InstalledChart:
    """One Ray cluster of the chart's CPU example, with a volume and further values."""

    def __init__(self, directory, values, secrets):
        self._values = {"state": {"size": "2Gi"}, **values}
        self.operator = KubeRayOperator(directory, self._render(), secrets)
        self.pods = self.operator.pods
        self.state_volume = directory / "fma-ray-state"

    @property
    def keys(self):
        return self.operator.secrets["fma-ray-keys"]

    def change_secret(self, entries):
        self.operator.update_secret("fma-ray-keys", self.keys | entries)

    def start(self):
        """Start the head and then the worker, and record what can be seen only on the way."""
        head = self.operator.start(HEAD)
        self.operator.submit(self.operator.release)
        # KubeRay checks this route before it sends the head any traffic.
        poll_slowly(lambda: get(f"{head.url}/-/healthz").status_code == 200)
        # This client leaves again, or its request would start the model before the preload can.
        with closing(HTTPConnection(head.url.removeprefix("http://"))) as client:
            headers = {"authorization": f"Bearer {self.keys['api-key']}", "x-request-id": "early"}
            client.request("POST", "/v1/completions", json.dumps({"model": "smol"}), headers)
            self.status_without_worker = self.wait_until_queued_for_a_worker("smol")
        [self.record_without_worker] = poll_slowly(lambda: self.records("early"))
        self.application_without_worker = self.operator.application()
        worker = self.operator.start(WORKER)
        self.operator.wait_for_status()
        self.worker_was_ready = worker.passes("readinessProbe")
        self.first_response = self.ask("smol", temperature=0)

    def submit(self, **models):
        """Upgrade to `smol` and these models."""
        # An upgrade checks each model, and these Pods have no hub on which to find smol-360m.
        self.operator.submit(self._render(**{"smol-360m": None}, **models))

    def upgrade(self, **models):
        """Upgrade to `smol` and these models, and wait until they answer."""
        self.submit(**models)
        self.operator.wait_for_status()
        for model in models:
            poll_slowly(lambda model=model: self.ask(model).status_code == 200)

    def wait_until_queued_for_a_worker(self, name):
        """Wait until a request for this model waits for a worker, and return the status."""

        def queued():
            status = self.status()
            [model] = (model for model in status.models if model.name == name)
            return status if model.why_waiting == "a worker has yet to join the cluster" else None

        return poll_slowly(queued)

    def admin(self):
        return Client(self.pods[HEAD].url, self.keys["admin-key"])

    def ask(self, model, pod=HEAD, key=None, **fields):
        body = {"model": model, "prompt": "The capital of France is", "max_tokens": 4, **fields}
        headers = {"authorization": f"Bearer {key or self.keys['api-key']}"}
        url = f"{self.pods[pod].url}/v1/completions"
        return httpx.post(url, json=body, headers=headers, timeout=400, verify=False)

    def status(self):
        with self.admin() as admin:
            return admin.status()

    def records(self, request_id):
        with self.admin() as admin:
            return admin.requests(id=request_id)

    def model_names(self):
        return [model.name for model in self.status().models]

    def engine(self, model):
        engines = (engine for launcher in self.status().launchers for engine in launcher.engines)
        return next(engine for engine in engines if engine.model == model)

    def notes(self):
        return " ".join(self.status().notes)

    def _render(self, **models):
        values = self._values | {"models": models}
        return Release("-f", CHART / "examples/cpu-trial.yaml", values=values)


@contextmanager
def installed_chart():
    port = unused_port()
    command = [BIN / "redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    command += ["--requirepass", REDIS_PASSWORD]
    with (
        tempfile.TemporaryDirectory() as directory,  # Ray's socket paths need a short one.
        running(command, Path(directory, "redis"), environment()) as redis,
    ):
        redis.expect("Ready to accept")
        values = {
            "redis": {"address": f"127.0.0.1:{port}", "existingSecret": "redis"},
            "upgrade": {"strategy": "overlap"},
        }
        installed = InstalledChart(Path(directory), values, {"redis": {"password": REDIS_PASSWORD}})
        with installed.operator:
            installed.start()
            yield installed


@contextmanager
def successor_of(old):
    """Make the cluster of an upgrade to the default strategy. It has the same keys and volume."""
    with tempfile.TemporaryDirectory() as directory:
        new = InstalledChart(Path(directory), {}, old.operator.secrets)
        new.state_volume.symlink_to(old.state_volume)
        with new.operator:
            yield new


@pytest.fixture(scope="module")
def shared_chart(model_directory):
    """Return a function that installs the chart once, until its cache is cleared."""
    model_directory(SMOL)
    with ExitStack() as stack:
        yield cache(lambda: stack.enter_context(installed_chart()))


@pytest.fixture
def chart(shared_chart):
    return shared_chart()


def test_the_head_serves_no_model_and_requests_wait_for_the_worker(chart):
    status = chart.status_without_worker
    assert [model.name for model in status.models] == ["smol", "smol-360m"]
    assert (status.ready, status.launchers) == (False, [])
    assert "the group cpu has 0 of its 1 worker" in " ".join(status.notes)
    assert chart.application_without_worker["status"] == "DEPLOYING"  # Because of `overlap`.
    assert chart.record_without_worker.status == 499  # Its client left, and it had no error.


def test_a_worker_that_joins_later_preloads_and_serves(chart):
    assert "Paris" in chart.first_response.json()["choices"][0]["text"]
    # The model was preloaded before the application was reported as running.
    assert chart.first_response.headers["x-fma-start"] == "hot"
    assert chart.worker_was_ready
    on_worker = [process.pid for process in chart.pods[WORKER].program.tree()]
    assert chart.ask("smol").status_code == 200
    assert chart.engine("smol").pid in on_worker


def test_the_probes_pass_and_each_pod_has_a_gateway_on_its_port(chart):
    for group in (HEAD, WORKER):
        assert chart.pods[group].passes("livenessProbe")
        assert chart.pods[group].passes("readinessProbe")
        assert "<html" in get(f"{chart.pods[group].url}/", follow_redirects=True).text
    assert "ServeReplica" in chart.pods[HEAD].gateway().cmdline()[0]
    [listed] = poll_slowly(lambda: chart.status().gateways)
    assert listed.pid == chart.pods[WORKER].gateway().pid


def test_keys_are_needed_and_show_nowhere(chart):
    head = chart.pods[HEAD]
    for pod in (head, chart.pods[WORKER]):
        assert get(f"{pod.url}/v1/models").status_code == 401
    assert get(f"{chart.operator.dashboard_url}/api/serve/applications/").status_code == 401
    with Client(head.url, chart.keys["api-key"]) as user, pytest.raises(FmaError, match="ADMIN"):
        user.sleep("smol")
    shown = json.dumps([chart.operator.application(), chart.operator.release.spec])
    shown += subprocess.check_output(["ps", "-eww", "-o", "args"], text=True)
    shown += json.dumps(chart.pods[WORKER].gateway().environ())
    assert [name for name, key in chart.keys.items() if key in shown] == []


def test_keys_change_with_the_secret_and_nothing_restarts(chart):
    gateway = chart.pods[HEAD].gateway()
    old = dict(chart.keys)
    named = f"ana: {{sha256: {digest(b'key-of-ana')}, models: [smol], rpm: 1}}\nbo: {{rpm: 1}}"
    chart.change_secret({"api-key": "new-api", "admin-key": "new-admin", "keys.yaml": named})
    poll_slowly(lambda: chart.ask("smol").status_code == 200)
    assert [chart.ask("smol", key=key).status_code for key in old.values()] == [401] * len(old)
    assert [chart.ask("smol", key="key-of-ana").status_code for _ in range(2)] == [200, 429]
    assert "Key 'bo'" in chart.notes()
    with chart.admin() as admin, pytest.raises(FmaError, match="come from a Secret"):
        admin.create_key("cy")

    chart.change_secret({"keys.yaml": "{}"})
    poll_slowly(lambda: chart.ask("smol", key="key-of-ana").status_code == 401)
    assert "Secret" not in chart.notes()
    assert chart.pods[HEAD].gateway() == gateway


def test_fma_apply_is_refused_and_changes_nothing(chart, tmp_path):
    (tmp_path / "c.yaml").write_text("models: {other: other/model}")
    before = chart.model_names()
    with chart.admin() as admin, pytest.raises(FmaError, match="Helm owns") as refusal:
        admin.apply(tmp_path / "c.yaml")
    assert refusal.value.code == "forbidden"
    assert chart.model_names() == before


def test_an_upgrade_changes_models_in_place_or_says_why_not(chart):
    gateways = [pod.gateway() for pod in chart.pods.values()]
    assert chart.ask("smol").status_code == 200
    smol_pid = chart.engine("smol").pid
    removed = set(chart.model_names()) - {"smol"}
    assert removed
    added = instant(env={"INSTANT_SETTING": 1000000})
    chart.upgrade(added=added)
    assert chart.ask("added", echo=1).json()["env"]["INSTANT_SETTING"] == "1000000"
    assert {chart.ask(model).status_code for model in removed} == {404}

    chart.submit(lost="/no/such/directory")
    failed = chart.operator.wait_for_status("DEPLOY_FAILED")
    reason = "lost: there is no directory /no/such/directory on any launcher's node"
    assert reason in failed["deployments"]["models"]["message"]
    assert reason in chart.notes()
    assert chart.engine("smol").pid == smol_pid
    assert [pod.gateway() for pod in chart.pods.values()] == gateways

    for gateway in gateways:  # Their successors must have the models that were last accepted.
        gateway.kill()
    poll_slowly(lambda: not any(map(alive, gateways)))
    for pod in chart.pods:
        assert [chart.ask(model, pod).status_code for model in ("added", "lost")] == [200, 404]

    chart.upgrade(added=added)
    assert "refused" not in chart.notes()


def test_the_workers_gateway_serves_while_the_head_is_down(chart):
    worker = chart.pods[WORKER]
    gateway = worker.gateway()
    chart.upgrade(late=instant())
    request_id = chart.ask("smol", WORKER).headers["x-request-id"]
    smol_pid = chart.engine("smol").pid
    poll_slowly(lambda: chart.records(request_id))
    chart.change_secret({"api-key": "for-both-gateways"})
    poll_slowly(lambda: chart.ask("smol", WORKER).status_code == 200)

    chart.pods[HEAD].kill()
    assert chart.ask("smol", WORKER).headers["x-fma-start"] == "awake"
    assert worker.passes("readinessProbe")

    chart.operator.start(HEAD)
    poll_slowly(lambda: chart.ask("late", WORKER).status_code == 200)
    assert chart.ask("smol").headers["x-fma-start"] == "hot"
    assert chart.engine("smol").pid == smol_pid
    assert chart.records(request_id)  # The new head has the same volume.
    assert [listed.pid for listed in poll_slowly(lambda: chart.status().gateways)] == [gateway.pid]


def test_the_only_worker_finishes_its_requests_and_new_ones_wait_for_its_successor(chart, tmp_path):
    chart.upgrade(busy=instant(), waiting=instant())
    worker = chart.pods[WORKER]
    with ThreadPoolExecutor() as pool:
        finish = tmp_path / "finish"
        running_request = pool.submit(chart.ask, "busy", WORKER, hold=str(finish))
        poll_slowly(lambda: chart.engine("busy").in_flight)
        with worker.pre_stop() as hook:
            poll_slowly(lambda: not worker.passes("readinessProbe"))
            poll_slowly(lambda: "Workers are missing" in chart.notes())
            later_request = pool.submit(chart.ask, "waiting")
            chart.wait_until_queued_for_a_worker("waiting")
            assert hook.process.poll() is None
            finish.touch()
            assert running_request.result().status_code == 200
            assert hook.process.wait(120) == 0, hook.output
        worker.kill()
        successor = chart.operator.start(WORKER)
        response = later_request.result()
    assert response.json()["model"] == "waiting"
    [record] = poll_slowly(lambda: chart.records(response.headers["x-request-id"]))
    assert record.waits_ms["worker"] > 0
    poll_slowly(lambda: successor.passes("readinessProbe"))


def test_a_hand_over_finishes_the_old_clusters_requests_and_holds_the_new_ones(
    chart, shared_chart, tmp_path
):
    shared_chart.cache_clear()
    old, finish = chart, tmp_path / "finish"
    old.upgrade(busy=instant())
    with ThreadPoolExecutor() as pool, successor_of(old) as new:
        requests = [pool.submit(old.ask, "busy", pod, hold=str(finish)) for pod in old.pods]
        poll_slowly(lambda: old.engine("busy").in_flight == 2)

        # KubeRay moves the traffic on this status, while the old worker still has the GPUs.
        new.operator.start(HEAD)
        new.submit(busy=instant())
        new.operator.wait_for_status()
        requests.append(pool.submit(new.ask, "busy"))
        new.wait_until_queued_for_a_worker("busy")

        with old.pods[HEAD].pre_stop() as head_hook, old.pods[WORKER].pre_stop() as worker_hook:
            hooks = [worker_hook, head_hook]
            for hook in hooks:
                hook.expect("Waiting for .*request")
            assert [hook.process.poll() for hook in hooks] == [None, None]
            finish.touch()
            assert [hook.process.wait(120) for hook in hooks] == [0, 0]
            assert all(DRAINED in hook.output for hook in hooks)
        for pod in old.pods.values():
            pod.kill()

        assert not requests[-1].done()
        new.operator.start(WORKER)
        ids = [request.result().raise_for_status().headers["x-request-id"] for request in requests]
        records = [poll_slowly(partial(new.records, request_id))[0] for request_id in ids]
    assert [record.status for record in records] == [200] * 3
    assert ["worker" in record.waits_ms for record in records] == [False, False, True]
