"""Pairs survive an outage of the bridge, the controller or the API server."""

import asyncio
import os
import signal
import time

import pytest

from fma_ray.errors import FmaError
from fma_ray.launcher.health import HealthMonitor
from k8s_bridge import controller_client, names, reconciler
from k8s_bridge.kube import kinds, lease
from k8s_bridge.kube.api import ApiError
from k8s_bridge.kube.objects import finalizers, is_terminating, labels, name, uid
from k8s_bridge.rules import pairs
from k8s_bridge.step_runner import StepRunner
from k8s_bridge.uninstall import uninstall
from testkit.dual_pods.servers import in_process_server
from testkit.stack import instant

pytestmark = pytest.mark.slow

# A Lease holds whole seconds. So this one lasts 6, which gives a slow machine time to end engines.
SHORT = {"lease_duration": 5.01}
LONG = {"lease_duration": "10m"}


@pytest.mark.parametrize("direct", [False, True], ids=["launcher-backed", "direct"])
@pytest.mark.parametrize("killed", ["bridge", "controller"])
async def test_a_kill_after_every_step_leads_to_the_same_result(
    kube, fma, monkeypatch, killed, direct
):
    monkeypatch.setattr(controller_client, "_RETRY_INTERVAL_S", 0.02)
    monkeypatch.setattr(reconciler, "_COALESCE_S", 0.02)
    perform = StepRunner.perform
    seen = []
    kills = asyncio.Queue()

    async def perform_and_die(self, step):
        result = await perform(self, step)
        if step not in seen:
            seen.append(step)
            dead = asyncio.Event()
            kills.put_nowait(dead)
            await dead.wait()  # A killed bridge never learns that this step worked.
        return result

    async def killer():
        while True:
            dead = await kills.get()
            if killed == "bridge":
                await fma.kill_bridge()
                fma.start_bridge()
            else:
                await fma.restart_controller()
            dead.set()

    monkeypatch.setattr(StepRunner, "perform", perform_and_die)
    killing = asyncio.create_task(killer())
    await kube.create_config("a")
    await kube.create_replica_set("a", direct=direct)
    first = await kube.release("a")
    engines = await fma.engine_pids()
    await kube.scale("a", 1)
    requester, provider = await kube.wait_for_pair("a")
    assert uid(provider) == uid(first)
    assert await fma.engine_pids() == engines
    assert len(engines) == (0 if direct else 1)
    await kube.delete(provider)
    await kube.wait_until_gone(requester, provider)
    last = await kube.release("a")
    killing.cancel()
    assert list(kube.pods) == [name(last)]
    assert list(await fma.engine_pids()) == ([] if direct else [labels(last)[names.ENGINE]])
    assert len(seen) > 20


def record_writes(monkeypatch):
    """Return a list that gets an entry for each write by a bridge, except to its Lease."""
    writes = []
    write = StepRunner.write

    def record_and_write(self, *arguments, **options):
        writes.append(arguments)
        return write(self, *arguments, **options)

    monkeypatch.setattr(StepRunner, "write", record_and_write)
    return writes


def pod_versions(kube):
    return {name(pod): pod["metadata"]["resourceVersion"] for pod in kube.pods.values()}


async def wait_for_renewals(kube, count):
    for _ in range(count):
        before = await kube.api.call("GET", kinds.LEASE, names.LEASE)

        async def renewed(before=before):
            return await kube.api.call("GET", kinds.LEASE, names.LEASE) != before

        await kube.until(renewed)


async def test_a_new_bridge_writes_only_the_lease_to_a_settled_cluster(kube, fma, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_EVERY_S", 0.5)
    await kube.create_config("a")
    await kube.create_replica_set("own", direct=True)
    await kube.release("own")
    await kube.create_replica_set("a")
    await kube.create_requester("bad", {names.CONFIG: "a", names.ADMIN_PORT: "x"})
    await kube.wait_for_error("bad", "should be a port number")
    _, provider = await kube.wait_for_pair("a")
    await kube.until(lambda: "serves" in labels(kube.pods[name(provider)]))
    await kube.wait_for_status(kinds.SERVER_CONFIG, "a")
    await wait_for_renewals(kube, 2)  # The last writes reach the watches meanwhile.
    versions = pod_versions(kube)
    writes = record_writes(monkeypatch)
    await fma.kill_bridge()
    fma.start_bridge()
    await wait_for_renewals(kube, 4)
    assert writes == []
    assert pod_versions(kube) == versions


async def test_a_new_controller_disturbs_none_of_several_requesters_of_one_config(kube, fma):
    await kube.create_config("a")
    for requester in "xy":
        await kube.create_requester(requester, {names.CONFIG: "a"})
        await kube.wait_for_pair(requester)
    await kube.until(lambda: fma.saved_record and len(fma.saved_record.claims) == 2)
    await fma.restart_controller()
    await kube.until(lambda: fma.controller.bridge.generation)
    assert [event.kind for event in await fma.controller.admin.events()] == []


async def test_a_lease_that_somebody_deletes_disturbs_no_requester(kube, fma, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_EVERY_S", 0.5)
    await kube.create_config("a")
    await kube.create_replica_set("a")
    await kube.wait_for_pair("a")
    await kube.api.call("DELETE", kinds.LEASE, names.LEASE)

    async def leases():
        return await kube.list_all(kinds.LEASE)

    await kube.until(leases)
    assert [event.kind for event in await fma.controller.admin.events()] == ["start"]


async def test_pods_deleted_while_the_bridge_is_down_are_cleaned_up_afterwards(kube, fma):
    for model in "ab":
        await kube.create_config(model)
        await kube.create_replica_set(model)
    requester_a, provider_a = await kube.wait_for_pair("a")
    requester_b, provider_b = await kube.wait_for_pair("b")
    await fma.kill_bridge()
    await kube.scale("a", 0)
    await kube.delete(provider_b)
    deleted = (requester_a, provider_b)
    await kube.until(lambda: all(is_terminating(kube.pods[name(pod)]) for pod in deleted))
    fma.start_bridge()
    await kube.wait_until_gone(requester_a, requester_b, provider_b)
    assert uid(provider_a) in map(uid, kube.providers())


async def test_finalizers_expire_when_an_engine_will_not_sleep(kube, fma, monkeypatch):
    monkeypatch.setattr(pairs, "FINALIZER_TIMEOUT_S", 1)
    await kube.create_config("a", options="--model a --hang-in sleep")
    await kube.create_replica_set("a")
    requester, provider = await kube.wait_for_pair("a")
    await kube.scale("a", 0)
    await kube.wait_until_gone(requester, provider)


async def test_a_frozen_api_server_delays_no_request_and_the_pods_catch_up(plane, kube, tmp_path):
    async with in_process_server(kube, tmp_path, models={"a": instant(), "b": instant()}) as fma:
        fma.add_launcher(await kube.add_node(), gpus=1, borrowed=False)
        await fma.ask("a")
        await kube.until(kube.providers)
        plane.api_server.process.send_signal(signal.SIGSTOP)
        try:
            async with asyncio.timeout(60):  # No call to it times out so soon in these tests.
                assert {(await fma.ask(model)).status_code for model in "bababab"} == {200}
        finally:
            plane.api_server.process.send_signal(signal.SIGCONT)
        await kube.until(lambda: [len(kube.providers(sleeping=s)) for s in (True, False)] == [1, 1])


async def test_many_switches_cost_few_writes(kube, tmp_path, monkeypatch):
    writes = record_writes(monkeypatch)
    began_s = time.monotonic()
    async with in_process_server(kube, tmp_path, models={"a": instant(), "b": instant()}) as fma:
        fma.add_launcher(await kube.add_node(), gpus=1, borrowed=False)
        for model in "ab":
            await fma.ask(model)
        await kube.until(lambda: len(kube.providers()) == 2)  # An Event needs its Pod.
        for model in "ab" * 100:
            await fma.ask(model)

        async def all_counted():
            events = await kube.list_all(kinds.EVENT)
            return sum(event["count"] for event in events if event["reason"] == "Waking") > 150

        await kube.until(all_counted)
        # Without coalescing, each switch would take four. With it, each second takes about eight.
        assert len(writes) < max(200, 10 * (time.monotonic() - began_s))


async def create_ray_service(kube, clusters):
    """Create a RayService, and RayClusters that it owns, as during an upgrade."""
    head = {"template": {"spec": {"containers": [{"name": "ray", "image": "ray"}]}}}
    cluster_spec = {"headGroupSpec": head}
    service_spec = {"rayClusterConfig": cluster_spec}
    service = await kube.create(kinds.RAY_SERVICE, "fma", "RayService", spec=service_spec)
    owner = {"apiVersion": "ray.io/v1", "kind": "RayService", "name": "fma", "uid": uid(service)}
    fields = {"metadata": {"ownerReferences": [owner]}, "spec": cluster_spec}
    for cluster in clusters:
        await kube.create(kinds.RAY_CLUSTER, cluster, "RayCluster", **fields)


async def set_active_cluster(kube, cluster):
    status = {"activeServiceStatus": {"rayClusterName": cluster}}
    await kube.patch(kinds.RAY_SERVICE, "fma/status", status=status)


@pytest.fixture
def ended_pids(monkeypatch):
    """The engines that their launchers have ended. How soon they exit depends on the machine."""
    pids = set()
    end = HealthMonitor.end_unhealthy

    def record_and_end(self, process, reason):
        pids.add(process.pid)
        end(self, process, reason)

    monkeypatch.setattr(HealthMonitor, "end_unhealthy", record_and_end)
    return pids


async def test_the_borrowed_gpus_go_with_the_lease_and_no_requester_is_deleted(
    kube, kuberay, tmp_path, monkeypatch, ended_pids
):
    await create_ray_service(kube, clusters=["old", "new"])
    await set_active_cluster(kube, "old")
    node = await kube.add_node(3)
    async with (
        in_process_server(kube, tmp_path, identity="old", cluster="old", kubernetes=LONG) as old,
        in_process_server(kube, tmp_path, identity="new", cluster="new", kubernetes=SHORT) as new,
    ):
        for fma in (old, new):
            fma.add_launcher(node, gpus=3)
        for model in ("a", "sleeper"):
            await kube.create_config(model)
            await kube.create_replica_set(model)
        await kube.create_replica_set("own", direct=True)
        before = [*await kube.wait_for_pair("a"), *await kube.wait_for_pair("own")]
        _, provider, _, direct_provider = before
        sleeper = await kube.release("sleeper")
        assert await new.engine_pids() == {}
        await kube.until(lambda: says(new, "stands by"))

        async def wait_until_served(by, instead_of):
            async def is_served():
                pid = (await by.engine_pids()).get(labels(provider)[names.ENGINE])
                others = set((await instead_of.engine_pids()).values()) - ended_pids
                assert not (pid and others), "both are on the GPUs"
                return pid and (await kube.ask(provider)).json().get("pid") == pid

            await kube.until(is_served)
            after = [*await kube.wait_for_pair("a"), *await kube.wait_for_pair("own")]
            assert list(map(uid, after)) == list(map(uid, before))

        await set_active_cluster(kube, "new")  # The traffic moves, as in an upgrade.
        await wait_until_served(by=new, instead_of=old)
        await kube.wait_until_gone(sleeper)

        with monkeypatch.context() as outage:  # The API server is away, and then comes back.
            outage.setattr(lease.Lease, "refresh", fail_to_connect)
            await kube.until(lambda: has_no_engines(new))
            await kube.until(lambda: says(new, "cannot renew its Lease"))
            await kube.until(lambda: says(new, "no engine runs on a borrowed GPU"))
            await new.restart_controller()  # It must not take the outage for over.
            await kube.until(lambda: new.controller.bridge.lease.expired)
            await kube.until(lambda: has_no_engines(new))
        await wait_until_served(by=new, instead_of=old)

        await new.kill_bridge()  # The head dies, and leaves its launcher running.
        await new.controller.detach()
        await set_active_cluster(kube, "old")
        await wait_until_served(by=old, instead_of=new)
        await kube.until(lambda: has_no_engines(new))
        assert (await kube.ask(direct_provider, "/wake_up")).json()["calls"] == ["/wake_up"]
        await kube.release("own")


async def fail_to_connect(*_, **__):
    raise ApiError(0, "the API server does not answer")


async def says(fma, text):
    return text in " ".join((await fma.controller.admin.status()).notes)


async def has_no_engines(fma):
    return not await fma.engine_pids()


async def test_a_head_keeps_the_lease_until_a_lost_launcher_has_ended_its_engines(
    kube, tmp_path, ended_pids
):
    await kube.create_config("a")
    async with in_process_server(kube, tmp_path, kubernetes=SHORT) as fma:
        node = await kube.add_node()
        fma.add_launcher(node)
        await kube.create_requester("a", {names.CONFIG: "a"})
        await kube.wait_for_pair("a")
        pids = await kube.until(fma.engine_pids)
        fma.controller.launchers.attached[node].lost.set()  # It runs on, cut off from the head.
        await fma.bridge.resign()
        assert set(pids.values()) <= ended_pids
        await kube.until(lambda: has_no_engines(fma))


async def test_a_deleted_cluster_does_not_lead_while_its_hooks_have_yet_to_begin(
    kube, kuberay, tmp_path
):
    await create_ray_service(kube, clusters=["old"])
    await set_active_cluster(kube, "new")
    async with in_process_server(kube, tmp_path, cluster="old") as old:
        await kube.until(lambda: says(old, "stands by, because another Ray cluster is the active"))
        # With its RayCluster, the bridge loses sight of the RayService, and the Lease is free.
        await kube.api.call("DELETE", kinds.RAY_CLUSTER, "old")
        await kube.until(lambda: says(old, "stands by, because this Ray cluster is ending"))


async def test_a_cluster_that_is_ending_gives_up_the_lease_and_deletes_no_requester(kube, fma):
    await kube.create_config("a")
    await kube.create_replica_set("a")
    pair = await kube.wait_for_pair("a")
    fma.controller.launchers.closing = True
    [pid] = (await fma.engine_pids()).values()
    os.kill(pid, signal.SIGKILL)

    async def is_released():
        found = await kube.api.call("GET", kinds.LEASE, names.LEASE)
        return not found["spec"]["holderIdentity"]

    await kube.until(is_released)
    for pod in pair:
        assert not is_terminating(await kube.api.call("GET", kinds.POD, name(pod)))


async def test_uninstall_waits_for_the_bridge_to_stop_and_leaves_no_finalizer(
    plane, kube, fma, monkeypatch
):
    monkeypatch.setattr(lease, "RENEW_EVERY_S", 0.5)
    await kube.create_config("a")
    await kube.create_replica_set("own", direct=True)
    await kube.create_requester("a", {names.CONFIG: "a"})
    pods = [*await kube.wait_for_pair("a"), *await kube.wait_for_pair("own")]
    with pytest.raises(FmaError, match="still holds the Lease"):
        await uninstall(kube.name, plane.admin, print)
    await fma.bridge.resign()
    await uninstall(kube.name, plane.admin, print)
    await kube.wait_until_gone(*pods)
    assert kube.providers() == []
    assert not any(map(finalizers, kube.pods.values()))


async def test_a_controller_that_dies_soon_after_a_new_config_keeps_its_engine(
    kube, fma, monkeypatch
):
    monkeypatch.setattr("fma_ray.controller.store.SAVE_DELAY_S", 3600)
    await kube.create_config("a")
    await kube.create_replica_set("a")
    await kube.wait_for_pair("a")
    engines = await fma.engine_pids()
    await fma.restart_controller()
    await kube.release("a")
    assert await fma.engine_pids() == engines
