"""Draining a node, with the real `kubectl drain`, and the Pods that an earlier release made."""

import asyncio
import json
from pathlib import Path

import pytest

from k8s_bridge import names, roles
from k8s_bridge.kube import kinds
from k8s_bridge.kube.api import ApiClient
from k8s_bridge.kube.objects import annotations, at, is_terminating, labels, name, node_of, uid
from k8s_bridge.rules import disruptions, nodes, pairs
from k8s_bridge.rules.steps import CreatePod
from k8s_bridge.sharing import scaling_pods
from k8s_bridge.step_runner import StepRunner
from testkit.dual_pods.servers import in_process_server
from testkit.stack import instant

RELEASED_PODS = Path(__file__).with_name("released-pods.json")


def owners(pod):
    found = at(pod, "metadata", "ownerReferences") or []
    return [(owner["kind"], owner["name"], owner.get("controller")) for owner in found]


def assert_lets_its_node_go(provider):
    assert owners(provider) == [("Node", node_of(provider), True)]
    assert annotations(provider)[names.SAFE_TO_EVICT] == "true"
    assert annotations(provider)[names.DAEMON_SET_POD] == "true"


async def drain(plane, node):
    await asyncio.to_thread(plane.kubectl, "drain", node)


async def create_scaling_pod(kube):
    """Create a Pod that waits for KAI, and return its scaling Pod. It fits no node, so it stays."""
    given = {"gpu-fraction": "0.5"}
    spec = {"schedulerName": kube.name, "nodeSelector": {"test": "none"}}
    source = kube.requester_template("source", given, gpus=0, **spec)
    await kube.create(kinds.POD, "source", **source)
    await kube.patch(
        kinds.POD, "source/status", status={"conditions": [scaling_pods.UNSCHEDULABLE]}
    )

    def find():
        return next((pod for pod in kube.pods.values() if names.SCALING_FOR in labels(pod)), None)

    return await kube.until(find)


@pytest.mark.slow
async def test_a_drain_needs_no_force_and_cuts_no_answer(plane, kube, tmp_path):
    await asyncio.to_thread(plane.apply_rbac, kube.name, "--set-json=kubernetes.scaling_pods={}")
    settings = {"scaling_pods": {"scheduler": kube.name}, "image_pull_secrets": ["registry"]}
    async with in_process_server(kube, tmp_path, kubernetes=settings) as fma:
        node = await kube.add_node(4)
        fma.add_launcher(node, gpus=4)
        for model in ("a", "sleeper"):
            await kube.create_config(model)
            await kube.create_replica_set(model)
            await kube.create_replica_set(f"own-{model}", direct=True)
        _, provider = await kube.wait_for_pair("a")
        await kube.wait_for_pair("own-a")
        await asyncio.gather(kube.release("sleeper"), kube.release("own-sleeper"))
        scaling_pod = await create_scaling_pod(kube)
        assert owners(scaling_pod) == [("Lease", names.LEASE, True)]
        assert annotations(scaling_pod) == {names.SAFE_TO_EVICT: "true"}
        assert len(kube.providers()) == 4
        for pod in kube.providers():
            assert_lets_its_node_go(pod)
        assert labels(provider)["app.kubernetes.io/component"] == "launcher"
        for pod in (provider, scaling_pod):
            assert pod["spec"]["imagePullSecrets"] == [{"name": "registry"}]
        await assert_restricted_allows(plane, [provider, scaling_pod])

        async def has_engine(state):
            launchers = (await fma.controller.admin.status()).launchers
            engines = [engine for launcher in launchers for engine in launcher.engines]
            return (state, 1) in [(engine.state, engine.in_flight) for engine in engines]

        stream = asyncio.create_task(kube.ask(provider, stream=True, hold=str(tmp_path / "go")))
        await kube.until(lambda: has_engine("awake"))
        other = await kube.add_node()
        fma.add_launcher(other)
        draining = asyncio.create_task(drain(plane, node))
        await kube.until(lambda: is_terminating(kube.pods[name(provider)]))
        await kube.until(lambda: has_engine("draining"))
        (tmp_path / "go").touch()
        assert (await stream).text.endswith("data: [DONE]\n\n")
        await draining
        for replica_set in ("a", "own-a"):
            assert list(map(node_of, await kube.wait_for_pair(replica_set))) == [other, other]
        await kube.until(lambda: node not in map(node_of, kube.pods.values()))


async def assert_restricted_allows(plane, pods):
    """Have Pod Security judge copies of Pods. They name no user, so that OpenShift can."""
    namespace = f"{pods[0]['metadata']['namespace']}-restricted"
    api = await ApiClient.connect(namespace, plane.admin)
    try:
        enforce = {"pod-security.kubernetes.io/enforce": "restricted"}
        body = {"metadata": {"name": namespace, "labels": enforce}}
        await api.call("POST", kinds.Kind("v1", "namespaces", namespaced=False), body=body)
        await api.call(
            "POST", kinds.Kind("v1", "serviceaccounts"), body={"metadata": {"name": "a"}}
        )
        for pod in pods:
            assert "runAsUser" not in json.dumps(pod["spec"])
            spec = pod["spec"] | {"serviceAccountName": "a"}
            body = {"metadata": {"name": name(pod)}, "spec": spec}
            await api.call("POST", kinds.POD, body=body, query={"dryRun": "All"})
    finally:
        await api.close()


@pytest.mark.slow
async def test_an_engine_is_left_to_its_worker_while_its_node_is_cordoned(plane, kube, tmp_path):
    await kube.create_config("c")
    async with in_process_server(kube, tmp_path, models={"a": instant(), "b": instant()}) as fma:
        node = await kube.add_node()
        fma.add_launcher(node, gpus=1, borrowed=False)
        pid = (await fma.ask("a")).json()["pid"]
        await kube.until(kube.providers)
        await drain(plane, node)
        await fma.ask("b")
        assert (await fma.ask("a")).json()["pid"] == pid
        other = await kube.add_node()
        await kube.create_requester("c", {names.CONFIG: "c"}, gpus=0)
        await kube.wait_for_error("c", "cordoned")
        assert kube.providers() == []
        fma.add_launcher(other, gpus=1, borrowed=False)
        assert node_of((await kube.wait_for_pair("c"))[1]) == other
        await kube.patch(kinds.NODE, node, spec={"unschedulable": False})
        await kube.until(lambda: len(kube.providers()) == 3)


@pytest.mark.slow
async def test_a_requester_that_is_placed_again_during_a_slow_write_gets_one_provider(
    kube, tmp_path, monkeypatch
):
    perform, decide = StepRunner.perform, pairs.decide
    may_write, chosen_nodes, written = asyncio.Event(), set(), []

    def is_binding(step):
        return isinstance(step, CreatePod) and roles.requester_uid(step.pod)

    def decide_and_record(*arguments):
        decision = decide(*arguments)
        chosen_nodes.update(node_of(step.pod) for step in filter(is_binding, decision.steps))
        return decision

    async def perform_slowly(runner, step):
        if is_binding(step):
            written.append(name(step.pod))
            await may_write.wait()
        return await perform(runner, step)

    monkeypatch.setattr(pairs, "decide", decide_and_record)
    monkeypatch.setattr(StepRunner, "perform", perform_slowly)
    await kube.create_config("a")
    async with in_process_server(kube, tmp_path) as fma:
        node, other = await kube.add_node(), await kube.add_node()
        fma.add_launcher(node, gpus=1, borrowed=False)
        await kube.create_requester("a", {names.CONFIG: "a"}, gpus=0, nodeName=other)
        await kube.until(lambda: written)
        fma.add_launcher(other, gpus=1, borrowed=False)
        await kube.patch(kinds.NODE, node, spec={"unschedulable": True})
        await kube.until(lambda: other in chosen_nodes)
        may_write.set()
        _, provider = await kube.wait_for_pair("a")
        assert written == [name(provider)]


@pytest.mark.slow
async def test_the_providers_of_release_0_1_0_are_adopted_and_stay_bound(kube, node, tmp_path):
    """The file has the pairs that its bridge made. Only names and ids are put in."""
    text = RELEASED_PODS.read_text().replace("$NODE", node).replace("$NAMESPACE", kube.name)
    await kube.create_config("a")
    as_bridge = await ApiClient.connect(kube.name, kube.kubeconfig)
    before = []
    for pair in json.loads(text):
        requester = await as_bridge.call("POST", kinds.POD, body=pair["requester"])
        provider = json.loads(json.dumps(pair["provider"]).replace("$UID", uid(requester)))
        before += [requester, await as_bridge.call("POST", kinds.POD, body=provider)]
    await as_bridge.close()
    async with in_process_server(kube, tmp_path) as fma:
        fma.add_launcher(node)
        after = [*await kube.wait_for_pair("a"), *await kube.wait_for_pair("own")]
        assert list(map(uid, after)) == list(map(uid, before))
        assert (await kube.ask(after[1])).json()["model"] == "a"
        await kube.until(lambda: all(map(owners, kube.providers())))
        for requester, provider in (before[:2], before[2:]):
            assert_lets_its_node_go(kube.pods[name(provider)])
            assert roles.requester_uid(kube.pods[name(provider)]) == uid(requester)
        assert labels(kube.pods[name(before[1])])[names.COMPONENT] == "launcher"


def test_a_server_patch_may_keep_the_autoscaler_off_its_node():
    keep = {names.SAFE_TO_EVICT: "false"}
    pod = {"metadata": {"labels": {names.ENGINE: "e"}, "annotations": keep}}
    disruptions.make_evictable(pod, owner=None)
    assert annotations(pod) == keep


@pytest.mark.parametrize(
    "node_spec",
    [
        {"unschedulable": True},
        {"taints": [{"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}]},
    ],
)
def test_a_borrowed_worker_that_a_drain_evicts_is_not_replaced(node_spec):
    container = {"env": [{"name": "FMA_BORROWED_GPUS", "value": "true"}]}
    spec = {"containers": [container], "tolerations": [{"operator": "Exists"}]}
    group = {"groupName": "g", "template": {"spec": spec}}
    cluster = {"metadata": {"name": "ray"}, "spec": {"workerGroupSpecs": [group]}}
    node = {"metadata": {}, "spec": node_spec, "status": {"allocatable": {names.GPU: "1"}}}

    def replicas(**metadata):
        metadata |= {"name": "w", "labels": {names.RAY_CLUSTER: "ray", names.RAY_GROUP: "g"}}
        worker = {"metadata": metadata, "spec": {"nodeName": "n"}}
        [patch] = nodes.size_borrowed_groups(cluster, {"n": node}, [worker])
        return next(each["value"] for each in patch.body if each["path"].endswith("/replicas"))

    assert replicas() == 1
    assert replicas(deletionTimestamp="2026-01-01T00:00:00Z") == 0
