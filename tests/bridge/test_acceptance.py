"""The dual-Pods protocol from end to end, with every Pod's program running as a process.

The cluster has two nodes with two GPUs each, and a GPU may have two sleepers.
"""

import pytest

from k8s_bridge import names
from k8s_bridge.kube import kinds
from k8s_bridge.kube.objects import annotations, at, finalizers, labels, name, node_of, uid
from testkit.dual_pods.namespace import errors_of, namespace
from testkit.dual_pods.servers import in_process_server

pytestmark = pytest.mark.slow


def check_binding(requester, provider):
    assert annotations(provider)[names.REQUESTER] == f"{uid(requester)} {name(requester)}"
    assert finalizers(requester) == [names.REQUESTER_FINALIZER]
    assert finalizers(provider) == [names.PROVIDER_FINALIZER]
    assert annotations(requester)[names.STATUS] == '{"Errors":null}'
    assert node_of(provider) == node_of(requester)
    for pod in (requester, provider):
        assert annotations(pod)[names.ACCELERATORS] == f"cpu-{node_of(requester)}-0"


def check_direct_provider(requester, provider):
    assert name(provider).startswith(f"{name(requester)}-dual-")
    [container] = provider["spec"]["containers"]
    env = {entry["name"]: entry["value"] for entry in container["env"]}
    assert (env["NODE"], env["CUDA_VISIBLE_DEVICES"]) == (node_of(requester), "0")
    assert at(container, "resources", "limits", names.GPU) == "0"


async def check_launcher_backed_provider(kube, fma, requester, provider):
    assert len(provider["spec"]["containers"]) == 1
    assert labels(requester)[names.INSTANCE] in await fma.engine_pids()
    assert labels(provider)[names.NODE_NAME] == node_of(provider)
    await kube.until(lambda: labels(kube.pods[name(provider)]).get("serves") == "it")
    assert (await kube.ask(provider)).json()["model"] == "set1"


@pytest.mark.parametrize("direct", [False, True], ids=["launcher-backed", "direct"])
async def test_a_requester_is_bound_moved_released_and_evicted(plane, tmp_path, direct):
    async with (
        namespace(plane, tmp_path) as kube,
        in_process_server(kube, tmp_path, budgets={"sleepers_per_gpu": 2}) as fma,
    ):
        nodes = [await kube.add_node(), await kube.add_node()]
        if not direct:
            for node in nodes:
                fma.add_launcher(node)

        async def new_set(number):
            if not direct:
                await kube.create_config(f"set{number}")
            await kube.create_replica_set(f"set{number}", direct=direct)

        # A requester appears.
        await new_set(1)
        if direct:
            await kube.wait_for_error("set1", "neither the ConfigMap gpu-map nor a launcher gives")
            assert kube.providers() == []
            await kube.create_gpu_map(*nodes)
        requester, provider = await kube.wait_for_pair("set1")
        check_binding(requester, provider)
        if direct:
            check_direct_provider(requester, provider)
        else:
            await check_launcher_backed_provider(kube, fma, requester, provider)

        # Its node is deleted.
        lost_node = node_of(requester)
        await kube.kubelet.remove_node(lost_node)
        await kube.wait_until_gone(requester, provider)
        requester, provider = await kube.wait_for_pair("set1")
        assert node_of(requester) == node_of(provider) != lost_node

        # It is scaled to 0 and back to 1, and gets the same provider again.
        assert uid(await kube.release("set1")) == uid(provider)
        if not direct:
            assert (await kube.ask(provider)).status_code == 503
        await kube.scale("set1", 1)
        requester, again = await kube.wait_for_pair("set1")
        assert uid(again) == uid(provider)
        if direct:
            calls = (await kube.ask(provider, "/wake_up")).json()["calls"]
            assert calls[:-1] == ["/sleep?level=1&mode=wait", "/wake_up"]

        # Its provider is deleted.
        await kube.delete(provider)
        await kube.wait_until_gone(requester, provider)
        requester, provider = await kube.wait_for_pair("set1")

        # Three more come and go on the other GPU. A fourth has the oldest sleeper evicted.
        sleepers = []
        for number in (2, 3, 4):
            await new_set(number)
            sleepers.append(await kube.release(f"set{number}"))
        assert set(map(uid, kube.providers(sleeping=True))) == set(map(uid, sleepers))
        await new_set(5)
        await kube.wait_for_pair("set5")
        await kube.wait_until_gone(sleepers[0])
        assert set(map(uid, kube.providers(sleeping=True))) == set(map(uid, sleepers[1:]))
        _, undisturbed = await kube.wait_for_pair("set1")
        assert (uid(undisturbed), errors_of(requester)) == (uid(provider), [])

        async def has_every_kind_of_event():
            reasons = {event["reason"] for event in await kube.list_all(kinds.EVENT)}
            return reasons >= {"Bound", "Starting", "Waking", "Sleeping", "Evicted"}

        await kube.until(has_every_kind_of_event)
