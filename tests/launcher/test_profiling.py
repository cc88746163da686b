"""Other engines switch beside a start, except while that would upset a measurement of memory."""

import asyncio

import pytest

from fma_ray import devices
from fma_ray.errors import FmaError
from fma_ray.protocol.engine import Drain
from fma_ray.protocol.memory import Tier
from testkit.doubles import ledger
from testkit.stack import instant

pytestmark = pytest.mark.slow

GIB = 2**30
BEFORE, AFTER = "before-profiling", "after-profiling"


@pytest.fixture
def beside_a_start(lone_launcher, nvml):
    """Return a function that starts model `a` on half of a GPU, and then holds `b` at a step."""

    async def begin(step, **fields_of_b):
        half = instant(engine=ledger.PATH, gpu=0.5)
        [gpu] = devices.find_gpus(["0"])
        launcher = lone_launcher({"a": half, "b": half | fields_of_b}, gpu)
        await launcher.start("a")
        nvml.hold_starts(step)
        start = asyncio.create_task(launcher.start("b"))
        await launcher.until_logged("b", step)
        return launcher, start

    return begin


def sleep(launcher, model):
    return asyncio.create_task(launcher.api.sleep(model, Drain(), Tier.HOST))


async def has_to_wait(operation):
    """Return whether an operation is still under way, well after it could have ended."""
    done, _ = await asyncio.wait([operation], timeout=0.5)
    return not done


async def args_of(http):
    return (await http.post("/v1/completions", json={"echo": True})).json()["spec"]["args"]


@pytest.mark.parametrize("pids", ["own", "foreign"])
async def test_a_sleep_waits_only_until_the_start_has_profiled(beside_a_start, nvml, pids):
    nvml.list_pids_as(pids)
    launcher, start = await beside_a_start(BEFORE)
    nvml.hold_starts(AFTER)
    sleeping = sleep(launcher, "a")
    assert await has_to_wait(sleeping)
    nvml.release_starts(BEFORE)
    await launcher.until_stats("b", profiled=True)
    await sleeping
    inventory = asyncio.create_task(launcher.api.inventory())
    assert launcher.states() == {"a": "asleep", "b": "starting"}

    nvml.release_starts(AFTER)
    await start
    assert [found.state for _, found in (await inventory).engines] == ["asleep", "awake"]
    # The sleep came after the measurement, so the size that was measured is kept.
    await launcher.api.stop("b", Drain())
    assert (await args_of(await launcher.start("b")))[0] == "--kv-cache-memory-bytes"


async def test_a_wake_beside_a_start_leaves_the_rest_of_its_share_free(beside_a_start, nvml):
    launcher, start = await beside_a_start(BEFORE, args="--kv-cache-memory-bytes 1G")
    await launcher.until_stats("b", profiled=True)
    await sleep(launcher, "a")
    # Of 24 GiB, each half has 10.8, so this leaves too little for both although 18 are free.
    nvml.set_held_by_neighbour(gib=4)
    deferred = await launcher.api.wake("a")
    assert deferred.lacking_bytes == pytest.approx(1.6 * GIB, rel=0.001)
    nvml.set_held_by_neighbour(gib=2)
    assert await launcher.api.wake("a") is None
    assert launcher.states() == {"a": "awake", "b": "starting"}
    nvml.release_starts(BEFORE)
    await start


async def test_where_nvml_lists_no_process_a_start_keeps_its_gpu(beside_a_start, nvml):
    nvml.list_pids_as("hidden")
    launcher, start = await beside_a_start(AFTER)
    sleeping = sleep(launcher, "a")
    assert await has_to_wait(sleeping)
    nvml.release_starts(AFTER)
    await asyncio.gather(start, sleeping)


async def test_a_start_that_may_have_to_profile_again_keeps_its_gpu(beside_a_start, nvml):
    nvml.set_held_by_neighbour(gib=2)
    launcher, start = await beside_a_start(BEFORE)
    nvml.resize_neighbour_during_next_start(gib=1)
    nvml.hold_starts(AFTER)
    nvml.release_starts(BEFORE)
    await launcher.until_logged("b", AFTER)
    sleeping = sleep(launcher, "a")
    assert await has_to_wait(sleeping)
    nvml.release_starts(AFTER)
    await asyncio.gather(start, sleeping)
    await launcher.until_logged("b", "Trying again")


async def test_on_a_cpu_slot_only_other_starts_wait_for_a_start(lone_launcher):
    third = instant(gpu=0.3)
    launcher = lone_launcher({"a": third, "b": third | {"args": "--hang-in start"}, "c": third})
    await launcher.start("a")
    hanging = asyncio.create_task(launcher.start("b"))
    await launcher.until_stats("b", profiled=True)
    await sleep(launcher, "a")
    await launcher.api.wake("a")
    waiting = asyncio.create_task(launcher.start("c"))
    assert await has_to_wait(waiting)

    await launcher.api.stop("b", Drain())
    with pytest.raises(FmaError, match="it was told to stop"):
        await hanging
    await waiting
    assert launcher.states() == {"a": "awake", "c": "awake"}
    assert "b" not in [stats.engine for stats in (await launcher.api.stats(0))[1]]
