"""Two gateways in front of real replicas. `test_balancing.py` has the rule's finer points."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx
import psutil
import pytest
import pytest_asyncio

from fma_ray import devices
from fma_ray.controller.gateways import load_table
from fma_ray.errors import UnreachableError
from fma_ray.gateway.app import Gateway
from fma_ray.gateway.auth import Access
from fma_ray.gateway.balancing import balancer
from fma_ray.gateway.balancing.choice import MUCH_BUSIER_SLACK
from fma_ray.gateway.proxy import exchange, reverse_proxy
from fma_ray.gateway.request_id import with_request_id
from fma_ray.protocol.engine_http import LOAD_HEADER, SECRET_HEADER
from fma_ray.protocol.routing import ModelLoad
from testkit.stack import eventually, instant, stack

CHAT = "/v1/chat/completions"

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def server(tmp_path_factory):
    models = {
        "pair": instant(replicas={"min": 2}, presets={"terse": {"temperature": 0}}),
        "single": instant(replicas={"min": 1}),
    }
    directory = tmp_path_factory.mktemp("replicas")
    async with stack(directory, models, held=devices.cpu_slots(3, "test")) as running:
        await running.ready()
        yield running


@pytest.fixture(autouse=True)
def lasting_reports(monkeypatch):
    """Keep a report of load for as long as a round of chats takes, however slow the machine is."""
    for module in (balancer, load_table):
        monkeypatch.setattr(module, "LOAD_LIFETIME_S", 3600)


class Link:
    """A gateway's calls to the controller, which fail once the link is cut."""

    def __init__(self, routing):
        self.is_cut = False
        self._routing = routing

    def __getattr__(self, name):
        method = getattr(self._routing, name)

        async def call(*args):
            answer = None if self.is_cut else await method(*args)
            if self.is_cut:
                raise UnreachableError("The controller is down.")
            return answer

        return call


@asynccontextmanager
async def second_gateway(server):
    """Yield a client of another gateway, and its link, once both gateways know both replicas."""
    link = Link(server.controller.routing)
    gateway = Gateway(link, None, server.config.names(), Access.from_env({}))
    transport = httpx.ASGITransport(with_request_id(gateway))
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http:
        try:
            for each in (server.http, http):
                await until_chats_reach(each, {replica.pid for replica in await replicas(server)})
            yield http, link
        finally:
            await gateway.close()


def opening(topic):
    return [{"role": "user", "content": f"Tell me all that you know about {topic}. " * 3}]


async def pid_of(http, messages, model="pair", path=CHAT, **fields):
    response = await http.post(path, json={"model": model, "messages": messages, **fields})
    assert response.status_code == 200, response.text
    assert LOAD_HEADER not in response.headers
    return response.json()["pid"]


async def replicas(server):
    [launcher] = (await server.controller.admin.status()).launchers
    pids = {engine.id: engine.pid for engine in launcher.engines}
    routes = (await server.controller.routing.routes(None)).routes["pair"]
    return [SimpleNamespace(route=route, pid=pids[route.engine]) for route in routes]


async def pids_of_chats(http):
    return {await pid_of(http, opening(topic)) for topic in range(30)}


async def until_chats_reach(http, pids):
    async def do_reach():
        return await pids_of_chats(http) == pids

    await eventually(do_reach)


async def test_a_chat_reaches_one_replica_through_any_gateway_name_and_api(server):
    async with second_gateway(server) as (other, _):
        for topic in range(10):
            first = opening(topic)
            second = [*first, {"role": "assistant", "content": "No."}, *opening("more")]
            pid = await pid_of(server.http, first)
            assert await pid_of(other, second, model="terse") == pid
            assert await pid_of(other, second, path="/v1/messages") == pid


async def test_a_gate_tells_a_gateway_of_other_gateways_requests(server, tmp_path):
    busy, idle = await replicas(server)
    body, secret = {"hold": str(tmp_path / "end")}, {SECRET_HEADER: busy.route.secret}
    async with second_gateway(server) as (other, link), asyncio.TaskGroup() as held:
        link.is_cut = True
        for _ in range(MUCH_BUSIER_SLACK + 1):
            held.create_task(server.http.post(busy.route.url + CHAT, json=body, headers=secret))
        await until_chats_reach(other, {idle.pid})
        (tmp_path / "end").touch()


async def test_the_controller_tells_a_gateway_of_other_gateways_requests(server, monkeypatch):
    busy, idle = await replicas(server)
    monkeypatch.setattr(exchange, "_LOAD_HEADER", b"no-report")
    monkeypatch.setattr(balancer, "LOAD_INTERVAL_S", 0.02)

    async def report(requests):
        load = ModelLoad(requests={busy.route.engine: requests, idle.route.engine: 0}, prefixes={})
        await server.controller.routing.share_load("third", {"pair": load})

    async def reach_only_the_idle_one():
        await report(50)
        return await pids_of_chats(server.http) == {idle.pid}

    await until_chats_reach(server.http, {busy.pid, idle.pid})
    await eventually(reach_only_the_idle_one)
    await report(0)
    await until_chats_reach(server.http, {busy.pid, idle.pid})


async def test_a_model_with_one_replica_pays_nothing(server, monkeypatch):
    monkeypatch.setattr(reverse_proxy, "prefix_hashes", None)
    answer = await server.ask("single", prompt="A long prompt. " * 100, echo=True)
    assert LOAD_HEADER not in answer.json()["headers"]


async def test_a_dead_replicas_chats_go_to_another_while_the_controller_is_away(server, tmp_path):
    async with second_gateway(server) as (other, link):
        link.is_cut = True
        home = await pid_of(other, opening(0))
        running = asyncio.create_task(pid_of(other, opening(0), hold=str(tmp_path / "end")))

        async def is_running():
            status = await server.controller.admin.status()
            return any(each.in_flight for each in status.launchers[0].engines)

        await eventually(is_running)
        psutil.Process(home).kill()
        (tmp_path / "end").touch()
        assert await running != home
        assert await pid_of(other, opening(0)) != home

    async def is_replaced():
        pids = {replica.pid for replica in await replicas(server)}
        return len(pids - {home}) == 2

    await eventually(is_replaced)
