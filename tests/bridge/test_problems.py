"""What goes wrong becomes an Event and a note in `fma status`, which clears with its cause."""

import pytest

from fma_ray.config import Config
from k8s_bridge import names, roles
from k8s_bridge.kube import events, kinds, workqueue
from k8s_bridge.kube.api import ApiError
from k8s_bridge.kube.objects import labels, name, uid
from k8s_bridge.rules import providers
from k8s_bridge.sharing import scaling_pods
from testkit.dual_pods.servers import in_process_server
from testkit.stack import instant

pytestmark = pytest.mark.slow

ADMISSION = "admissionregistration.k8s.io/v1"
POLICY = kinds.Kind(ADMISSION, "validatingadmissionpolicies", namespaced=False)
BINDING = kinds.Kind(ADMISSION, "validatingadmissionpolicybindings", namespaced=False)


async def notes(fma):
    return (await fma.controller.admin.status()).notes


async def wait_for_note(kube, fma, *texts):
    async def noted():
        return any(all(text in note for text in texts) for note in await notes(fma))

    await kube.until(noted)


async def wait_for_no_notes(kube, fma):
    async def none():
        return not await notes(fma)

    await kube.until(none)


async def wait_for_warning(kube, reason, kind, name_part=""):
    async def found():
        return [
            event
            for event in await kube.list_all(kinds.EVENT)
            if (event["type"], event["reason"]) == ("Warning", reason)
            and event["involvedObject"]["kind"] == kind
            and name_part in event["involvedObject"]["name"]
        ]

    return (await kube.until(found))[0]


async def refuse(kube, policy, operations, resources):
    """Have an admission policy refuse these writes of the bridge's. Return once it is in force."""
    policy = f"{policy}-{kube.name}"
    rule = {"apiGroups": ["*"], "apiVersions": ["*"], "operations": operations}
    is_spared = (
        f"!request.userInfo.username.startsWith('system:serviceaccount:{kube.name}:fma')"
        f" && request.name != '{policy}'"
    )
    probes = rule | {"operations": ["CREATE"], "resources": ["configmaps"]}
    spec = {
        "matchConstraints": {"resourceRules": [rule | {"resources": resources}, probes]},
        "validations": [{"expression": is_spared, "message": "not today"}],
    }
    await kube.create(POLICY, policy, "ValidatingAdmissionPolicy", spec=spec)
    spec = {"policyName": policy, "validationActions": ["Deny"]}
    await kube.create(BINDING, policy, "ValidatingAdmissionPolicyBinding", spec=spec)

    async def is_in_force():
        body = {"metadata": {"name": policy}}
        try:
            await kube.api.call("POST", kinds.CONFIG_MAP, body=body, query={"dryRun": "All"})
        except ApiError as error:
            return policy in str(error)
        return False

    await kube.until(is_in_force)
    return policy


async def test_each_kind_of_refused_write_is_reported_until_it_succeeds(kube, fma, monkeypatch):
    monkeypatch.setattr(workqueue, "_MAX_BACKOFF_S", 0.5)
    monkeypatch.setattr(events, "_RETRY_REFUSED_AFTER_S", 0.5)
    resources = ["pods", "inferenceserverconfigs/status", "events"]
    policy = await refuse(kube, "fma-immutable-fields", ["UPDATE"], resources)
    await kube.create_config("a")
    requester = await kube.create_requester("a", {names.CONFIG: "a"})
    await wait_for_note(kube, fma, "update pods/a: ", policy, "not today", "from-llm-d.md")
    await wait_for_note(kube, fma, "update the status of inferenceserverconfigs/a: ")
    event = await wait_for_warning(kube, "WriteRefused", "Pod")
    assert (event["involvedObject"]["uid"], policy in event["message"]) == (uid(requester), True)
    await wait_for_warning(kube, "WriteRefused", "InferenceServerConfig")
    await wait_for_note(kube, fma, "cannot record Events", "not today")  # It cannot count them.
    await kube.create_config("later")  # A refused Event holds no other back.
    await wait_for_warning(kube, "WriteRefused", "InferenceServerConfig", "later")
    await kube.api.call("DELETE", BINDING, policy)
    await kube.wait_for_pair("a")
    await wait_for_no_notes(kube, fma)


async def test_a_refused_pod_is_reported_until_it_is_not_wanted(plane, kube, tmp_path):
    plane.apply_rbac(kube.name, "--set-json=kubernetes.scaling_pods={}")
    await refuse(kube, "no-pods", ["CREATE"], ["pods"])
    settings = {"scaling_pods": {"scheduler": kube.name}}
    async with in_process_server(
        kube, tmp_path, kubernetes=settings, models={"a": instant()}
    ) as fma:
        fma.add_launcher(await kube.add_node(), gpus=1, borrowed=False)
        given = {"gpu-fraction": "0.5"}
        template = kube.requester_template("source", given, gpus=0, schedulerName=kube.name)
        source = await kube.create(kinds.POD, "source", **template)
        unschedulable = {"conditions": [scaling_pods.UNSCHEDULABLE]}
        await kube.patch(kinds.POD, "source/status", status=unschedulable)
        await fma.ask("a")
        for pod in ("fma-a-", f"{kube.name}-source-"):
            await wait_for_warning(kube, "WriteRefused", "Pod", pod)
            await wait_for_note(kube, fma, f"create pods/{pod}", "not today")
        await kube.delete(source)
        await fma.controller_proxy.stop("a")
        await wait_for_no_notes(kube, fma)


async def test_a_provider_that_the_kubelet_rejects_costs_no_requester(kube, fma, monkeypatch):
    monkeypatch.setattr(providers, "RETRY_REJECTED_AFTER_S", 3600)
    kube.kubelet.rejects = roles.is_provider
    await kube.create_config("a")
    await kube.create_replica_set("a")
    await kube.create_replica_set("own", direct=True)
    first = []
    for replica_set in ("a", "own"):
        await kube.wait_for_error(replica_set, "OutOfpods: Node didn't have enough resource")
        first += kube.requesters(replica_set)
        await wait_for_warning(kube, "ProviderRejected", "Pod", name(first[-1]))
    for provider in kube.providers():
        await wait_for_note(kube, fma, "rejected the provider", name(provider), "OutOfpods")
    kube.kubelet.rejects = lambda _: False
    monkeypatch.setattr(providers, "RETRY_REJECTED_AFTER_S", 0)
    await fma.kill_bridge()  # The next one decides about every Pod again, with the shorter wait.
    fma.start_bridge()
    for replica_set, requester in zip(("a", "own"), first, strict=True):
        bound, provider = await kube.wait_for_pair(replica_set)
        assert (uid(bound), labels(bound)[names.DUAL]) == (uid(requester), name(provider))
    await wait_for_no_notes(kube, fma)


async def test_a_name_that_an_apply_takes_is_reported_until_it_is_given_back(kube, fma):
    async def apply(**models):
        await fma.controller.admin.apply(
            Config.model_validate({**fma.config.model_dump(), "models": models})
        )

    await kube.create_config("a")
    await kube.create_config("b", options="--model org/b")
    assert await kube.wait_for_status(kinds.SERVER_CONFIG, "b") == []
    await apply(a=instant(aliases=["org/b"]))
    await wait_for_note(kube, fma, "InferenceServerConfig a and", "'a'", "gets no engine")
    await wait_for_note(kube, fma, "InferenceServerConfig b and", "'org/b'", "the gateway serves")
    for server_config in "ab":
        await wait_for_warning(kube, "NameConflict", "InferenceServerConfig", server_config)
    assert (
        "rename one" in (await kube.until(lambda: kube.status_errors(kinds.SERVER_CONFIG, "a")))[0]
    )
    await kube.api.call("DELETE", kinds.SERVER_CONFIG, "b")
    await apply(other=instant(aliases=["org/b"]))
    await wait_for_no_notes(kube, fma)
