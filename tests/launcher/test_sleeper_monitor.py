"""A sleeper that leaks is evicted, and a wake waits while its GPU has too little free memory."""

import asyncio

import pytest

from fma_ray.launcher import sleeper_monitor
from testkit.stack import eventually

pytestmark = pytest.mark.slow

GIB = 2**30
ROOM_FOR_THREE = {"sleeper_gpu_memory": "20%"}


async def make_three_sleepers(s):
    """Put a, b and c to sleep, and return their process ids. Model a has had the most requests."""
    pids = {model: (await s.ask(model)).json()["pid"] for model in "abcaaa"}
    await s.controller.admin.sleep("a")
    return pids


async def test_a_sleeper_that_has_grown_is_evicted_before_the_next_wake(gpu_stack, nvml):
    async with gpu_stack("abc", budgets=ROOM_FOR_THREE) as s:
        pids = await make_three_sleepers(s)
        nvml.set_held(pids["a"], gib=4.5)
        assert (await s.ask("b")).headers["x-fma-start"] == "hot"
        assert await s.states() == {"a": "stopped", "b": "awake", "c": "asleep"}
        [reason] = await s.reasons("a", "evict")
        assert reason.startswith("its residue has grown to 4.5 GiB")


async def test_growth_is_noticed_without_a_wake_too(gpu_stack, nvml, monkeypatch):
    monkeypatch.setattr(sleeper_monitor, "MEASURE_INTERVAL_S", 0.05)
    async with gpu_stack("abc", budgets=ROOM_FOR_THREE) as s:
        pids = await make_three_sleepers(s)
        nvml.set_held(pids["a"], gib=4.5)
        assert await eventually(lambda: s.reasons("a", "evict"))


@pytest.mark.parametrize("pids", ["own", "foreign"])
async def test_a_neighbours_memory_is_blamed_on_no_sleeper(gpu_stack, nvml, pids):
    nvml.list_pids_as(pids)
    async with gpu_stack("abc", budgets=ROOM_FOR_THREE, gpu=0.6) as s:
        await make_three_sleepers(s)
        nvml.set_held_by_neighbour(gib=6)
        for model in "bca":
            assert (await s.ask(model)).headers["x-fma-start"] == "hot"
        assert {engine.residue_bytes for engine in (await s.engines()).values()} == {GIB}


@pytest.mark.parametrize("pids", ["own", "hidden"])
async def test_a_wake_waits_until_a_neighbour_has_freed_memory(gpu_stack, nvml, pids):
    nvml.list_pids_as(pids)
    async with gpu_stack() as s:
        await s.ask("a")
        await s.controller.admin.sleep("a")
        nvml.set_held_by_neighbour(gib=12)
        response = asyncio.create_task(s.ask("a"))

        async def status_says_why():
            status = await s.controller.admin.status()
            return "lacks 9.6 GiB" in (status.models[0].why_waiting or "")

        await eventually(status_says_why)
        nvml.set_held_by_neighbour(gib=0)
        assert (await response).headers["x-fma-start"] == "hot"


async def test_a_sleeper_that_no_longer_fits_is_replaced_by_a_smaller_engine(gpu_stack, nvml):
    async with gpu_stack(max_wait=0) as s:
        await s.ask("a")
        await s.controller.admin.sleep("a")
        nvml.set_held_by_neighbour(gib=12)
        echo = (await s.ask("a", echo=True)).json()
        assert echo["spec"]["memory_fraction"] == pytest.approx(11 / 24)
        assert "a smaller engine takes its place" in (await s.reasons("a", "evict"))[0]
