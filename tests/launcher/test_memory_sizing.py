"""A new engine gets its share of a GPU's memory, and the KV cache size that an earlier one found.

That size is read from vLLM's log, so the log lines here are taken from the installed vLLM's source.
"""

import re
from types import SimpleNamespace

import pytest

from fma_ray import devices
from fma_ray.config import ModelConfig
from fma_ray.config.schema import Budgets
from fma_ray.devices import GpuMemoryUsage
from fma_ray.engines.base import EngineSpec
from fma_ray.engines.driver_registry import VLLM
from fma_ray.launcher.engine_plan import EnginePlan
from fma_ray.launcher.memory.sizing import KvCacheSizer
from fma_ray.protocol.revision import Revision, WeightsId
from fma_ray.protocol.shares import Device
from fma_ray.protocol.swap import EngineGroup
from testkit.processes import VLLM_PYTHON

GIB = 2**30
SIZE_FLAG = "--kv-cache-memory-bytes"
HALF_A_GPU = ModelConfig.model_validate({"model": "m", "gpu": 0.5})
GPU = Device(id="GPU-a", kind="gpu", index=0, name="Some GPU", memory_bytes=24 * GIB)
EMPTY_GPU = {GPU: GpuMemoryUsage(free_bytes=24 * GIB, bytes_by_pid={})}


def vllm_source(path):
    assert VLLM_PYTHON.exists(), "Run `make install-vllm` first."
    [file] = VLLM_PYTHON.parents[1].glob(f"lib/*/site-packages/vllm/{path}")
    return file.read_text()


def vllm_text(beginning):
    """Return the one string in vLLM's GPU worker that begins so."""
    source = vllm_source("v1/worker/gpu_worker.py")
    [text] = re.findall(rf'"({re.escape(beginning)}[^"]*)"', source)
    return text


def cache_size_line(gib):
    return vllm_text("Available KV cache memory") % gib


def plan(engine_id, args=(), model="m", group=None):
    spec = EngineSpec(names=[model], model=model, args=list(args))
    return EnginePlan(
        engine_id=engine_id,
        revision=Revision(name=model, config=HALF_A_GPU),
        fetched=SimpleNamespace(spec=spec, weights=WeightsId(), engine_group=group),
        driver=VLLM,
        runtime=None,
        devices=[GPU],
        share=HALF_A_GPU.share,
        share_bytes=12 * GIB,
        fit=SimpleNamespace(room=None, cache_factor=1),
    )


def is_given_a_size(sizer, engine_id, **fields):
    return SIZE_FLAG in sizer.spec_for(plan(engine_id, **fields), EMPTY_GPU).args


def sizer_after_one_start(**fields):
    sizer = KvCacheSizer(Budgets())
    assert not is_given_a_size(sizer, "first", **fields)
    sizer.record_start(plan("first", **fields), cache_size_line(4.01), neighbours_changed=False)
    return sizer


def test_the_size_in_vllms_log_goes_to_the_next_engine_under_a_flag_that_vllm_has():
    flag, size = sizer_after_one_start().spec_for(plan("second"), EMPTY_GPU).args
    assert f'"{flag}"' in vllm_source("engine/arg_utils.py")
    assert int(size) == pytest.approx(4 * GIB)


def test_a_size_goes_to_the_other_models_of_its_group_and_to_no_others():
    sizer = sizer_after_one_start(group=EngineGroup("shape"))
    assert is_given_a_size(sizer, "second", model="tuned", group=EngineGroup("shape"))
    assert not is_given_a_size(sizer, "third", model="lora", group=EngineGroup("shape", 16))
    assert not is_given_a_size(sizer_after_one_start(), "second", model="tuned")


def test_vllms_error_for_a_disturbed_measurement_is_recognised():
    assert VLLM.was_disturbed(vllm_text("Error in memory profiling"))
    assert not VLLM.was_disturbed(cache_size_line(4.01))


def test_a_size_with_which_a_start_failed_is_measured_again():
    sizer = sizer_after_one_start()
    assert is_given_a_size(sizer, "second")
    sizer.record_failure("second")
    assert not is_given_a_size(sizer, "third")


# The extensible KV cache is newer than the installed vLLM 0.32, so its flag and its log line, in
# the next two tests, cannot be taken from the source.
def test_no_size_is_given_beside_the_flag_that_vllm_refuses_it_with():
    assert not is_given_a_size(
        sizer_after_one_start(args=["--enable_extensible_kv_cache"]), "second"
    )


def test_the_extensible_caches_measured_size_overrides_the_bound_before_it():
    log_text = f"{cache_size_line(4.01)}\n1792 KV cache blocks (3.5 GiB) fit"
    assert VLLM.measured_args([], log_text) == [SIZE_FLAG, str(int(3.49 * GIB))]


@pytest.mark.parametrize(("gpu_gib", "reserve_gib"), [(80, 8), (24, 4), (10, 2)])
def test_a_small_gpu_keeps_more_than_a_tenth_for_sleepers(gpu_gib, reserve_gib):
    assert Budgets().reserve(gpu_gib * GIB) * gpu_gib == pytest.approx(reserve_gib)
    assert Budgets(sleeper_gpu_memory="10%").reserve(gpu_gib * GIB) == 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("portion", "share", "expected_gib"),
    [(1, 1, 24 * 0.9 - 1), (0.5, 1, 12 * 0.9 - 1), (0.5, 0.25, 6 * 0.9 - 1), (1, "8GB", 7)],
)
async def test_an_engine_gets_its_gpu_and_its_share_less_a_cuda_context(
    gpu_stack, portion, share, expected_gib
):
    async with gpu_stack(gpus=["1"], portion=portion, gpu=share) as s:
        echo = (await s.ask("a", echo=True)).json()
        assert echo["env"]["CUDA_VISIBLE_DEVICES"] == "1"
        assert echo["env"]["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
        assert echo["spec"]["device"] == "cuda"
        assert echo["spec"]["memory_fraction"] == pytest.approx(expected_gib / 24)


@pytest.mark.slow
async def test_two_halves_are_awake_together_and_leave_only_the_reserve_free(gpu_stack):
    async with gpu_stack("abc", gpu=0.5) as s:
        await s.ask("a")
        await s.ask("b")
        assert await s.states() == {"a": "awake", "b": "awake", "c": "stopped"}
        [gpu] = devices.find_gpus(["0"])
        assert devices.read_memory(gpu).free_bytes == pytest.approx(2.4 * GIB)
        await s.ask("c")
        assert await s.states() == {"a": "asleep", "b": "awake", "c": "awake"}


@pytest.mark.slow
async def test_a_tensor_parallel_engine_sees_both_gpus_and_can_sleep(gpu_stack):
    async with gpu_stack(gpus=["0", "1"], gpu=2) as s:
        echo = (await s.ask("a", echo=True)).json()
        assert echo["env"]["CUDA_VISIBLE_DEVICES"] == "0,1"
        assert echo["spec"]["memory_fraction"] == pytest.approx((24 * 0.9 - 2.5) / 24)
        assert echo["spec"]["device_count"] == 2
        await s.ask("b")
        assert (await s.ask("a")).headers["x-fma-start"] == "hot"


@pytest.mark.slow
async def test_a_start_on_a_full_gpu_fails_and_gives_the_sizes(gpu_stack, nvml):
    nvml.set_held_by_neighbour(gib=23.5)
    async with gpu_stack() as s:
        message = (await s.ask("a")).json()["error"]["message"]
        assert "too little memory on GPU 0: 512 MiB is free" in message
