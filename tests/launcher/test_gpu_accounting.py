"""The GPU path, with a double for NVML. tests/gpu has its counterparts for a real card."""

import os

import pytest

from fma_ray import devices
from fma_ray.config.schema import Engines, ModelConfig
from fma_ray.devices import Memory
from fma_ray.errors import FmaError
from fma_ray.launcher.memory import Footprint
from fma_ray.launcher.recipes import choose_engine
from tests.doubles import ledger
from tests.doubles.nvml import pynvml
from tests.support.stack import instant, stack

pytestmark = pytest.mark.slow

GIB = 2**30


@pytest.fixture
def card(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "pynvml", pynvml)
    monkeypatch.setattr(devices, "_initialised", False)
    monkeypatch.setenv("GPU_LEDGER", str(tmp_path))

    def on(names="ab", index="0", portion=1.0):
        models = dict.fromkeys(names, instant(engine=ledger.PATH))
        return stack(tmp_path, models, held=devices.find_gpus([index], portion))

    return on


def stranger_takes(folder, gib):
    (folder / str(os.getpid())).write_text(str(int(gib * GIB)))


def test_gpus_are_found_by_index_or_by_uuid(card):
    assert [gpu.id for gpu in devices.find_gpus(["1", "GPU-aa"])] == ["GPU-bbbb-1", "GPU-aaaa-0"]
    with pytest.raises(FmaError, match="none of them is '7'"):
        devices.find_gpus(["7"])


@pytest.mark.parametrize(("portion", "gib"), [(1, 24 * 0.9 - 1), (0.5, 12 * 0.9 - 1)])
async def test_an_engine_gets_its_card_and_its_share_less_a_context(card, portion, gib):
    async with card(index="1", portion=portion) as s:
        reply = (await s.ask("a", echo=True)).json()
        assert reply["env"]["CUDA_VISIBLE_DEVICES"] == "1"
        assert reply["env"]["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
        assert reply["spec"]["device"] == "cuda"
        assert reply["spec"]["memory_fraction"] == pytest.approx(gib / 24)


@pytest.mark.parametrize("foreign_pids", [False, True])
async def test_residue_is_measured_and_kept_within_the_reserve(card, tmp_path, foreign_pids):
    if foreign_pids:
        (tmp_path / "foreign").touch()
    async with card("abcd") as s:
        for model in "abcd":
            await s.ask(model)
        assert await s.states() == {"a": "stopped", "b": "asleep", "c": "asleep", "d": "awake"}
        sleeper = (await s.engines())["b"]
        assert (sleeper.residue_bytes, sleeper.residue_is_estimate) == (GIB, foreign_pids)


@pytest.mark.parametrize(("pid", "awake_gib", "residue_gib"), [(1, 22, 1), (2, 20, 0.5)])
def test_growth_under_load_does_not_hide_the_residue(pid, awake_gib, residue_gib):
    loaded, asleep = Memory(2 * GIB, {1: 22 * GIB}), Memory(23 * GIB, {1: GIB})
    footprint = Footprint(20 * GIB).after_sleep(loaded, asleep, [pid])
    assert footprint == Footprint(awake_gib * GIB, residue_gib * GIB, is_estimate=pid == 2)


async def test_a_full_card_fails_the_start_with_the_sizes(card, tmp_path):
    stranger_takes(tmp_path, 23.5)
    async with card() as s:
        message = (await s.ask("a")).json()["error"]["message"]
        assert "too little memory on GPU 0: 512 MiB is free" in message


async def test_a_sleeper_that_no_longer_fits_is_replaced_by_a_smaller_engine(card, tmp_path):
    async with card() as s:
        await s.ask("a")
        await s.controller.sleep("a")
        stranger_takes(tmp_path, 12)
        reply = (await s.ask("a", echo=True)).json()
        assert reply["spec"]["memory_fraction"] == pytest.approx(11 / 24)
        assert "failed to wake: too little memory" in await s.log("a")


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
    assert choose_engine(ModelConfig(model="m"), engines, version, gpu) == expected
