"""When an engine is given the KV cache size that an earlier one found."""

from fma_ray.config import ModelConfig
from fma_ray.config.schema import Budgets
from fma_ray.devices import GpuMemoryUsage
from fma_ray.engines.registry import VLLM
from fma_ray.launcher.sizing import Sizing
from fma_ray.protocol.shares import Device

GIB = 2**30
FREE = {Device("GPU-a", "gpu", 0, "Card", 24 * GIB): GpuMemoryUsage(24 * GIB, {})}


def after_one_start(*args):
    """Return the sizing, and a function that says whether an engine is given a size."""
    model = ModelConfig.model_validate({"model": "m", "gpu": 0.5, "args": list(args)})
    sizing = Sizing("m", model, "m", driver=VLLM, budgets=Budgets())

    def is_given_a_size(engine_id):
        return "--kv-cache-memory-bytes" in sizing.describe(engine_id, model.share, FREE).args

    assert not is_given_a_size("first")
    sizing.learn("first", "Available KV cache memory: 4.01 GiB", disturbed=False)
    return sizing, is_given_a_size


def test_a_size_with_which_a_start_failed_is_measured_afresh():
    sizing, is_given_a_size = after_one_start()
    assert is_given_a_size("second")
    sizing.forget("second")
    assert not is_given_a_size("third")


def test_no_size_is_given_beside_the_flag_that_vllm_refuses_it_with():
    _, is_given_a_size = after_one_start("--enable_extensible_kv_cache")
    assert not is_given_a_size("second")


def test_the_measured_size_wins_over_the_bound_before_it():
    log = "Available KV cache memory: 4.01 GiB\n1792 KV cache blocks (3.5 GiB) fit"
    assert VLLM.measured_args([], log)[1] == str(int(3.49 * 2**30))
