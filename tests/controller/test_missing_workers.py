"""Under the chart, a request waits for a worker that is to come. Launchers are doubles here."""

import asyncio
from dataclasses import replace

import pytest

from fma_ray.capacity.launcher_plan import ClusterNode
from fma_ray.config.loader import from_text
from fma_ray.controller.helm import UserConfig
from fma_ray.controller.launchers import cluster_manager
from fma_ray.errors import FmaError
from fma_ray.protocol.waits import Wait, WaitCause
from testkit.stack import eventually
from tests.controller.doubles import FakeCluster, MemoryStore, until

HEAD = ClusterNode(id="head", name="head", cpus=0, gpus=0, is_head=True, group="headgroup")
WORKER = ClusterNode(id="first", name="first", cpus=2, gpus=1, group="gpu")
SUCCESSOR = replace(WORKER, id="second", name="second")


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setattr(cluster_manager, "RECONCILE_INTERVAL_S", 0.01)
    return FakeCluster(HEAD)


@pytest.fixture
def install(start_controller, cluster):
    async def install(settings="", workers=1, sections="", **options):
        text = f"models: {{a: {{model: org/a, {settings}}}}}\n{sections}"
        controller = start_controller(
            from_text(text), cluster=cluster, managed_by_helm=True, **options
        )
        await controller.helm.helm_install(
            UserConfig(config=text, expected_workers={"gpu": workers})
        )
        return controller

    return install


def request(controller, waiter="w"):
    return asyncio.create_task(controller.routing.acquire("gateway", waiter, "a"))


async def waits_for_a_worker(controller):
    await until(lambda: controller.routing.wait_clocks.current("a") == Wait(WaitCause.WORKER))


async def notes(controller):
    return " ".join((await controller.admin.status()).notes)


async def test_a_request_waits_for_the_first_worker_and_the_status_says_so(install, cluster):
    controller = await install()
    waiting = request(controller)
    await waits_for_a_worker(controller)
    status = await controller.admin.status()
    assert not status.ready
    assert status.models[0].why_waiting == "a worker has yet to join the cluster"
    assert "the group gpu has 0 of its 1 worker." in await notes(controller)

    cluster.nodes.append(WORKER)
    assert Wait(WaitCause.WORKER) in (await waiting).waited
    assert (await controller.admin.status()).ready
    assert "missing" not in await notes(controller)


async def test_a_queued_request_outlives_the_only_worker(install, cluster):
    cluster.nodes.append(WORKER)
    controller = await install()
    [launcher] = (await until(lambda: controller.launchers.attached)).values()
    launcher.api.may_start.clear()
    waiting = request(controller)
    await until(lambda: controller.routing.wait_clocks.current("a") == Wait(WaitCause.START))

    cluster.nodes.remove(WORKER)
    await waits_for_a_worker(controller)
    cluster.nodes.append(SUCCESSOR)
    assert (await waiting).route.node == SUCCESSOR.id


async def test_a_worker_that_drains_is_missing_unless_the_whole_cluster_is_ending(install, cluster):
    cluster.nodes.append(WORKER)
    controller = await install()
    await until(lambda: controller.launchers.attached)
    controller.launchers.set_draining({WORKER.id}, closing=False)
    assert "0 of its 1 worker" in await notes(controller)
    controller.launchers.set_draining({WORKER.id}, closing=True)
    assert "missing" not in await notes(controller)


async def test_a_worker_that_never_comes_is_named_in_the_error(install):
    controller = await install("start_timeout: 0.05")
    with pytest.raises(FmaError, match=r"has not joined within .* 0\.05 s") as refusal:
        await request(controller)
    assert refusal.value.code == "no_device"
    assert "the group gpu has 0 of its 1 worker" in refusal.value.detail


async def test_the_wait_is_a_queue_with_a_limit_that_clients_can_leave(install):
    controller = await install("max_queue: 1")
    first = request(controller, "first")
    await waits_for_a_worker(controller)
    with pytest.raises(FmaError, match="max_queue") as refusal:
        await request(controller, "second")
    assert refusal.value.code == "queue_full"

    await controller.routing.cancel("first")
    with pytest.raises(FmaError, match="The client left"):
        await first
    assert (await controller.admin.status()).models[0].waiting == 0


async def test_a_model_that_fits_no_worker_is_refused_once_all_have_come(install, cluster):
    controller = await install("gpu: 2")
    waiting = request(controller)
    await waits_for_a_worker(controller)
    cluster.nodes.append(WORKER)
    with pytest.raises(FmaError, match="can never fit") as refusal:
        await waiting
    assert "missing" not in refusal.value.message


async def test_a_request_that_the_workers_cannot_serve_goes_on_to_wait_for_the_autoscaler(
    install, cluster
):
    controller = await install("gpu: 2", sections="autoscaling: {enabled: true}")
    waiting = request(controller)
    await waits_for_a_worker(controller)
    cluster.nodes.append(WORKER)
    await until(lambda: controller.routing.wait_clocks.current("a") == Wait(WaitCause.DEVICE))
    await until(lambda: cluster.gpu_requests[-1])
    assert not waiting.done()
    await controller.routing.cancel("w")
    with pytest.raises(FmaError, match="The client left"):
        await waiting


async def test_a_worker_whose_launcher_cannot_start_is_not_waited_for(install, cluster):
    cluster.start_error = FmaError("no_device", "NVML cannot read the GPUs.")
    cluster.nodes.append(WORKER)
    controller = await install()
    with pytest.raises(FmaError, match="NVML cannot read"):
        await request(controller)


async def test_a_group_that_is_resized_to_nothing_is_not_waited_for(install):
    controller = await install()
    waiting = request(controller)
    await waits_for_a_worker(controller)
    with pytest.raises(FmaError):  # The resize counts even though the models are refused.
        await controller.helm.helm_upgrade(UserConfig(config="[", expected_workers={"gpu": 0}))
    with pytest.raises(FmaError, match="There is no device for a"):
        await waiting


async def test_a_restarted_controller_still_expects_the_workers(install, start_controller, cluster):
    store = MemoryStore()
    first = await install(workers=2, store=store)
    await until(lambda: store.record and store.record.expected_workers)
    record = store.record
    await first.detach()
    cluster.nodes.append(WORKER)
    second = start_controller(record.config, record, cluster=cluster, managed_by_helm=True)

    async def lacks_one():
        return "the group gpu has 1 of its 2 workers" in await notes(second)

    await eventually(lacks_one)
