"""Each mistake is one clear line on its own Pod, which clears when it is mended."""

import copy

import pytest

from k8s_bridge import kinds, names
from k8s_bridge.api import Api, ApiError
from k8s_bridge.objects import annotations, is_ready, name, uid
from k8s_bridge.programs import requester as stub_program
from testkit.dual_pods import PATCH, errors_of, platform

pytestmark = pytest.mark.slow

GOOD_PATCH = PATCH.replace("set: null, ", "")
MISTAKES = {
    "both": ({names.CONFIG: "good", names.PATCH: GOOD_PATCH}, "it has both"),
    "missing": ({names.CONFIG: "absent"}, "there is no InferenceServerConfig 'absent'"),
    "invalid": ({names.CONFIG: "invalid"}, "options: cannot hold --middleware"),
    "part": ({names.CONFIG: "good", "gpu-fraction": "NaN"}, "gpu-fraction: 'NaN' should be"),
    "port": ({names.CONFIG: "good", names.ADMIN_PORT: "x"}, "admin-port should be a port number"),
    "silent": ({names.CONFIG: "good", names.ADMIN_PORT: "1"}, "its stub does not answer"),
    "yaml": ({names.PATCH: "spec: [\n"}, "server-patch: line 2: not valid YAML"),
    "template": ({names.PATCH: "a: {{ .Secret }}"}, "{{ .Secret }} is not {{ .NodeName }}"),
    "field": ({names.PATCH: "spec: {contaners: []}"}, 'unknown field "spec.contaners"'),
    "type": ({names.PATCH: "spec: {restartPolicy: [1]}"}, "restartPolicy"),
    "key": ({names.PATCH: "spec: {containers: [{image: x}]}"}, "merge key"),
    "refused": ({names.PATCH: GOOD_PATCH + "  serviceAccountName: absent"}, "was not created"),
}


async def test_many_bad_requesters_at_once_delay_no_good_one_and_each_can_be_mended(k, tmp_path):
    await k.config("good")
    await k.config("invalid", options="--model a --middleware mine")
    async with platform(k, tmp_path) as fma:
        fma.add_launcher(await k.add_node(13), gpus=13)
        for case, (asks, _) in MISTAKES.items():
            await k.requester(case, asks)
        await k.requester("good", {names.CONFIG: "good"})
        await k.pair("good")
        for case, (_, expected) in MISTAKES.items():
            await k.error(case, expected)
            [line] = errors_of(k.pods[case])
            assert ("\n" not in line, len(line) < 300, is_ready(k.pods[case])) == (
                True,
                True,
                False,
            ), line
        for case, (asks, _) in MISTAKES.items():
            mended = {names.CONFIG: "good"} if names.CONFIG in asks else {names.PATCH: GOOD_PATCH}
            await k.patch(kinds.POD, case, metadata={"annotations": dict.fromkeys(asks) | mended})
        for case in MISTAKES:
            await k.pair(case)
            await k.until(lambda case=case: errors_of(k.pods[case]) == [])


async def test_a_requester_waits_for_a_node_a_config_and_a_launcher_in_turn(k, tmp_path):
    async with platform(k, tmp_path) as fma:
        await k.replica_set("a")
        await k.error("a", "there is no InferenceServerConfig")
        await k.config("a", family="late")
        await k.error("a", "there is no LauncherConfig 'late'")
        await k.create(kinds.LAUNCHER_CONFIG, "late", "LauncherConfig", spec={})
        await k.error("a", "it has no node yet")
        node = await k.add_node()
        await k.error("a", f"no launcher is up on the node {node} yet")
        fma.add_launcher(node)
        assert errors_of((await k.pair("a"))[0]) == []


async def test_a_gpu_that_the_launcher_does_not_know(k, tmp_path):
    await k.config("a")
    async with platform(k, tmp_path) as fma:
        fma.add_launcher(await k.add_node(2), gpus=1)
        await k.requester("first", {names.CONFIG: "a"})
        await k.pair("first")
        await k.requester("second", {names.CONFIG: "a"})
        await k.error("second", "does not know the GPU")


async def test_an_unbound_requester_on_a_cordoned_node_is_deleted_and_a_bound_one_stays(k, fma):
    await k.config("a")
    await k.replica_set("a")
    stuck = await k.requester("stuck", {names.CONFIG: "absent"})
    bound, _ = await k.pair("a")
    await k.until(lambda: "nodeName" in k.pods["stuck"]["spec"])
    await k.patch(kinds.NODE, fma.node, spec={"unschedulable": True})
    await k.gone(stuck)
    assert uid((await k.pair("a"))[0]) == uid(bound)


async def test_two_providers_for_one_requester_are_reported_and_both_let_go(k, fma):
    await k.config("a")
    await k.replica_set("a")
    requester, provider = await k.pair("a")
    twin = {
        key: copy.deepcopy(provider["metadata"][key])
        for key in ("labels", "annotations", "finalizers")
    }
    twin["labels"][names.ENGINE] = "twin"
    as_bridge = await Api.connect(k.name, k.kubeconfig)
    await as_bridge.call(
        "POST", kinds.POD, "", {"metadata": twin | {"name": "twin"}, "spec": provider["spec"]}
    )
    await as_bridge.close()
    await k.error("a", f"more than one provider is bound to it: {name(provider)}, twin")
    assert len(await fma.engines()) == 1
    await k.scale("a", 0)
    await k.gone(requester, k.pods["twin"])


async def test_the_optional_memory_check_holds_a_wake_and_says_why(k, tmp_path, monkeypatch):
    used = {"mib": 8193}
    monkeypatch.setattr(stub_program, "used_mib", lambda ids: dict.fromkeys(ids, used["mib"]))
    options = {"kubernetes": {"check_gpu_memory": True}, "budgets": {"sleepers_per_gpu": 2}}
    await k.config("a")
    async with platform(k, tmp_path, **options) as fma:
        fma.add_launcher(await k.add_node())
        await k.replica_set("a")
        await k.rest("a")
        await k.scale("a", 1)
        await k.error("a", "over 8192 MiB of cpu-")
        assert len(k.providers(sleeping=True)) == 1
        used["mib"] = 8192
        await k.pair("a")


async def test_a_direct_provider_that_restarts_is_relayed_and_kept_asleep(k, fma):
    await k.replica_set("own", direct=True)
    _, provider = await k.pair("own")
    crash = k.kubelet.crashes[name(provider)]
    crash.set()
    await k.until(lambda: k.pods[name(provider)]["status"]["containerStatuses"][0]["restartCount"])
    assert uid((await k.pair("own"))[1]) == uid(provider)
    await k.until(lambda: errors_of(k.of_set("own")[0]) == [])
    await k.rest("own")
    crash.set()  # It would come back awake, on a GPU that is no longer its own.
    await k.gone(provider)


async def test_a_sleeper_whose_provider_has_failed_is_replaced(k, fma):
    await k.config("a")
    await k.replica_set("a")
    failed = await k.rest("a")
    await k.patch(kinds.POD, f"{name(failed)}/status", status={"phase": "Failed"})
    await k.scale("a", 1)
    await k.pair("a")
    await k.gone(failed)


async def test_only_the_bridge_may_change_what_it_manages(k, fma):
    await k.config("a")
    await k.replica_set("a")
    requester, provider = await k.pair("a")
    attempts = [
        (provider, {"labels": {names.SLEEPING: "true"}}, "only fma-ray may set the label"),
        (provider, {"annotations": {names.REQUESTER: None}}, "only fma-ray may set the annotation"),
        (requester, {"annotations": {names.STATUS: "{}"}}, "only fma-ray may set the annotation"),
        (requester, {"annotations": {names.CONFIG: "b"}}, "cannot change while the Pod is bound"),
    ]
    for pod, metadata, said in attempts:
        for route in (name(pod), f"{name(pod)}/status"):
            with pytest.raises(ApiError, match=said):
                await k.patch(kinds.POD, route, metadata=metadata)
    with pytest.raises(ApiError, match="only fma-ray may set the annotation"):
        await k.requester("forged", {names.REQUESTER: "x y"})
    changed = await k.patch(kinds.POD, name(provider), metadata={"annotations": {"mine": "1"}})
    assert annotations(changed)["mine"] == "1"
