"""The controller keeps a gateway on each node that asks. Here they run in this process."""

import asyncio
from dataclasses import replace

import httpx
import pytest

from fma_ray import ports
from fma_ray.capacity.gateway_plan import GATEWAY_BYTES, nodes_to_vacate
from fma_ray.capacity.launcher_plan import ClusterNode
from fma_ray.controller import node_gateways
from fma_ray.controller.helm import UserConfig
from fma_ray.controller.launchers import cluster_manager
from fma_ray.errors import UnreachableError
from fma_ray.gateway import server
from fma_ray.gateway.app import Gateway
from fma_ray.gateway.auth import Access
from testkit.processes import unused_port
from testkit.stack import eventually
from tests.controller.doubles import FakeCluster, config_of, until


class LocalGateways:
    """Does what Ray does for the controller."""

    serve_node = "serving"

    def __init__(self):
        self.controller = None
        self.running = {}  # By node.

    async def start_gateway(self, node, port, config):
        if node not in self.running:
            try:
                listener = ports.listen("127.0.0.1", port)
            except OSError as error:
                raise UnreachableError("It is down.", detail=error.strerror) from None
            apis = (self.controller.routing, self.controller.admin)
            gateway = Gateway(*apis, config.names(), Access(), node=node)
            self.running[node] = server.GatewayServer(gateway, listener)
        return self.running[node]

    async def kill_gateway(self, node):
        if gateway := self.running.pop(node, None):
            await gateway.stop()


@pytest.fixture
async def runner(monkeypatch):
    monkeypatch.setattr(cluster_manager, "RECONCILE_INTERVAL_S", 0.01)
    monkeypatch.setattr(node_gateways, "RESTART_DELAY_S", 0.01)
    monkeypatch.setattr(node_gateways, "RETRY_DELAY_S", 0.01)
    monkeypatch.setattr(server, "LEAVE_SERVICE_S", 0)
    runner = LocalGateways()
    yield runner
    await asyncio.gather(*map(runner.kill_gateway, list(runner.running)))


@pytest.fixture
def start(runner, start_controller):
    def start(cluster, **sections):
        config = config_of("a", **sections)
        runner.controller = start_controller(
            config, cluster=cluster, gateway_runner=runner, managed_by_helm=True
        )
        return runner.controller

    return start


def worker(name, **fields):
    fields = {"gateway_port": str(unused_port()), "group": "gpu", **fields}
    return ClusterNode(id=name, name=name, cpus=2, gpus=1, **fields)


def listening(controller):
    return [gateway.node for gateway in controller.gateways.statuses]


async def is_ready(node):
    async with httpx.AsyncClient(timeout=60, verify=False) as http:
        response = await http.get(f"http://127.0.0.1:{node.gateway_port}/-/healthz")
    return response.status_code == 200


async def test_gateways_follow_the_nodes_that_ask_and_count_in_their_budgets(start, runner):
    first, late = worker("first"), replace(worker("late"), cpus=0, gpus=0)  # It gets no launcher.
    cluster = FakeCluster(first, worker("silent", gateway_port=None), worker(runner.serve_node))
    controller = start(cluster, budgets={"host_memory": "10GiB"})
    await until(lambda: listening(controller) and len(controller.launchers.attached) == 3)
    status = await controller.admin.status()
    assert [(g.node, g.port) for g in status.gateways] == [("first", int(first.gateway_port))]
    set_aside = {each.node: 10 * 2**30 - each.host_budget_bytes for each in status.launchers}
    assert set_aside == {"first": GATEWAY_BYTES, "silent": 0, runner.serve_node: 0}

    cluster.nodes = [late]
    await until(lambda: list(runner.running) == listening(controller) == ["late"])
    assert await is_ready(late)


async def test_a_gateway_outlives_the_controller_and_one_that_ends_is_replaced(start, runner):
    node = worker("one")
    cluster = FakeCluster(node)
    first = start(cluster)
    await until(lambda: listening(first))
    gateway = runner.running["one"]
    await first.detach()
    assert await is_ready(node)

    second = start(cluster)
    await until(lambda: listening(second))
    assert runner.running["one"] is gateway
    await gateway.stop()
    await until(lambda: runner.running.get("one") not in (None, gateway))
    assert await is_ready(node)


async def test_a_broken_connection_to_a_gateway_does_not_end_it(start, runner):
    node = worker("one")
    controller = start(FakeCluster(node))
    gateway = await runner.start_gateway("one", int(node.gateway_port), config_of("a"))
    calls, wait_stopped = [], gateway.wait_stopped

    async def break_once():
        calls.append("wait_stopped")
        if len(calls) == 1:
            raise UnreachableError("It is down.")
        await wait_stopped()

    gateway.wait_stopped = break_once
    await until(lambda: len(calls) == 2 and listening(controller))
    assert runner.running["one"] is gateway
    assert await is_ready(node)


async def test_a_gateway_that_does_not_start_is_reported(start, runner, monkeypatch):
    monkeypatch.setattr(node_gateways, "START_TIMEOUT_S", 0.01)
    monkeypatch.setattr(server.GatewayServer, "pid", lambda _: asyncio.Event().wait())
    controller = start(FakeCluster(worker("one")))
    notes = await until(lambda: controller.gateways.notes)
    assert notes == ["one has no gateway: Ray has not started it within 0.01 s."]


@pytest.mark.parametrize("label", ["http", "0", "65536", ""])
async def test_a_label_that_is_no_port_is_reported(start, label):
    controller = start(FakeCluster(worker("one", gateway_port=label)))
    await until(lambda: controller.gateways.notes)
    note = "one has no gateway: The label fma-ray/gateway-port should be a port from 1 to 65535"
    assert f"{note}, and is {label!r}." in (await controller.admin.status()).notes


async def test_a_port_that_is_taken_is_reported_and_holds_up_an_overlap(start):
    node = worker("one")
    with ports.listen("127.0.0.1", int(node.gateway_port)):
        controller = start(FakeCluster(node))
        wanted = UserConfig(config="models: {a: org/a}", await_workers=1)
        first_try = asyncio.create_task(controller.helm.helm_install(wanted))
        [note] = await until(lambda: controller.gateways.notes)
        assert "Address already in use" in note

        async def has_preloaded():
            return (await controller.admin.status()).ready

        await eventually(has_preloaded)
        # A replica that takes the place of the waiting one finds the controller already there.
        second_try = asyncio.create_task(controller.helm.helm_upgrade(wanted))
        await controller.admin.status()  # It gets to run meanwhile.
        assert not first_try.done()
        assert not second_try.done()
    await asyncio.gather(first_try, second_try)
    assert await is_ready(node)
    assert controller.gateways.notes == []


async def test_an_idle_node_loses_its_gateway_unless_its_group_needs_it(start, runner):
    cluster = FakeCluster()
    controller = start(cluster, autoscaling={"enabled": True, "idle_time": 0.2, "cooldown": 0.01})
    await controller.helm.helm_install(UserConfig(config="", expected_workers={"gpu": 1}))
    cluster.nodes += [worker("one"), worker("two")]
    await until(lambda: len(cluster.killed) == 2 and list(runner.running) == ["two"])
    assert await is_ready(cluster.nodes[1])
    assert (await controller.admin.status()).notes == []  # It is released, but not missing.

    del cluster.nodes[1]
    await until(lambda: listening(controller) == ["one"])


def test_each_group_keeps_its_minimum_and_a_choice_once_made_stays():
    node = ClusterNode(id="", name="", cpus=1, gpus=1)
    nodes = [replace(node, id=name, group=name[0]) for name in ("a1", "a2", "a3", "b1", "c1")]
    released, minimum = {"a1", "a2", "b1", "c1"}, {"a": 2, "b": 1}
    assert nodes_to_vacate(nodes, released, minimum, vacated=()) == {"a1", "c1"}
    assert nodes_to_vacate(nodes, released, minimum, vacated={"a2"}) == {"a2", "c1"}
