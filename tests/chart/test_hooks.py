"""The decisions of the programs that the chart's hooks run."""

import asyncio

import pytest

from fma_ray.errors import FmaError
from k8s_bridge import hook_client, wait
from k8s_bridge.keep_keys import restore, set_aside
from k8s_bridge.kube import kinds
from k8s_bridge.kube.api import ApiError
from k8s_bridge.reclaim import reclaim_patch
from k8s_bridge.wait import Outcome, progress_of

REFUSAL = {"models": {"message": "big can never fit"}, "gateway": {}}


def cluster_status(name, status):
    application = {"status": status, "serveDeploymentStatuses": REFUSAL}
    return {"rayClusterName": name, "applicationStatuses": {"fma": application}}


def service(active="RUNNING", pending=None, observed=2, **more):
    status = {"observedGeneration": observed, **more}
    if active:
        status["activeServiceStatus"] = cluster_status("old", active)
    if pending:
        status["pendingServiceStatus"] = cluster_status("new", pending)
    return {"metadata": {"generation": 2}, "status": status}


def cluster(ready=3):
    groups = [{"minReplicas": 2, "replicas": 4}, {"minReplicas": 1}]
    return {"spec": {"workerGroupSpecs": groups}, "status": {"readyWorkerReplicas": ready}}


INVALID = [{"type": "Ready", "reason": "ValidationFailed", "message": "bad name"}]


@pytest.mark.parametrize(
    ("ray_service", "active", "outcome", "words"),
    [
        ({"metadata": {"generation": 1}}, None, Outcome.WAITING, "operator has not read"),
        (service(observed=1), cluster(), Outcome.WAITING, "operator has not read"),
        (service(None, "DEPLOYING"), None, Outcome.WAITING, "does not have the traffic"),
        (service("DEPLOY_FAILED", "RUNNING"), cluster(), Outcome.WAITING, "not have the traffic"),
        (service("DEPLOYING"), cluster(), Outcome.WAITING, "being rolled out"),
        (service(), cluster(ready=None), Outcome.WAITING, "0 of 3 workers"),
        (service(), cluster(ready=4), Outcome.SERVING, "3 of 3 workers"),
        (service("DEPLOY_FAILED"), cluster(), Outcome.FAILED, "big can never fit"),
        (service(pending="DEPLOY_FAILED"), cluster(), Outcome.FAILED, "big can never fit"),
        (service(observed=1, conditions=INVALID), None, Outcome.FAILED, "bad name"),
        (service(None, "DEPLOYING", conditions=INVALID), None, Outcome.WAITING, "the traffic"),
    ],
)
def test_a_release_serves_once_its_newest_spec_runs_on_all_its_workers(
    ray_service, active, outcome, words
):
    progress = progress_of(ray_service, active)
    assert progress.outcome is outcome
    assert words in progress.message


class ScriptedApi:
    """Gives one RayService of a script for each second on its own clock, and repeats the last."""

    def __init__(self, script):
        self._script = script
        self._now_s = -1

    def monotonic(self):
        return max(0, self._now_s)

    async def connect(self, *_):
        return self

    async def call(self, _method, kind, name):
        if kind == kinds.RAY_CLUSTER:
            if name == "deleted":
                raise ApiError(404, "not found")
            return cluster()
        self._now_s += 1
        answer = self._script[min(self._now_s, len(self._script) - 1)]
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def close(self):
        pass


@pytest.mark.parametrize(
    ("script", "error"),
    [
        ([service("DEPLOY_FAILED"), ApiError(503, "away"), service("DEPLOYING"), service()], None),
        ([service(), service(), service("DEPLOYING"), service("DEPLOY_FAILED")], "can never fit"),
        ([service(None, activeServiceStatus={"rayClusterName": "deleted"}), service()], None),
        ([ApiError(429, "too many requests"), service()], None),
        ([service("DEPLOYING")], "not serving after 30 s. The models are being rolled out"),
        ([ApiError(404, "not found")], "Could not read the RayService fma: not found"),
    ],
)
def test_the_wait_outlasts_the_status_of_the_config_before(script, error, monkeypatch):
    api = ScriptedApi(script)
    monkeypatch.setattr(hook_client, "ApiClient", api)
    monkeypatch.setattr(wait, "time", api)
    monkeypatch.setattr(wait, "_POLL_S", 0)
    said = []
    waiting = wait.wait("fma", "a", None, 30, said.append)
    if error:
        with pytest.raises(FmaError, match=error):
            asyncio.run(waiting)
    else:
        asyncio.run(waiting)
        assert said[-1] == "3 of 3 workers are Ready."


def test_only_kuberays_share_of_the_spec_is_reclaimed():
    entries = [
        {"manager": "helm", "fieldsV1": {"f:spec": {}}},
        {"manager": "kuberay-operator", "fieldsV1": {"f:metadata": {}, "f:spec": {}}},
        {"manager": "kuberay-operator", "fieldsV1": {"f:status": {}}, "subresource": "status"},
        {"manager": "kubectl-edit", "fieldsV1": {"f:spec": {}}},
    ]
    patch = reclaim_patch({"metadata": {"managedFields": entries}})
    removed = [operation["path"] for operation in patch if operation["op"] == "remove"]
    assert removed == ["/metadata/managedFields/1/fieldsV1/f:spec"]


@pytest.mark.parametrize("tries", [1, 2])
@pytest.mark.parametrize("before", [{"api-key": "new", "admin-key": "b"}, {"keys.yaml": "c"}])
def test_the_keys_are_as_before_once_a_rollback_finishes(before, tries):
    def patched(data, changes):
        return {entry: value for entry, value in (data | changes).items() if value is not None}

    data = before
    for _ in range(tries):
        data = patched(data, set_aside(data))
        assert not data.keys() & {"api-key", "admin-key"}
        data |= {"api-key": "old", "admin-key": "b"}  # This is Helm's write.
    assert patched(data, restore(data)) == before
    assert restore(before) == {}
