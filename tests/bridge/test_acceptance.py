"""Two nodes with two GPUs each, and a sleeper limit of 2. Every Pod's program is a process."""

import pytest

from k8s_bridge import kinds, names
from k8s_bridge.objects import annotations, at, finalizers, labels, name, node_of, uid
from testkit.dual_pods import errors_of, namespace, platform

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("direct", [False, True], ids=["launcher-backed", "direct"])
async def test_the_whole_sequence(plane, tmp_path, direct):
    budgets = {"sleepers_per_gpu": 2}
    async with namespace(plane, tmp_path) as k, platform(k, tmp_path, budgets=budgets) as fma:
        nodes = [await k.add_node(), await k.add_node()]
        for node in nodes if not direct else ():
            fma.add_launcher(node)

        async def new_set(number):
            if not direct:
                await k.config(f"set{number}")
            await k.replica_set(f"set{number}", direct=direct)

        # A requester appears.
        await new_set(1)
        if direct:
            await k.error("set1", "neither the ConfigMap gpu-map nor a launcher gives the index")
            assert k.providers() == []
            await k.gpu_map(*nodes)
        requester, provider = await k.pair("set1")
        assert annotations(provider)[names.REQUESTER] == f"{uid(requester)} {name(requester)}"
        assert (finalizers(requester), finalizers(provider)) == (
            [names.REQUESTER],
            [names.PROVIDER],
        )
        assert annotations(requester)[names.STATUS] == '{"Errors":null}'
        gpus = {annotations(pod)[names.ACCELERATORS] for pod in (requester, provider)}
        assert (gpus, node_of(provider)) == ({f"cpu-{node_of(requester)}-0"}, node_of(requester))
        [container] = provider["spec"]["containers"]
        if direct:
            assert name(provider).startswith(f"{name(requester)}-dual-")
            env = {entry["name"]: entry["value"] for entry in container["env"]}
            assert (env["NODE"], env["CUDA_VISIBLE_DEVICES"]) == (node_of(requester), "0")
            assert at(container, "resources", "limits", names.GPU) == "0"
        else:
            assert labels(requester)[names.INSTANCE] in await fma.engines()
            assert labels(provider)[names.NODE_NAME] == node_of(provider)
            await k.until(lambda: labels(k.pods[name(provider)]).get("serves") == "it")
            assert (await k.ask(provider)).json()["model"] == "set1"

        # Its node is deleted.
        await k.kubelet.remove_node(node_of(requester))
        await k.gone(requester, provider)
        old, (requester, provider) = requester, await k.pair("set1")
        assert node_of(requester) == node_of(provider) != node_of(old)

        # It is scaled to 0, and to 1.
        assert uid(await k.rest("set1")) == uid(provider)
        if not direct:
            assert (await k.ask(provider)).status_code == 503
        await k.scale("set1", 1)
        requester, again = await k.pair("set1")
        assert uid(again) == uid(provider)
        if direct:
            calls = (await k.ask(provider, "/wake_up")).json()["calls"]
            assert calls[:-1] == ["/sleep?level=1&mode=wait", "/wake_up"]

        # Its provider is deleted.
        await k.delete(provider)
        await k.gone(requester, provider)
        requester, provider = await k.pair("set1")

        # Three more come and go on the other GPU. A fourth costs the first of them its provider.
        sleepers = []
        for number in (2, 3, 4):
            await new_set(number)
            sleepers.append(await k.rest(f"set{number}"))
        assert set(map(uid, k.providers(sleeping=True))) == set(map(uid, sleepers))
        await new_set(5)
        await k.pair("set5")
        await k.gone(sleepers[0])
        assert set(map(uid, k.providers(sleeping=True))) == set(map(uid, sleepers[1:]))
        assert (uid((await k.pair("set1"))[1]), errors_of(requester)) == (uid(provider), [])

        async def recorded():
            reasons = {event["reason"] for event in (await k.api.list(kinds.EVENT))[0]}
            return reasons >= {"Bound", "Starting", "Waking", "Sleeping", "Evicted"}

        await k.until(recorded)
