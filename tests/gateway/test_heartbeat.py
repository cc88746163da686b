"""A gateway notices a controller that stops answering without closing its connections."""

import asyncio

import pytest

from fma_ray.gateway import admin, heartbeat
from testkit.stack import instant, stack

pytestmark = pytest.mark.slow


async def never_answer(*_):
    await asyncio.Event().wait()


async def test_while_the_controller_is_silent_only_what_needs_it_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeat, "CONTROLLER_TIMEOUT_S", 2)
    monkeypatch.setattr(admin, "READ_TIMEOUT_S", 0.1)
    async with stack(tmp_path, {"a": instant(preload=True), "b": instant()}) as server:
        await server.ready()
        await server.ask("a")
        monkeypatch.setattr(server.controller.routing, "acquire", never_answer)
        monkeypatch.setattr(server.controller.routing, "heartbeat", never_answer)
        monkeypatch.setattr(server.controller.admin, "status", never_answer)
        for response in (
            await server.ask("b"),
            await server.http.get("/fma/v1/status"),
            await server.http.get("/metrics"),
        ):
            assert "controller does not answer" in response.json()["error"]["message"]
        assert (await server.ask("a")).status_code == 200
