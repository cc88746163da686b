"""Queues, replicas and budgets, with engine processes behind a real controller and gateway."""

import asyncio
from collections import Counter

import pytest

from fma_ray import devices
from testkit.stack import eventually, instant, stack

pytestmark = pytest.mark.slow


async def until_waiting(server, count):
    async def reached():
        return (
            sum(model.waiting for model in (await server.controller.admin.status()).models) == count
        )

    await eventually(reached)


async def test_a_full_queue_is_a_429_with_retry_after(tmp_path):
    async with stack(tmp_path, {"a": instant(), "b": instant(max_queue=2)}) as server:
        held = asyncio.create_task(server.ask("a", hold=str(tmp_path / "go")))
        await server.until("a", in_flight=1)
        queued = asyncio.gather(held, server.ask("b"), server.ask("b"))
        await until_waiting(server, 2)
        response = await server.ask("b")
        assert (response.status_code, response.json()["error"]["code"]) == (429, "queue_full")
        assert int(response.headers["retry-after"]) >= 1
        (tmp_path / "go").touch()
        assert [response.status_code for response in await queued] == [200] * 3


async def test_a_cancelled_waiter_causes_no_switch(tmp_path):
    async with stack(tmp_path, {"a": instant(), "b": instant()}) as server:
        held = asyncio.create_task(server.ask("a", hold=str(tmp_path / "go")))
        await server.until("a", in_flight=1)
        preemptor = asyncio.create_task(
            server.controller.routing.acquire("gateway", "preemptor", "b")
        )
        await server.until("a", state="draining")
        late = asyncio.create_task(server.ask("a"))
        await until_waiting(server, 2)
        await server.controller.routing.cancel("preemptor")
        assert (await late).headers["x-fma-start"] == "awake"
        (tmp_path / "go").touch()
        assert (await held).status_code == 200
        assert preemptor.exception()
        assert [e.kind for e in await server.controller.admin.events()] == [
            "start",
            "drain",
            "reopen",
        ]


async def test_replicas_grow_under_load_share_it_and_shrink(tmp_path, monkeypatch):
    monkeypatch.setattr("fma_ray.scheduling.policy.replicas.SHRINK_AFTER_S", 0.5)
    models = {"a": instant(replicas={"max": 2, "requests_each": 2})}
    async with stack(tmp_path, models, held=devices.cpu_slots(3, "test")) as server:

        async def engines_are(*expected):
            async def matches():
                engines = (await server.controller.admin.status()).launchers[0].engines
                return sorted((e.state, e.in_flight) for e in engines) == list(expected)

            await eventually(matches)

        def send_three():
            return [
                asyncio.create_task(server.ask("a", hold=str(tmp_path / "go"))) for _ in range(3)
            ]

        requests = send_three()
        await engines_are(("awake", 0), ("awake", 3))
        first = (await server.controller.admin.status()).launchers[0].engines[0].pid

        async def second_answers():
            return (await server.ask("a")).json()["pid"] != first

        await eventually(second_answers)
        requests += send_three()
        await engines_are(("awake", 3), ("awake", 3))
        (tmp_path / "go").touch()
        pids = Counter(response.json()["pid"] for response in await asyncio.gather(*requests))
        assert list(pids.values()) == [3, 3]
        await engines_are(("asleep", 0), ("awake", 0))
        assert await server.reasons("a", "sleep") == ["its model's load has fallen"]


async def test_a_pinned_model_is_awake_at_boot_and_an_idle_one_goes_to_sleep(tmp_path):
    models = {
        "a": instant(gpu=0.5, replicas={"min": 1}),
        "b": instant(gpu=0.5, idle_sleep="100ms"),
        "whole": instant(),
    }
    async with stack(tmp_path, models) as server:
        await server.ready()
        assert (await server.ask("a")).headers["x-fma-start"] == "awake"
        assert (await server.http.post("/fma/v1/sleep", json={"model": "a"})).status_code == 409
        assert "replicas.min holds" in (await server.ask("whole")).json()["error"]["message"]
        await server.ask("b")
        await server.until("b", state="asleep")
        assert (await server.engines())["a"].pinned


async def test_the_host_budget_is_kept_by_measured_memory(tmp_path):
    async with stack(tmp_path, {"a": instant()}) as server:
        await server.ask("a")
        await server.controller.admin.sleep("a")
        one = (await server.engines())["a"].host_bytes
    assert 2**20 < one < 2**28
    budgets = {"host_memory": f"{2.5 * one / 2**20:.3f}MiB"}
    async with stack(tmp_path, dict.fromkeys("abcdef", instant()), budgets=budgets) as server:
        for model in "abcdef":
            await server.ask(model)
        [launcher] = (await server.controller.admin.status()).launchers
        assert 0 < launcher.host_bytes <= launcher.host_budget_bytes
        assert 2 <= len(launcher.engines) < 6
