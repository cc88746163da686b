"""The controller keeps a launcher on each node, and sizes the cluster. Ray is a double here."""

import asyncio

import pytest

from fma_ray.capacity.launcher_plan import ClusterNode
from fma_ray.controller.launchers import cluster_manager, handle
from fma_ray.errors import FmaError
from tests.controller.doubles import FakeCluster, config_of, until

HEAD = ClusterNode(id="000000", name="head", cpus=2, gpus=0, is_head=True)
WORKER = ClusterNode(id="111111", name="worker", cpus=2, gpus=1)
WORKERS_LAUNCHER = "worker-111111-0"


@pytest.fixture(autouse=True)
def short_delays(monkeypatch):
    for name in ("RECONCILE_INTERVAL_S", "RESTART_DELAY_S", "RETRY_DELAY_S"):
        monkeypatch.setattr(cluster_manager, name, 0.01)


async def attached(controller, *launcher_ids):
    await until(lambda: controller.launchers.attached.keys() == set(launcher_ids))


async def test_launchers_follow_the_nodes_and_models_never_fall_back_to_cpus(start_controller):
    cluster = FakeCluster(HEAD, WORKER)
    controller = start_controller(config_of("a"), cluster=cluster)
    await attached(controller, WORKERS_LAUNCHER)
    cluster.nodes.remove(WORKER)
    await until(lambda: cluster.killed == [WORKERS_LAUNCHER])
    with pytest.raises(FmaError, match="no device"):
        await controller.admin.wake("a")
    assert cluster.running == {}


async def test_an_admission_names_the_node_as_the_launchers_plan_does(start_controller):
    controller = start_controller(config_of("a"), cluster=FakeCluster(HEAD))
    assert (await controller.routing.acquire("gateway", "waiter", "a")).node == "head-000000"


async def test_a_launcher_that_stops_its_heartbeats_is_replaced(start_controller, monkeypatch):
    monkeypatch.setattr(handle, "LAUNCHER_TIMEOUT_S", 0.2)
    cluster = FakeCluster(WORKER)
    controller = start_controller(config_of("a"), cluster=cluster)
    await controller.admin.wake("a")
    cluster.running[WORKERS_LAUNCHER].hangs = True
    await until(lambda: cluster.killed)
    await attached(controller, WORKERS_LAUNCHER)
    assert await controller.admin.wake("a") == "warm"


async def test_a_launcher_that_cannot_start_is_in_the_status_until_it_does(start_controller):
    cluster = FakeCluster(WORKER)
    cluster.start_error = FmaError("no_device", "NVML is missing.")
    controller = start_controller(config_of("a"), cluster=cluster)
    await until(lambda: controller.launchers.problems)
    assert (await controller.admin.status()).notes == [f"{WORKERS_LAUNCHER}: NVML is missing."]
    cluster.start_error = None
    await attached(controller, WORKERS_LAUNCHER)
    assert (await controller.admin.status()).notes == []
    assert cluster.killed == []


async def test_a_request_with_no_device_asks_for_a_gpu_and_is_served_on_it(start_controller):
    cluster = FakeCluster(HEAD)
    config = config_of("a", autoscaling={"enabled": True}, launchers={"cpu_devices": 0})
    controller = start_controller(config, cluster=cluster)
    # The first request is empty, which withdraws any that an earlier controller left standing.
    await until(lambda: cluster.gpu_requests == [[]])
    request = asyncio.create_task(controller.routing.acquire("gateway", "waiter", "a"))
    await until(lambda: cluster.gpu_requests == [[], [1]])
    assert (await controller.admin.status()).models[0].waiting == 1
    cluster.nodes.append(WORKER)
    assert (await request).node == "worker-111111"


async def test_an_idle_worker_loses_its_launcher_and_the_head_keeps_its_own(start_controller):
    gpu_head = ClusterNode(id="000000", name="head", cpus=2, gpus=1, is_head=True)
    cluster = FakeCluster(gpu_head, WORKER)
    config = config_of("a", autoscaling={"enabled": True, "idle_time": 0})
    controller = start_controller(config, cluster=cluster)
    await until(lambda: cluster.killed == [WORKERS_LAUNCHER])
    await attached(controller, "head-000000-0")


async def test_a_draining_workers_gpu_is_not_taken_for_a_free_one(start_controller):
    cluster = FakeCluster(HEAD, WORKER)
    controller = start_controller(config_of("a", autoscaling={"enabled": True}), cluster=cluster)
    await attached(controller, WORKERS_LAUNCHER)
    await controller.admin.drain("worker", undo=False)
    request = asyncio.create_task(controller.routing.acquire("gateway", "waiter", "a"))
    await until(lambda: [1, 1] in cluster.gpu_requests)
    cluster.nodes.append(ClusterNode(id="222222", name="next", cpus=2, gpus=1))
    assert (await request).node == "next-222222"
