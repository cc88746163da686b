"""What a sleeper holds, on its GPU and in host memory, is counted against the budgets."""

import pytest

pytestmark = pytest.mark.slow

GIB = 2**30


@pytest.mark.parametrize("pids", ["own", "foreign", "hidden"])
async def test_residue_is_measured_and_kept_within_the_reserve(gpu_stack, nvml, pids):
    nvml.list_pids_as(pids)
    async with gpu_stack("abcd", budgets={"eviction": "lru"}) as s:
        for model in "abcd":
            await s.ask(model)
        assert await s.states() == {"a": "stopped", "b": "asleep", "c": "asleep", "d": "awake"}
        sleeper = (await s.engines())["b"]
        assert sleeper.residue_bytes == GIB
        assert sleeper.residue_is_estimate == (pids == "hidden")


@pytest.mark.parametrize(
    ("level", "state", "evictions"), [(1, "stopped", 1), (2, "asleep", 0)], ids=["1", "2"]
)
async def test_weights_too_large_for_host_memory_sleep_only_at_level_2(
    gpu_stack, tmp_path, level, state, evictions
):
    model = tmp_path / "large"
    model.mkdir()
    with (model / "model.safetensors").open("wb") as weights:
        weights.truncate(10 * GIB)  # The file is sparse, so it takes no room on the disk.
    async with gpu_stack(budgets={"host_memory": "2GiB"}, model=str(model), sleep_level=level) as s:
        assert (await s.ask("a", echo=True)).json()["spec"]["sleep_level"] == level
        assert await s.controller.admin.sleep("a") == state
        reasons = await s.reasons("a", "evict")
        assert len(reasons) == evictions
        assert all("sleep_level: 2" in reason for reason in reasons)
