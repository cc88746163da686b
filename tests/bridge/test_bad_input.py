"""A user's mistake shows as one clear line on that Pod, and goes away when it is fixed."""

import pytest

from k8s_bridge import names
from k8s_bridge.kube import kinds
from k8s_bridge.kube.api import ApiClient, ApiError
from k8s_bridge.kube.objects import (
    annotations,
    finalizers,
    is_ready,
    labels,
    name,
    node_of,
    restart_count,
    uid,
)
from k8s_bridge.programs import requester as stub_program
from testkit.dual_pods.namespace import SERVER_PATCH, errors_of
from testkit.dual_pods.servers import in_process_server

pytestmark = pytest.mark.slow

# Each case has the requester's annotations, and a part of the error that they cause.
MISTAKES = {
    "both": ({names.CONFIG: "good", names.PATCH: SERVER_PATCH}, "it has both"),
    "missing": ({names.CONFIG: "absent"}, "there is no InferenceServerConfig 'absent'"),
    "invalid": ({names.CONFIG: "invalid"}, "options: cannot hold --middleware"),
    "fraction": ({names.CONFIG: "good", "gpu-fraction": "NaN"}, "gpu-fraction: 'NaN' should be"),
    "port": ({names.CONFIG: "good", names.ADMIN_PORT: "x"}, "admin-port should be a port number"),
    "silent": ({names.CONFIG: "good", names.ADMIN_PORT: "1"}, "its stub does not answer"),
    "yaml": ({names.PATCH: "spec: [\n"}, "server-patch: line 2: not valid YAML"),
    "template": ({names.PATCH: "a: {{ .Secret }}"}, "{{ .Secret }} is not {{ .NodeName }}"),
    "field": ({names.PATCH: "spec: {contaners: []}"}, 'unknown field "spec.contaners"'),
    "type": ({names.PATCH: "spec: {restartPolicy: [1]}"}, "restartPolicy"),
    "key": ({names.PATCH: "spec: {containers: [{image: x}]}"}, "merge key"),
    "refused": ({names.PATCH: SERVER_PATCH + "  serviceAccountName: absent"}, "was not created"),
}


async def test_bad_requesters_delay_no_good_one_and_each_can_be_fixed(kube, tmp_path):
    await kube.create_config("good")
    await kube.create_config("invalid", options="--model a --middleware mine")
    async with in_process_server(kube, tmp_path) as fma:
        fma.add_launcher(await kube.add_node(13), gpus=13)
        for case, (given, _) in MISTAKES.items():
            await kube.create_requester(case, given)
        await kube.create_requester("good", {names.CONFIG: "good"})
        await kube.wait_for_pair("good")
        for case, (_, expected) in MISTAKES.items():
            await kube.wait_for_error(case, expected)
            [line] = errors_of(kube.pods[case])
            assert "\n" not in line
            assert len(line) < 300, line
            assert not is_ready(kube.pods[case])
        for case, (given, _) in MISTAKES.items():
            fixed = {names.CONFIG: "good"} if names.CONFIG in given else {names.PATCH: SERVER_PATCH}
            replacement = dict.fromkeys(given) | fixed  # None removes an annotation.
            await kube.patch(kinds.POD, case, metadata={"annotations": replacement})
        for case in MISTAKES:
            await kube.wait_for_pair(case)


async def test_a_requester_waits_for_a_node_a_config_and_a_launcher(kube, tmp_path):
    async with in_process_server(kube, tmp_path) as fma:
        await kube.create_replica_set("a")
        await kube.wait_for_error("a", "there is no InferenceServerConfig")
        await kube.create_config("a", launcher_config="late")
        await kube.wait_for_error("a", "there is no LauncherConfig 'late'")
        await kube.create(kinds.LAUNCHER_CONFIG, "late", "LauncherConfig", spec={})
        await kube.wait_for_error("a", "it has no node yet")
        node = await kube.add_node()
        await kube.wait_for_error("a", f"no launcher is up on the node {node} yet")
        fma.add_launcher(node)
        assert errors_of((await kube.wait_for_pair("a"))[0]) == []


async def test_a_gpu_that_the_launcher_does_not_know_is_reported(kube, tmp_path):
    await kube.create_config("a")
    async with in_process_server(kube, tmp_path) as fma:
        fma.add_launcher(await kube.add_node(2), gpus=1)
        await kube.create_requester("first", {names.CONFIG: "a"})
        await kube.wait_for_pair("first")
        await kube.create_requester("second", {names.CONFIG: "a"})
        await kube.wait_for_error("second", "does not know the GPU")


async def test_cordoning_a_node_deletes_only_its_unbound_requesters(kube, fma, node):
    await kube.create_config("a")
    await kube.create_replica_set("a")
    stuck = await kube.create_requester("stuck", {names.CONFIG: "absent"})
    bound, _ = await kube.wait_for_pair("a")
    await kube.until(lambda: any(map(node_of, kube.requesters("stuck"))))
    await kube.patch(kinds.NODE, node, spec={"unschedulable": True})
    await kube.wait_until_gone(stuck)
    assert uid((await kube.wait_for_pair("a"))[0]) == uid(bound)


async def test_two_providers_for_one_requester_are_reported_and_both_released(kube, fma):
    await kube.create_config("a")
    await kube.create_replica_set("a")
    requester, provider = await kube.wait_for_pair("a")
    metadata = {
        "name": "twin",
        "labels": labels(provider) | {names.ENGINE: "twin"},
        "annotations": annotations(provider),
        "finalizers": finalizers(provider),
    }
    as_bridge = await ApiClient.connect(kube.name, kube.kubeconfig)
    body = {"metadata": metadata, "spec": provider["spec"]}
    twin = await as_bridge.call("POST", kinds.POD, body=body)
    await as_bridge.close()
    await kube.wait_for_error("a", f"more than one provider is bound to it: {name(provider)}, twin")
    assert len(await fma.engine_pids()) == 1
    await kube.scale("a", 0)
    await kube.wait_until_gone(requester, twin)


async def test_the_optional_memory_check_delays_a_wake_and_says_why(kube, tmp_path, monkeypatch):
    used = {"mib": 8193}
    monkeypatch.setattr(stub_program, "used_mib", lambda ids: dict.fromkeys(ids, used["mib"]))
    options = {"kubernetes": {"check_gpu_memory": True}, "budgets": {"sleepers_per_gpu": 2}}
    await kube.create_config("a")
    async with in_process_server(kube, tmp_path, **options) as fma:
        fma.add_launcher(await kube.add_node())
        await kube.create_replica_set("a")
        await kube.release("a")
        await kube.scale("a", 1)
        await kube.wait_for_error("a", "over 8192 MiB of cpu-")
        assert len(kube.providers(sleeping=True)) == 1
        used["mib"] = 8192
        await kube.wait_for_pair("a")


async def test_a_direct_provider_that_restarts_is_kept_while_bound_and_deleted_if_not(kube, fma):
    await kube.create_replica_set("own", direct=True)
    _, provider = await kube.wait_for_pair("own")
    kube.kubelet.crash(name(provider))
    await kube.until(lambda: restart_count(kube.pods[name(provider)]))
    assert uid((await kube.wait_for_pair("own"))[1]) == uid(provider)
    await kube.release("own")
    # Its server would come back awake, on a GPU that its requester no longer holds.
    kube.kubelet.unready.add(name(provider))  # As while a real server loads.
    kube.kubelet.crash(name(provider))
    await kube.wait_until_gone(provider)


async def test_a_sleeper_whose_provider_has_failed_is_replaced(kube, fma):
    await kube.create_config("a")
    await kube.create_replica_set("a")
    failed = await kube.release("a")
    await kube.patch(kinds.POD, f"{name(failed)}/status", status={"phase": "Failed"})
    await kube.scale("a", 1)
    await kube.wait_for_pair("a")
    await kube.wait_until_gone(failed)


async def test_only_the_bridge_may_change_what_it_manages(kube, fma):
    await kube.create_config("a")
    await kube.create_replica_set("a")
    requester, provider = await kube.wait_for_pair("a")
    attempts = [
        (provider, {"labels": {names.SLEEPING: "true"}}, "only fma-ray may set the label"),
        (provider, {"annotations": {names.REQUESTER: None}}, "only fma-ray may set the annotation"),
        (requester, {"annotations": {names.STATUS: "{}"}}, "only fma-ray may set the annotation"),
        (requester, {"annotations": {names.CONFIG: "b"}}, "cannot change while the Pod is bound"),
    ]
    for pod, metadata, message in attempts:
        for path in (name(pod), f"{name(pod)}/status"):
            with pytest.raises(ApiError, match=message):
                await kube.patch(kinds.POD, path, metadata=metadata)
    with pytest.raises(ApiError, match="only fma-ray may set the annotation"):
        await kube.create_requester("forged", {names.REQUESTER: "x y"})
    changed = await kube.patch(kinds.POD, name(provider), metadata={"annotations": {"mine": "1"}})
    assert annotations(changed)["mine"] == "1"
