"""The server of a node's gateway, as a second gateway of the stack."""

import asyncio
from contextlib import asynccontextmanager

import httpx
import pytest

from fma_ray import ports
from fma_ray.gateway import server as server_module
from fma_ray.gateway.app import Gateway
from fma_ray.gateway.auth import Access
from fma_ray.gateway.server import GatewayServer, cancel_when_client_leaves
from testkit.stack import eventually
from testkit.streams import open_stream

pytestmark = pytest.mark.asyncio(loop_scope="module")


@asynccontextmanager
async def node_gateway(stack):
    controller, names = stack.controller, stack.config.names()
    apis = (controller.routing, controller.admin)
    gateway = Gateway(*apis, names, Access(), request_log=controller.request_log)
    listener = ports.listen("127.0.0.1")
    url = ports.http_url(*listener.getsockname())
    running = GatewayServer(gateway, listener)
    try:
        async with httpx.AsyncClient(base_url=url, timeout=60, verify=False) as http:
            yield running, http
    finally:
        await running.stop()


async def test_a_gateway_that_retires_is_not_ready_and_finishes_its_requests(
    server, tmp_path, monkeypatch
):
    monkeypatch.setattr(server_module, "LEAVE_SERVICE_S", 0)
    async with node_gateway(server) as (running, http):
        assert (await http.get("/-/healthz")).status_code == 200
        async with open_stream(http, "smol", hold=str(tmp_path / "finish")) as stream:
            retiring = asyncio.create_task(running.retire())
            assert (await http.get("/-/healthz")).status_code == 503
            late = await http.post("/v1/completions", json={"model": "smol"})
            assert (late.status_code, late.headers["connection"]) == (200, "close")
            assert not retiring.done()

            (tmp_path / "finish").touch()
            assert await stream.end() == "whole"
        await retiring
        with pytest.raises(httpx.ConnectError):
            await http.get("/-/healthz")
    records = await server.http.get("/fma/v1/requests", params={"id": late.headers["x-request-id"]})
    assert late.headers["x-request-id"] in records.text


async def test_a_client_that_leaves_ends_its_request(server, tmp_path):
    async with node_gateway(server) as (running, http):
        body = {"model": "smol", "hold": str(tmp_path / "never")}
        asking = asyncio.create_task(http.post("/v1/completions", json=body))
        await server.until("smol", in_flight=1)
        assert await running.active_requests() == 1
        asking.cancel()
        await server.until("smol", in_flight=0)

        async def is_idle():
            return await running.active_requests() == 0

        await eventually(is_idle)


async def test_a_request_with_no_body_is_cancelled_though_nothing_reads_it():
    messages = [{"type": "http.disconnect"}, {"type": "http.request"}]
    ends = []

    async def receive():
        return messages.pop()

    async def app(*_):
        try:
            await asyncio.Event().wait()
        finally:
            ends.append("cancelled")

    scope = {"type": "http", "headers": []}
    await asyncio.create_task(cancel_when_client_leaves(app, scope, receive, None))
    assert ends == ["cancelled"]
