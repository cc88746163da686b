"""The GPU path, with a double for NVML. tests/gpu has its counterparts for a real card."""

import asyncio
import os
import shutil
from types import SimpleNamespace

import pytest

from fma_ray import devices
from fma_ray.cli import doctor
from fma_ray.config.schema import Budgets, Engines, ModelConfig
from fma_ray.devices import GpuMemoryUsage
from fma_ray.engines import registry
from fma_ray.errors import FmaError
from fma_ray.launcher import launcher
from fma_ray.launcher.footprint import Footprint
from fma_ray.launcher.runtime import choose_driver
from testkit.doubles import ledger
from testkit.doubles.nvml import pynvml
from testkit.stack import eventually, instant, stack

pytestmark = pytest.mark.slow

GIB = 2**30


@pytest.fixture
def card(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "pynvml", pynvml)
    monkeypatch.setattr(devices, "_initialised", False)
    monkeypatch.setenv("GPU_LEDGER", str(tmp_path))
    monkeypatch.setitem(
        registry.BUILT_IN, ledger.PATH, ledger.LedgerDriver(ledger.PATH, ledger.PATH)
    )

    def on(names="ab", index="0", portion=1.0, budgets=None, **fields):
        models = dict.fromkeys(names, instant(engine=ledger.PATH, **fields))
        held = devices.find_gpus(list(index), portion)
        return stack(
            tmp_path, models, held=held, budgets={"sleeper_gpu_memory": "10%", **(budgets or {})}
        )

    return on


def stranger_takes(folder, gib):
    process_holds(folder, os.getpid(), gib)


def process_holds(folder, pid, gib):
    (folder / str(pid)).write_text(str(int(gib * GIB)))


def test_gpus_are_found_by_index_or_by_uuid(card):
    assert [gpu.id for gpu in devices.find_gpus(["1", "GPU-aa"])] == ["GPU-bbbb-1", "GPU-aaaa-0"]
    with pytest.raises(FmaError, match="none of them is '7'"):
        devices.find_gpus(["7"])


@pytest.mark.parametrize(
    ("portion", "gpu", "gib"),
    [(1, 1, 24 * 0.9 - 1), (0.5, 1, 12 * 0.9 - 1), (0.5, 0.25, 6 * 0.9 - 1), (1, "8GB", 7)],
)
async def test_an_engine_gets_its_card_and_its_share_less_a_context(card, portion, gpu, gib):
    async with card(index="1", portion=portion, gpu=gpu) as s:
        reply = (await s.ask("a", echo=True)).json()
        assert reply["env"]["CUDA_VISIBLE_DEVICES"] == "1"
        assert reply["env"]["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
        assert reply["spec"]["device"] == "cuda"
        assert reply["spec"]["memory_fraction"] == pytest.approx(gib / 24)


@pytest.mark.parametrize("pids", ["own", "foreign", "hidden"])
async def test_residue_is_measured_and_kept_within_the_reserve(card, tmp_path, pids):
    (tmp_path / pids).touch()
    async with card("abcd", budgets={"eviction": "lru"}) as s:
        for model in "abcd":
            await s.ask(model)
        assert await s.states() == {"a": "stopped", "b": "asleep", "c": "asleep", "d": "awake"}
        sleeper = (await s.engines())["b"]
        assert (sleeper.residue_bytes, sleeper.residue_is_estimate) == (GIB, pids == "hidden")


@pytest.mark.parametrize("listed_as", [7, 10**7])
@pytest.mark.parametrize("growth_gib", [0.5, 3])
def test_growth_under_load_does_not_hide_the_residue_under_any_process_id(listed_as, growth_gib):
    def card_with(gib):  # A stranger has the id that one of the engine's processes has.
        return GpuMemoryUsage(
            int((20 - gib) * GIB), {8: 4 * GIB} | ({listed_as: gib * GIB} if gib else {})
        )

    footprint = Footprint.after_start(card_with(0), card_with(10), [7, 8])
    footprint = footprint.after_sleep(card_with(10 + growth_gib), card_with(1.75), [7, 8])
    assert (footprint.residue_bytes, footprint.is_estimate) == (1.75 * GIB, False)
    assert footprint.wake_bytes == (8.25 + growth_gib) * GIB


def test_an_estimate_of_the_residue_never_falls_and_still_checks_the_wake():
    footprint = Footprint.after_start(
        GpuMemoryUsage(24 * GIB, {}), GpuMemoryUsage(14 * GIB, {}), [7]
    )
    for free_gib in (14, 13):
        footprint = footprint.after_sleep(
            GpuMemoryUsage(free_gib * GIB, {}), GpuMemoryUsage(22 * GIB, {}), [7]
        )
    assert (footprint.residue_bytes, footprint.wake_bytes) == (2 * GIB, 9 * GIB)


async def test_two_halves_are_awake_together_and_fill_the_card_but_for_the_reserve(card):
    async with card("abc", gpu=0.5) as s:
        await s.ask("a")
        await s.ask("b")
        assert await s.states() == {"a": "awake", "b": "awake", "c": "stopped"}
        [gpu] = devices.find_gpus(["0"])
        assert devices.read_memory(gpu).free_bytes == pytest.approx(2.4 * GIB)
        await s.ask("c")
        assert await s.states() == {"a": "asleep", "b": "awake", "c": "awake"}


async def test_a_tensor_parallel_engine_sees_both_cards(card):
    async with card(index="01", gpu=2) as s:
        first, _, again = [await s.ask(model, echo=True) for model in "aba"]
        assert first.json()["env"]["CUDA_VISIBLE_DEVICES"] == "0,1"
        assert first.json()["spec"]["memory_fraction"] == pytest.approx((24 * 0.9 - 2.5) / 24)
        assert (first.json()["spec"]["device_count"], again.headers["x-fma-start"]) == (2, "hot")


async def test_on_a_shared_card_a_disturbed_start_is_repeated_and_the_cache_size_kept(
    card, tmp_path
):
    async with card(gpu=0.5) as s:
        (tmp_path / "disturb").touch()
        assert (await s.ask("a", echo=True)).json()["spec"]["args"] == []
        assert "Trying again" in await s.log("a")
        await s.controller.admin.stop("a")
        flag, size = (await s.ask("a", echo=True)).json()["spec"]["args"]
        assert (flag, int(size)) == ("--kv-cache-memory-bytes", pytest.approx(4 * GIB))


@pytest.mark.parametrize(("gib_after", "is_repeated"), [(6, False), (1, True)])
async def test_a_size_that_a_neighbour_upset_is_not_kept(card, tmp_path, gib_after, is_repeated):
    stranger_takes(tmp_path, 4)
    (tmp_path / "neighbour").write_text(f"{os.getpid()} {gib_after * GIB}")
    async with card(gpu=0.5) as s:
        pid = (await s.ask("a")).json()["pid"]
        assert int((tmp_path / str(pid)).read_text()) <= 12 * 0.9 * GIB
        assert ("Trying again" in await s.log("a")) == is_repeated
        await s.controller.admin.stop("a")
        assert bool((await s.ask("a", echo=True)).json()["spec"]["args"]) == is_repeated


async def three_sleepers(s):
    pids = {model: (await s.ask(model)).json()["pid"] for model in "abcaaa"}
    await s.controller.admin.sleep("a")
    return pids


async def test_a_sleeper_that_has_grown_is_recycled_before_the_next_wake(card, tmp_path):
    async with card("abc", budgets={"sleeper_gpu_memory": "20%"}) as s:
        process_holds(tmp_path, (await three_sleepers(s))["a"], 4.5)
        assert (await s.ask("b")).headers["x-fma-start"] == "hot"
        assert await s.states() == {"a": "stopped", "b": "awake", "c": "asleep"}
        [reason] = await s.reasons("a", "evict")
        assert reason.startswith("its residue has grown to 4.5 GiB")


async def test_growth_is_noticed_without_a_wake_too(card, tmp_path, monkeypatch):
    monkeypatch.setattr(launcher, "WEIGH_INTERVAL_S", 0.05)
    async with card("abc", budgets={"sleeper_gpu_memory": "20%"}) as s:
        process_holds(tmp_path, (await three_sleepers(s))["a"], 4.5)
        assert await eventually(lambda: s.reasons("a", "evict"))


@pytest.mark.parametrize("foreign_pids", [False, True])
async def test_a_strangers_memory_is_blamed_on_no_sleeper(card, tmp_path, foreign_pids):
    if foreign_pids:
        (tmp_path / "foreign").touch()
    async with card("abc", budgets={"sleeper_gpu_memory": "20%"}, gpu=0.6) as s:
        await three_sleepers(s)
        stranger_takes(tmp_path, 6)
        assert [(await s.ask(model)).headers["x-fma-start"] for model in "bca"] == ["hot"] * 3
        assert {engine.residue_bytes for engine in (await s.engines()).values()} == {GIB}


@pytest.mark.parametrize(("level", "state"), [(1, "stopped"), (2, "asleep")])
async def test_weights_too_large_for_host_memory_sleep_only_at_level_2(
    card, tmp_path, level, state
):
    (tmp_path / "large").mkdir()
    with (tmp_path / "large/model.safetensors").open("wb") as weights:
        weights.truncate(10 * GIB)  # Sparse: it takes no room on the disk.
    fields = {"model": str(tmp_path / "large"), "sleep_level": level}
    async with card(budgets={"host_memory": "2GiB"}, **fields) as s:
        assert (await s.ask("a", echo=True)).json()["spec"]["sleep_level"] == level
        assert await s.controller.admin.sleep("a") == state
        assert ["try sleep_level: 2" in r for r in await s.reasons("a", "evict")] == [True] * (
            2 - level
        )


async def test_a_full_card_fails_the_start_with_the_sizes(card, tmp_path):
    stranger_takes(tmp_path, 23.5)
    async with card() as s:
        message = (await s.ask("a")).json()["error"]["message"]
        assert "too little memory on GPU 0: 512 MiB is free" in message


@pytest.mark.parametrize("pids", ["own", "hidden"])
async def test_a_sleeper_outlasts_a_neighbours_peak(card, tmp_path, pids):
    (tmp_path / pids).touch()
    async with card() as s:
        await s.ask("a")
        await s.controller.admin.sleep("a")
        stranger_takes(tmp_path, 12)
        reply = asyncio.create_task(s.ask("a"))

        async def is_told_why():
            return "lacks 9.6 GiB" in (
                (await s.controller.admin.status()).models[0].why_waiting or ""
            )

        await eventually(is_told_why)
        stranger_takes(tmp_path, 0)
        assert (await reply).headers["x-fma-start"] == "hot"


async def test_a_sleeper_that_no_longer_fits_is_replaced_by_a_smaller_engine(card, tmp_path):
    async with card(max_wait=0) as s:
        await s.ask("a")
        await s.controller.admin.sleep("a")
        stranger_takes(tmp_path, 12)
        reply = (await s.ask("a", echo=True)).json()
        assert reply["spec"]["memory_fraction"] == pytest.approx(11 / 24)
        assert "a smaller engine takes its place" in (await s.reasons("a", "evict"))[0]


@pytest.mark.parametrize(("card_gib", "reserve_gib"), [(80, 8), (24, 4), (10, 2)])
def test_a_small_card_keeps_more_than_a_tenth_for_sleepers(card_gib, reserve_gib):
    assert Budgets().reserve(card_gib * GIB) * card_gib == pytest.approx(reserve_gib)
    assert Budgets(sleeper_gpu_memory="10%").reserve(card_gib * GIB) == 0.1


@pytest.mark.parametrize(
    ("owner", "name", "fault", "said"),
    [
        (pynvml, "nvmlDeviceGetComputeMode", lambda _: 3, "nvidia-smi -i 0 -c DEFAULT"),
        (pynvml, "nvmlDeviceGetMigMode", lambda _: (1, 1), "has MIG on"),
        (pynvml, "nvmlSystemGetCudaDriverVersion", lambda: 12080, "supports only CUDA 12"),
        (shutil, "which", lambda _: None, "no C compiler"),
    ],
)
def test_the_doctor_finds_the_usual_first_failures(card, monkeypatch, owner, name, fault, said):
    runtime = SimpleNamespace(name="nvidia-cuda-runtime", version="13.0.96")
    monkeypatch.setattr(doctor.metadata, "distributions", lambda: [runtime])
    monkeypatch.setattr(shutil, "which", lambda program: program)
    assert not [finding for finding in doctor.examine() if said in finding.text]
    monkeypatch.setattr(owner, name, fault)
    assert [finding for finding in doctor.examine() if said in finding.text]


@pytest.mark.parametrize(
    ("version", "gpu", "python", "expected"),
    [
        (None, True, None, "torch"),
        ("0.35.0", True, None, "vllm"),
        ("0.35.0", False, None, "torch"),
        ("0.32.0+cpu", False, None, "vllm"),
        ("0.32.0+cpu", True, None, "torch"),
        (None, False, "/other/python", "vllm"),
    ],
)
def test_auto_takes_vllm_where_it_can_run(version, gpu, python, expected):
    engines = Engines.model_validate({"vllm": {"python": python}})
    assert choose_driver(ModelConfig(model="m"), engines, version, gpu=gpu).name == expected
