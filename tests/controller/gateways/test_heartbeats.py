"""The controller notices a dead gateway by its missing heartbeats. Launchers are doubles here."""

import asyncio

import pytest

from fma_ray.controller.gateways import heartbeats
from fma_ray.errors import FmaError
from fma_ray.protocol.request_metrics import RequestMetrics
from tests.controller.doubles import FakeLauncher, config_of


async def test_only_the_dead_gateways_requests_are_cancelled(start_controller, monkeypatch):
    monkeypatch.setattr(heartbeats, "GATEWAY_TIMEOUT_S", 0.1)
    launcher = FakeLauncher()
    launcher.may_start.clear()
    routing = start_controller(config_of("a"), launchers={"one": launcher}).routing
    await routing.routes(None)  # This returns once the launcher is attached.
    # The waiters' ids are misleading on purpose: only the argument names the gateway.
    kept = asyncio.create_task(routing.acquire("alive", "dead-1", "a"))
    await routing.heartbeat("dead", RequestMetrics(), [])
    with pytest.raises(FmaError, match="gateway stalled"):
        await routing.acquire("dead", "alive-1", "a")
    launcher.may_start.set()
    assert (await kept).start == "warm"


async def test_the_response_to_a_heartbeat_lists_the_dead_engines(start_controller):
    controller = start_controller(config_of("a"), launchers={"one": FakeLauncher()})
    routing = controller.routing
    assert await routing.heartbeat("gateway", RequestMetrics(), ["unknown-so-far"]) == []
    engine = (await routing.acquire("gateway", "waiter", "a")).route.engine
    assert await routing.heartbeat("gateway", RequestMetrics(), [engine, "gone"]) == ["gone"]
