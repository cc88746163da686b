"""Upgrades, rolls back, drains and uninstalls the chart, under a double of KubeRay's operator."""

import asyncio
import json
import re
from contextlib import suppress
from pathlib import Path

import pytest

from fma_ray.errors import FmaError
from k8s_bridge import names, resize, wait
from k8s_bridge.kube import kinds, objects
from k8s_bridge.kube.api import JSON_PATCH
from testkit.doubles.kuberay_operator.client import has_condition
from testkit.helm import Release
from testkit.live_release import NAME, live_release

pytestmark = pytest.mark.slow

RELEASED_CHART = Path(__file__).parents[1] / "config/released/fma-ray-0.1.0.tgz"
INTERNAL = {"networking.gke.io/load-balancer-type": "Internal"}
INTERNAL_LOAD_BALANCER = {"type": "LoadBalancer", "annotations": INTERNAL}
WORKERS = {"labelSelector": "ray.io/node-type=worker"}
both_helms = pytest.mark.parametrize("release", [3, 4], indirect=True, ids="helm{}".format)


@pytest.fixture
async def release(plane, request):
    async with live_release(plane, getattr(request, "param", 4)) as release:
        release.node = await release.add_node()
        yield release
        assert release.kubelet.problems == []


def values_for(release, **group):
    """Return values with one model, and with one worker group that has these settings."""
    workers = {"gpu": {"podSpec": release.pod_spec, **group}}
    return {"models": {"a": "org/a"}, "workers": workers, "upgrade": {"drainSeconds": 0}}


def served_models(release, cluster):
    return re.findall(r"org/\w", release.operator.services.serve_configs[cluster])


def traffic_goes_to(release):
    return release.service["spec"]["selector"][names.RAY_CLUSTER]


def is_internal_load_balancer(service):
    is_internal = INTERNAL.items() <= objects.annotations(service).items()
    return is_internal and service["spec"]["type"] == "LoadBalancer"


async def keys_of(release):
    return (await release.api.call("GET", kinds.SECRET, f"{NAME}-keys"))["data"]


async def scale(release, cluster, index, **sizes):
    path = f"/spec/workerGroupSpecs/{index}"
    patch = [{"op": "add", "path": f"{path}/{key}", "value": size} for key, size in sizes.items()]
    await release.api.call("PATCH", kinds.RAY_CLUSTER, cluster, patch, content_type=JSON_PATCH)
    await release.settled()


async def create_bound_pair(plane, release):
    """Create a requester and its provider, as the bridge of release 0.1.0 left them."""
    container = {"name": "a", "image": "a", "securityContext": names.UNPRIVILEGED}
    spec = {"nodeName": release.node, "containers": [container]}
    requester = {"labels": {names.DUAL: "provider"}, "finalizers": [names.REQUESTER_FINALIZER]}
    provider = {"labels": {names.DUAL: "requester", names.ENGINE: "a"}}
    provider["finalizers"] = [names.PROVIDER_FINALIZER]
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, **metadata}, "spec": spec}
        for name, metadata in (("requester", requester), ("provider", provider))
    ]
    as_the_bridge = f"--kubeconfig={plane.kubeconfig_for(release.namespace, NAME)}"
    stdin = json.dumps({"apiVersion": "v1", "kind": "List", "items": pods})
    await release.kubectl(as_the_bridge, "create", "-f", "-", stdin=stdin)


@both_helms
async def test_only_a_change_to_the_pods_replaces_the_cluster(release):
    values = values_for(release)
    await release.upgrade(values)
    first = await release.settled()
    pods, keys, address = release.pods().keys(), await keys_of(release), release.service["spec"]

    await release.upgrade({}, "--reset-then-reuse-values", "--set=models.b=org/b,models.a=null")
    assert (await release.settled(), served_models(release, first)) == (first, ["org/b"])

    values["service"] = INTERNAL_LOAD_BALANCER
    await release.upgrade(values)
    assert (await release.settled(), traffic_goes_to(release)) == (first, first)
    assert (release.pods().keys(), release.kubelet.finished_jobs) == (pods, [])
    assert is_internal_load_balancer(release.service)

    release.operator.services.serve_starts = False
    await release.upgrade(values | {"image": {"tag": "next"}})
    await release.until(lambda: len(release.pods()) == 2 * len(pods))
    assert traffic_goes_to(release) == first
    release.operator.services.serve_starts = True
    second = await release.settled()
    assert traffic_goes_to(release) == second != first
    assert is_internal_load_balancer(release.service)

    keys["api-key"] = "cmVwbGFjZWQ="  # The rollback must not bring back the key before this one.
    await release.kubectl("patch", "secret", f"{NAME}-keys", "-p", json.dumps({"data": keys}))
    await release.helm("rollback", NAME, "2")
    third = await release.settled()
    assert traffic_goes_to(release) == third != second
    assert served_models(release, third) == ["org/b"]
    assert release.service["spec"] == address | {"selector": release.service["spec"]["selector"]}
    assert await keys_of(release) == keys

    await release.helm("uninstall", NAME)
    kinds_made = "rayservices,rayclusters,pods,services,secrets,poddisruptionbudgets"
    await release.kubectl("wait", "--for=delete", "--all", "--timeout=60s", kinds_made)


async def assert_kuberay_cannot_make_a_load_balancer(release):
    """Have KubeRay change clusters, while only the RayService has that type."""
    old = traffic_goes_to(release)
    patch = json.dumps({"spec": {"type": "NodePort", "selector": {"a": "b"}}})
    probe = ("patch", "service", f"{NAME}-serve-svc", "--dry-run=server", "-p", patch)
    with suppress(RuntimeError):  # The API server takes a moment to load a new policy.
        async with asyncio.timeout(60):
            while True:
                await release.kubectl(*probe)
    release.operator.refusals.clear()
    release.operator.services.serve_starts = True
    await release.until(lambda: "may not change" in str(release.operator.refusals))
    assert (release.service["spec"]["type"], traffic_goes_to(release)) == ("ClusterIP", old)


async def test_an_upgrade_that_fails_halfway_cannot_make_a_load_balancer_public(release):
    values = values_for(release)
    await release.upgrade(values)
    await release.settled()

    values["image"] = {"tag": "next"}
    mistyped = INTERNAL | {"service.beta.kubernetes.io/load-balancer-source-ranges": "10.0.0/8"}
    release.operator.services.serve_starts = False
    with pytest.raises(RuntimeError, match=r"10\.0\.0/8"):  # Only the Service refuses that.
        await release.upgrade(
            values | {"service": INTERNAL_LOAD_BALANCER | {"annotations": mistyped}}
        )
    await assert_kuberay_cannot_make_a_load_balancer(release)
    await release.upgrade(values | {"service": INTERNAL_LOAD_BALANCER})
    assert await release.settled() == traffic_goes_to(release)
    assert is_internal_load_balancer(release.service)

    release.operator.services.serve_starts = False
    edit = json.dumps({"spec": {"rayClusterConfig": {"rayVersion": "9.9.9"}}})
    await release.kubectl("patch", "rayservice", NAME, "--type=merge", "-p", edit)
    with pytest.raises(RuntimeError, match="conflict"):  # Only the RayService has one.
        await release.upgrade(values)
    await assert_kuberay_cannot_make_a_load_balancer(release)
    await release.upgrade(values, "--force-conflicts")
    assert await release.settled() == traffic_goes_to(release)
    assert release.namespace not in await release.kubectl("get", "validatingadmissionpolicies")


@both_helms
async def test_resizing_and_its_rollback_keep_the_cluster_and_the_other_workers(release):
    values = values_for(release, replicas=3) | {"kubernetes": {"enabled": True}}
    values["workers"]["lent"] = {"borrowed": True, "podSpec": release.pod_spec}
    await release.upgrade(values)
    cluster = await release.settled()
    await scale(release, cluster, 1, replicas=1, minReplicas=1)  # As the bridge would.
    workers = set(release.pods("gpu"))
    others = release.pods().keys() - workers

    release.kubelet.draining |= workers
    values["workers"]["gpu"]["replicas"] = 2
    await release.upgrade(values)
    [surplus] = await release.until(
        lambda: [name for name, pod in release.pods().items() if objects.is_terminating(pod)]
    )

    await release.helm("rollback", NAME)
    await release.until(lambda: len(release.pods("gpu")) == 4)  # It does not wait for the drain.
    release.kubelet.draining.clear()
    assert await release.settled() == cluster
    assert release.pods().keys() - release.pods("gpu").keys() == others
    assert workers - release.pods("gpu").keys() == {surplus}
    assert len(release.pods("gpu")) == 3


async def test_resizing_leaves_the_number_of_workers_to_the_autoscaler(plane, release):
    autoscaled = {"autoscaling": {"enabled": True}}
    await release.upgrade(values_for(release, maxReplicas=4) | autoscaled)
    cluster = await release.settled()
    await scale(release, cluster, 0, replicas=3)  # As the autoscaler would.
    pods = release.pods().keys()

    await release.upgrade(values_for(release, replicas=2, maxReplicas=8) | autoscaled, "--no-hooks")
    lines = []
    await resize.resize(NAME, release.namespace, plane.admin, lines.append)
    assert lines[0] == "Set the size of the group gpu to between 2 and 8."
    assert (await release.settled(), release.pods().keys()) == (cluster, pods)
    group = release.group(cluster, "gpu")
    assert (group["minReplicas"], group["replicas"], group["maxReplicas"]) == (2, 3, 8)

    values = values_for(release, replicas=2, maxReplicas=8) | autoscaled
    values["workers"]["last"] = {"podSpec": release.pod_spec}
    await release.upgrade(values)
    await release.until(lambda: release.pods("last"))
    assert (list(release.clusters), release.pods().keys() > pods) == ([cluster], True)


async def test_resizing_says_if_the_release_or_the_operator_is_missing(plane, monkeypatch):
    with pytest.raises(FmaError, match='"fma-ray" not found'):
        await resize.resize("fma-ray", "default", plane.admin, print)
    service = Release("--set=models.a=org/a").one("RayService")
    service["metadata"]["namespace"] = "default"
    plane.kubectl("create", "-f", "-", stdin=json.dumps(service))
    monkeypatch.setattr(resize, "OPERATOR_TIMEOUT_S", 0)
    with pytest.raises(FmaError, match="operator has not acted on the RayService fma-ray"):
        await resize.resize("fma-ray", "default", plane.admin, print)


async def take_over_the_service(release, values):
    """Upgrade to values with another Service, by following the error that this first gives."""
    with pytest.raises(RuntimeError, match="which KubeRay made") as refusal:
        await release.upgrade(values)
    [command] = re.findall(r"`kubectl (.*)`", str(refusal.value))
    await release.kubectl(*command.split())
    options = ["--take-ownership", *(["--force-conflicts"] if release.helm_version == 4 else [])]
    await release.upgrade(values, *options)


@both_helms
async def test_release_0_1_0_upgrades_with_its_values_and_keeps_its_requesters(plane, release):
    values = values_for(release) | {"kubernetes": {"enabled": True}}
    values["redis"] = {"address": "redis:6379"}
    await release.upgrade(values, chart=RELEASED_CHART)
    old = await release.settled()
    await create_bound_pair(plane, release)
    keys, address = await keys_of(release), release.service["spec"]["clusterIP"]
    if release.helm_version == 4:  # This shows that the double has the write that broke 0.1.0.
        with pytest.raises(RuntimeError, match=r'conflict with "kuberay-operator".*workerGroupSp'):
            await release.upgrade(values | {"models": {"a": "org/b"}}, chart=RELEASED_CHART)

    await release.upgrade(values)
    new = await release.settled()
    assert traffic_goes_to(release) == new != old
    assert all(map(objects.is_ready, release.pods().values()))

    await release.helm("rollback", NAME, "1")
    assert await release.settled() == traffic_goes_to(release) != new

    await take_over_the_service(release, values | {"service": INTERNAL_LOAD_BALANCER})
    last = await release.settled()
    assert traffic_goes_to(release) == last
    assert is_internal_load_balancer(release.service)
    assert (await keys_of(release), release.service["spec"]["clusterIP"]) == (keys, address)
    for name in ("requester", "provider"):
        pod = release.kubelet.pods.items[name]
        assert (names.DUAL in objects.labels(pod), objects.is_terminating(pod)) == (True, False)

    release.kubelet.draining |= release.pods().keys()
    await release.helm("uninstall", NAME)
    with pytest.raises(RuntimeError, match="is still being deleted"):
        await release.upgrade(values)
    release.kubelet.draining.clear()
    await release.until(lambda: not (release.ray_service or release.kubelet.pods.items))
    assert {f"{old}-redis-cleanup", f"{last}-redis-cleanup"} < set(release.kubelet.finished_jobs)
    cluster_wide = "clusterroles,clusterrolebindings,validatingadmissionpolicies"
    assert release.namespace not in await release.kubectl("get", cluster_wide, "-o", "name")


async def test_helm_waits_for_the_gateway_and_every_pod_becomes_ready(release):
    release.operator.services.serve_starts = False
    await release.upgrade(values_for(release))
    await release.until(lambda: release.pods("gpu"))
    with pytest.raises(RuntimeError, match=f"RayService.{release.namespace}.{NAME}"):
        await release.upgrade(values_for(release), "--wait", "--timeout=1s")

    release.operator.services.serve_starts = True
    await release.upgrade(values_for(release), "--wait")
    assert has_condition(await release.api.call("GET", kinds.RAY_SERVICE, NAME), "Ready")
    cluster = await release.settled()
    await release.kubectl("wait", "pods", "--all", "--for=condition=Ready", "--timeout=60s")
    await release.until(lambda: release.clusters[cluster]["status"].get("state") == "ready")


async def test_the_hook_that_waits_fails_until_the_workers_are_ready(plane, release, monkeypatch):
    values = values_for(release, gpus=32)  # No node has that many.
    await release.upgrade(values)
    await release.until(lambda: has_condition(release.ray_service, "Ready"))
    values["upgrade"]["waitSeconds"] = 1
    with pytest.raises(RuntimeError, match=f"{NAME}-wait"):
        await release.upgrade(values)
    assert "0 of 1 workers are Ready" in release.kubelet.problems.pop()

    await release.add_node(gpus=32)
    monkeypatch.setattr(wait, "SETTLE_S", 0)
    await wait.wait(NAME, release.namespace, plane.admin, 60, print)
    assert all(map(objects.is_ready, (await release.api.list(kinds.POD, WORKERS))[0]))


async def test_a_drain_needs_no_force_and_takes_one_worker_at_a_time(release):
    async def evict(name):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = kinds.POD.path(release.namespace, f"{name}/eviction")
        await release.kubectl("create", "--raw", path, "-f", "-", stdin=json.dumps(eviction))

    async def wait_until_one_may_go():
        allowed = "--for=jsonpath={.status.disruptionsAllowed}=1"
        await release.kubectl("wait", f"poddisruptionbudget/{NAME}-gpu", allowed, "--timeout=60s")

    await release.upgrade(values_for(release, replicas=2))
    await release.settled()
    first, second = release.pods("gpu")
    await release.kubectl("cordon", release.node)
    await wait_until_one_may_go()
    await evict(first)
    await release.until(lambda: first not in release.pods() and len(release.pods("gpu")) == 2)
    with pytest.raises(RuntimeError, match="disruption budget"):  # The replacement has no node.
        await evict(second)

    other = await release.add_node()
    await wait_until_one_may_go()
    await release.kubectl("drain", release.node, "--delete-emptydir-data")
    await release.until(lambda: set(map(objects.node_of, release.pods().values())) == {other})
    await release.settled()
