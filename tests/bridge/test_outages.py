"""The bridge, the controller and the API server, each going away and coming back."""

import asyncio
import signal

import pytest

from fma_ray.controller import controller
from fma_ray.errors import FmaError
from k8s_bridge import kinds, lease, names
from k8s_bridge.executor import Executor
from k8s_bridge.objects import finalizers, labels, name, uid
from k8s_bridge.rules import pairs
from k8s_bridge.uninstall import uninstall
from testkit.dual_pods import platform
from testkit.stack import instant

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("direct", [False, True], ids=["launcher-backed", "direct"])
@pytest.mark.parametrize("victim", ["bridge", "controller"])
async def test_a_kill_after_every_step_leads_to_the_same_end(k, fma, monkeypatch, victim, direct):
    perform, seen, kills = Executor.perform, [], asyncio.Queue()

    async def perform_and_die(self, step):
        result = await perform(self, step)
        if step not in seen:
            seen.append(step)
            kills.put_nowait(dead := asyncio.Event())
            await dead.wait()  # A bridge never learns that this step worked.
        return result

    async def killer():
        while dead := await kills.get():
            if victim == "bridge":
                await fma.kill_bridge()
                fma.start_bridge()
            else:
                await fma.restart_controller()
            dead.set()

    monkeypatch.setattr(Executor, "perform", perform_and_die)
    killing = asyncio.create_task(killer())
    await k.config("a")
    await k.replica_set("a", direct=direct)
    first = await k.rest("a")
    engines = await fma.engines()
    await k.scale("a", 1)
    requester, provider = await k.pair("a")
    assert (uid(provider), await fma.engines(), len(engines)) == (uid(first), engines, 1 - direct)
    await k.delete(provider)
    await k.gone(requester, provider)
    last = await k.rest("a")
    killing.cancel()
    assert list(k.pods) == [name(last)]
    assert list(await fma.engines()) == [labels(last)[names.ENGINE]] * (not direct)
    assert len(seen) > 20


def count_writes(monkeypatch):
    writes, write = [], Executor.write
    monkeypatch.setattr(
        Executor, "write", lambda self, *a, **o: writes.append(a) or write(self, *a, **o)
    )
    return writes


async def renewals(k, count):
    for _ in range(count):
        before = await k.api.call("GET", kinds.LEASE, names.LEASE)

        async def renewed(before=before):
            return await k.api.call("GET", kinds.LEASE, names.LEASE) != before

        await k.until(renewed)


async def test_a_settled_cluster_gets_no_write_but_the_lease_even_from_a_new_bridge(
    k, fma, monkeypatch
):
    monkeypatch.setattr(lease, "RENEW_EVERY_S", 0.5)
    await k.config("a")
    await k.replica_set("own", direct=True)
    await k.rest("own")
    await k.replica_set("a")
    await k.requester("bad", {names.CONFIG: "a", names.ADMIN_PORT: "x"})
    await k.error("bad", "should be a port number")
    await k.pair("a")
    await renewals(k, 3)  # The last Events go out.
    versions, writes = (
        {key: pod["metadata"]["resourceVersion"] for key, pod in k.pods.items()},
        count_writes(monkeypatch),
    )
    await fma.kill_bridge()
    fma.start_bridge()
    await renewals(k, 4)
    assert writes == []
    assert {key: pod["metadata"]["resourceVersion"] for key, pod in k.pods.items()} == versions


async def test_a_new_controller_disturbs_none_of_several_requesters_of_one_config(k, fma):
    await k.config("a")
    for requester in "xy":
        await k.requester(requester, {names.CONFIG: "a"})
        await k.pair(requester)
    await k.until(lambda: fma.saved and len(fma.saved.claims) == 2)
    await fma.restart_controller()
    await k.until(lambda: fma.controller._desk._generation)
    assert [event.kind for event in await fma.controller.admin.events()] == []


async def test_a_lease_that_somebody_deletes_costs_no_requester(k, fma, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_EVERY_S", 0.5)
    await k.config("a")
    await k.replica_set("a")
    await k.pair("a")
    await k.api.call("DELETE", kinds.LEASE, names.LEASE)

    async def back():
        return (await k.api.list(kinds.LEASE))[0]

    await k.until(back)
    assert [event.kind for event in await fma.controller.admin.events()] == ["start"]


async def test_what_is_deleted_while_the_bridge_is_away_is_seen_to(k, fma):
    for model in "ab":
        await k.config(model)
        await k.replica_set(model)
    (gone, kept), (requester, provider) = await k.pair("a"), await k.pair("b")
    await fma.kill_bridge()
    await k.scale("a", 0)
    await k.delete(provider)
    await k.until(
        lambda: all("deletionTimestamp" in k.pods[name(p)]["metadata"] for p in (gone, provider))
    )
    fma.start_bridge()
    await k.gone(gone, requester, provider)
    assert uid(kept) in map(uid, k.providers())


async def test_finalizers_expire_when_an_engine_will_not_sleep(k, fma, monkeypatch):
    monkeypatch.setattr(pairs, "FINALIZER_LIFE_S", 2)
    await k.config("a", options="--model a --hang-in sleep")
    await k.replica_set("a")
    requester, provider = await k.pair("a")
    await k.scale("a", 0)
    await k.gone(requester, provider)


async def test_a_frozen_api_server_delays_no_request_and_the_mirror_catches_up(plane, k, tmp_path):
    async with platform(k, tmp_path, models={"a": instant(), "b": instant()}) as fma:
        fma.add_launcher(await k.add_node(), gpus=1, borrowed=False)
        await fma.ask("a")
        await k.until(k.providers)
        plane.api_server.process.send_signal(signal.SIGSTOP)
        try:
            async with asyncio.timeout(10):  # Less than any call to it may take.
                assert {(await fma.ask(model)).status_code for model in "bababab"} == {200}
        finally:
            plane.api_server.process.send_signal(signal.SIGCONT)
        await k.until(lambda: [len(k.providers(sleeping=s)) for s in (True, False)] == [1, 1])


async def test_a_run_of_switches_is_mirrored_in_few_writes(k, tmp_path, monkeypatch):
    async with platform(k, tmp_path, models={"a": instant(), "b": instant()}) as fma:
        fma.add_launcher(await k.add_node(), gpus=1, borrowed=False)
        writes = count_writes(monkeypatch)
        for model in "ab" * 100:
            await fma.ask(model)

        async def all_counted():
            events = (await k.api.list(kinds.EVENT))[0]
            return sum(event["count"] for event in events if event["reason"] == "Waking") > 150

        await k.until(all_counted)
        assert len(writes) < 200  # Without coalescing, each switch would take four.


async def ray_objects(k):
    head = {"template": {"spec": {"containers": [{"name": "ray", "image": "ray"}]}}}
    service = await k.create(
        kinds.RAY_SERVICE, "fma", "RayService", spec={"rayClusterConfig": {"headGroupSpec": head}}
    )
    owner = {"apiVersion": "ray.io/v1", "kind": "RayService", "name": "fma", "uid": uid(service)}
    for cluster in ("old", "new"):
        metadata = {"ownerReferences": [owner]}
        await k.create(
            kinds.RAY_CLUSTER,
            cluster,
            "RayCluster",
            metadata=metadata,
            spec={"headGroupSpec": head},
        )

    async def activate(cluster):
        await k.patch(
            kinds.RAY_SERVICE,
            "fma/status",
            status={"activeServiceStatus": {"rayClusterName": cluster}},
        )

    return activate


@pytest.mark.parametrize("how", ["the traffic moves", "the old cluster dies"])
async def test_the_lease_is_handed_over_and_no_requester_is_deleted(
    k, kuberay, tmp_path, monkeypatch, how
):
    monkeypatch.setattr(lease, "DURATION_S", 4)
    monkeypatch.setattr(lease, "RENEW_EVERY_S", 0.5)
    activate, node = await ray_objects(k), await k.add_node(3)
    await activate("old")
    async with (
        platform(k, tmp_path, identity="old", cluster="old") as old,
        platform(k, tmp_path, identity="new", cluster="new") as new,
    ):
        for fma in (old, new):
            fma.add_launcher(node, gpus=3)
        for model in ("a", "rested"):
            await k.config(model)
            await k.replica_set(model)
        await k.replica_set("own", direct=True)
        before = [*await k.pair("a"), *await k.pair("own")]
        rested, engine = await k.rest("rested"), labels(before[1])[names.ENGINE]
        assert await new.engines() == {}
        assert "stands by" in (await new.controller.admin.status()).notes[0]
        if how == "the old cluster dies":
            await old.close()
        await activate("new")

        async def moved():
            pid = (await new.engines()).get(engine)
            assert not (pid and await old.engines()), "both clusters are on the borrowed GPUs"
            return pid and (await k.ask(before[1])).json().get("pid") == pid

        await k.until(moved)
        assert list(map(uid, [*await k.pair("a"), *await k.pair("own")])) == list(map(uid, before))
        assert (await k.ask(before[3], "/wake_up")).json()["calls"] == ["/wake_up"]
        await k.gone(rested)
        await k.rest("own")


async def test_uninstall_waits_for_the_bridge_to_stop_and_leaves_no_finalizer(plane, k, fma):
    await k.config("a")
    await k.replica_set("own", direct=True)
    await k.requester("a", {names.CONFIG: "a"})
    pods = [*await k.pair("a"), *await k.pair("own")]
    with pytest.raises(FmaError, match="still holds the Lease"):
        await uninstall(k.name, plane.admin, print)
    await fma.bridge.resign()
    await uninstall(k.name, plane.admin, print)
    await k.gone(*pods)
    assert (k.providers(), [f for pod in k.pods.values() for f in finalizers(pod)]) == ([], [])


async def test_a_controller_that_dies_soon_after_a_new_config_keeps_its_engine(k, fma, monkeypatch):
    monkeypatch.setattr(controller, "_SAVE_DELAY_S", 3600)
    await k.config("a")
    await k.replica_set("a")
    await k.pair("a")
    engines = await fma.engines()
    await fma.restart_controller()
    await k.rest("a")
    assert await fma.engines() == engines
