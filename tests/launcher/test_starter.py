"""A start that another process on the GPU has disturbed is repeated, and its size is not kept."""

import pytest

pytestmark = pytest.mark.slow

GIB = 2**30


async def args_of_next_engine(s):
    await s.controller.admin.stop("a")
    return (await s.ask("a", echo=True)).json()["spec"]["args"]


async def test_on_a_shared_gpu_a_disturbed_start_is_repeated_and_the_new_size_kept(gpu_stack, nvml):
    async with gpu_stack(gpu=0.5) as s:
        nvml.disturb_next_start()
        assert (await s.ask("a", echo=True)).json()["spec"]["args"] == []
        assert "Trying again" in await s.log("a")
        flag, size = await args_of_next_engine(s)
        assert flag == "--kv-cache-memory-bytes"
        assert int(size) == pytest.approx(4 * GIB)


@pytest.mark.parametrize(
    ("neighbour_gib", "is_repeated"), [(6, False), (1, True)], ids=["grows", "shrinks"]
)
async def test_a_size_that_was_measured_while_a_neighbour_changed_is_not_kept(
    gpu_stack, nvml, neighbour_gib, is_repeated
):
    nvml.set_held_by_neighbour(gib=4)
    nvml.resize_neighbour_during_next_start(neighbour_gib)
    async with gpu_stack(gpu=0.5) as s:
        pid = (await s.ask("a")).json()["pid"]
        assert nvml.held_bytes(pid) <= 12 * 0.9 * GIB
        assert ("Trying again" in await s.log("a")) == is_repeated
        # Only a repeated start has made an undisturbed measurement.
        assert bool(await args_of_next_engine(s)) == is_repeated
