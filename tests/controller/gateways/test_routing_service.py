"""What the controller does for gateways when one dies, and when the server stops."""

import asyncio

import pytest

from fma_ray.controller.gateways import heartbeats
from fma_ray.errors import FmaError
from fma_ray.protocol.request_metrics import RequestMetrics
from testkit.stack import eventually, instant, stack

pytestmark = pytest.mark.slow


async def test_a_dead_gateways_waiters_leave_the_queue_and_cause_no_switch(tmp_path, monkeypatch):
    async with stack(tmp_path, {"a": instant(), "b": instant()}) as server:
        held = asyncio.create_task(server.ask("a", hold=str(tmp_path / "go")))
        await server.until("a", in_flight=1)
        monkeypatch.setattr(heartbeats, "GATEWAY_TIMEOUT_S", 0.3)
        await server.controller.routing.heartbeat("dead", RequestMetrics(), [])
        with pytest.raises(FmaError, match="gateway stalled"):
            await server.controller.routing.acquire("dead", "waiter", "b")
        (tmp_path / "go").touch()
        await held

        async def is_as_before():
            return await server.states() == {"a": "awake", "b": "stopped"}

        await eventually(is_as_before)
        assert await server.reasons("a", "sleep") == await server.reasons("b", "start") == []


async def test_winding_down_refuses_new_requests_and_serves_those_that_wait(tmp_path):
    async with stack(tmp_path, {"a": instant(), "b": instant()}) as server:
        held = asyncio.create_task(server.ask("a", hold=str(tmp_path / "go")))
        await server.until("a", in_flight=1)
        queued = asyncio.create_task(server.ask("b"))
        await server.until("a", state="draining")
        await server.controller.wind_down()

        async def left(count):
            return (await server.http.get("/health")).json().get("requests") == count

        await eventually(lambda: left(2))
        assert (await server.ask("a")).json()["error"]["message"] == "This server is stopping."
        (tmp_path / "go").touch()
        assert [(await task).status_code for task in (held, queued)] == [200, 200]
        await eventually(lambda: left(0))
