"""Parts that stop answering without closing their connections. The deadlines are shortened."""

import asyncio

import pytest

from fma_ray.controller import waiters
from fma_ray.errors import FmaError
from fma_ray.gateway import app, pulse
from fma_ray.protocol.request_metrics import RequestMetrics
from testkit.stack import eventually, instant, stack

pytestmark = pytest.mark.slow


async def never(*_):
    await asyncio.Event().wait()


async def test_a_dead_gateways_waiters_leave_the_queue_and_cause_no_switch(tmp_path, monkeypatch):
    async with stack(tmp_path, {"a": instant(), "b": instant()}) as s:
        held = asyncio.create_task(s.ask("a", hold=str(tmp_path / "go")))
        await s.until("a", in_flight=1)
        monkeypatch.setattr(waiters, "GATEWAY_SILENCE_S", 0.3)
        await s.controller.routing.heartbeat("dead", RequestMetrics(), [])
        with pytest.raises(FmaError, match="gateway stalled"):
            await s.controller.routing.acquire("dead", "dead-1", "b")
        (tmp_path / "go").touch()
        await held
        assert await s.states() == {"a": "awake", "b": "stopped"}


async def test_while_the_controller_is_silent_only_what_needs_it_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(pulse, "CONTROLLER_SILENCE_S", 2)
    monkeypatch.setattr(app, "_READ_TIMEOUT_S", 0.1)
    async with stack(tmp_path, {"a": instant(preload=True), "b": instant()}) as s:
        await s.ready()
        await s.ask("a")
        monkeypatch.setattr(s.controller.routing, "acquire", never)
        monkeypatch.setattr(s.controller.routing, "heartbeat", never)
        monkeypatch.setattr(s.controller.admin, "status", never)
        for reply in (await s.ask("b"), await s.http.get("/fma/v1/status")):
            assert "controller does not answer" in reply.json()["error"]["message"]
        assert (await s.ask("a")).status_code == 200


async def test_winding_down_refuses_new_requests_and_serves_those_that_wait(tmp_path):
    async with stack(tmp_path, {"a": instant(), "b": instant()}) as s:
        held = asyncio.create_task(s.ask("a", hold=str(tmp_path / "go")))
        await s.until("a", in_flight=1)
        queued = asyncio.create_task(s.ask("b"))
        await s.until("a", state="draining")
        await s.controller.wind_down()

        async def left(count):
            return (await s.http.get("/health")).json().get("requests") == count

        await eventually(lambda: left(2))
        assert (await s.ask("a")).json()["error"]["message"] == "This server is stopping."
        (tmp_path / "go").touch()
        assert [(await task).status_code for task in (held, queued)] == [200, 200]
        await eventually(lambda: left(0))
