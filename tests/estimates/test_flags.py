"""How a model's flags, its device and odd configs change the estimate for vLLM."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fma_ray.engines.torch import estimate as torch_estimate
from fma_ray.engines.vllm import estimate
from fma_ray.engines.vllm.driver import VllmDriver
from fma_ray.model_files import summary
from fma_ray.protocol.profile import CacheShape, ModelKind, ModelProfile
from testkit.processes import SMOL
from tests.estimates import architectures as real
from tests.estimates.architectures import CPU, GIB, H100, L4, MIB, OLD_CPU, summary_of

LLAMA = real.LLAMA_3_1_8B
CONFIGS = [each for each in vars(real).values() if isinstance(each, dict) and "model_type" in each]


def profile(config, args="", hardware=H100):
    return estimate.profile(summary_of(config), args.split(), hardware)


@pytest.mark.parametrize(
    ("args", "context", "is_fixed"),
    [
        ("", 131072, False),
        ("--max-model-len auto", 131072, False),
        ("--max-model-len=-1", 131072, False),
        ("--max-model-len 8k", 8000, True),
        ("--max_model_len=8K", 8192, True),
        ("--max-model-len 100 --max-model-l 200", 200, True),
        ('--hf-overrides {"max_position_embeddings":4096}', 4096, False),
        ("--hf-overrides.max_position_embeddings 4096", 4096, False),
    ],
)
def test_the_context_is_the_configs_unless_a_flag_fixes_it(args, context, is_fixed):
    found = profile(LLAMA, args)
    assert (found.max_model_len, found.is_length_fixed) == (context, is_fixed)


@pytest.mark.parametrize(
    "args",
    [
        "--cpu-offload-gb 4",
        "--quantization bitsandbytes",
        "-pp 2",
        "--data-parallel-size 2",
        "--num-gpu-blocks-override 100",
        '--speculative-config {"model":"a/draft","num_speculative_tokens":3}',
        "--dtype int3",
        "--max-num-seqs many",
    ],
)
def test_a_model_has_no_size_if_a_flag_leaves_it_in_doubt(args):
    assert profile(LLAMA, args) == ModelProfile(kind=ModelKind.GENERATE, max_model_len=131072)


@pytest.mark.parametrize(
    "args", ["--cpu-offload-gb 0", "-pp 1", "--dtype auto", "--quantization None", "--seed 1"]
)
def test_a_flag_that_changes_nothing_leaves_the_estimate_as_it_is(args):
    assert profile(LLAMA, args) == profile(LLAMA)


def test_a_flag_that_names_the_checkpoints_own_quantization_changes_nothing():
    assert profile(real.LLAMA_3_1_8B_W4A16, "-q gptq_marlin") == profile(real.LLAMA_3_1_8B_W4A16)


def test_nothing_is_known_of_a_model_whose_config_is_elsewhere():
    assert profile(LLAMA, "--hf-config-path other") == ModelProfile()


@pytest.mark.parametrize(
    ("config", "less", "more"),
    [
        (LLAMA, "--enforce-eager", ""),
        (LLAMA, "--enforce-eager", "--enforce-eager --no-enforce-eager"),
        (LLAMA, "--max-num-seqs 16", ""),
        (LLAMA, "", "--max-num-batched-tokens 32768"),
        (LLAMA, "", "--no-enable-chunked-prefill"),
        (LLAMA, "", "--performance-mode throughput"),
        (LLAMA, "", "--enable-lora"),
        (LLAMA, "--enable-lora --max-loras 1", "--enable-lora"),
        (LLAMA, "", '--speculative-config {"method":"ngram","num_speculative_tokens":3}'),
        (LLAMA, "--runner pooling", ""),
        (real.MISTRAL_SMALL_3_1, "--language-model-only", ""),
    ],
)
def test_the_overhead_follows_the_flags(config, less, more):
    assert 0 < profile(config, less).overhead_bytes < profile(config, more).overhead_bytes


def test_a_small_gpu_has_smaller_batches_and_so_less_overhead():
    assert profile(LLAMA, hardware=L4).overhead_bytes < 0.6 * profile(LLAMA).overhead_bytes


def test_a_cache_of_a_given_size_is_a_fixed_cost():
    found = profile(LLAMA, "--kv-cache-memory-bytes 2G")
    assert found.overhead_bytes == profile(LLAMA).overhead_bytes + 2 * GIB
    assert found.cache == CacheShape()


def test_an_embedder_and_a_reranker_have_no_cache_and_take_little():
    for config in (real.MINILM_L6, real.MINILM_L6_RERANKER):
        assert profile(config).cache == CacheShape()
        assert 0 < profile(config).overhead_bytes < 512 * MIB


def test_only_cuda_graphs_need_a_block_for_each_sequence_of_a_recurrent_model():
    # A state of Qwen3-Next has 32 heads of 128 by 128 floats, and 12 layers share a block.
    block_bytes = profile(real.QWEN_3_NEXT_80B).cache.state_block_bytes
    assert block_bytes == pytest.approx(12 * 32 * 128 * 128 * 4, rel=0.05)
    assert profile(real.QWEN_3_NEXT_80B, "--enforce-eager").cache.state_block_bytes == 0
    assert profile(LLAMA).cache.state_block_bytes == 0


def quantized(config, **quantization):
    return config | {"quantization_config": quantization}


@pytest.mark.parametrize(
    ("config", "args", "counts"),
    [
        (LLAMA, "", (1, 2, 4, 8, 16)),
        (LLAMA, "-tp 4", (4,)),
        (real.GPT_2_XL, "", (1,)),  # It has 25 heads.
        (real.QWEN_2_5_7B, "", (1, 2, 4)),  # It has 28.
        (real.PHI_4, "", (1, 2)),  # Its 40 heads could be divided further, but not its 10 others.
        (real.QWEN_3_235B_FP8, "", (1, 2, 4)),  # An expert has 12 blocks of 128 columns.
        (real.DEEPSEEK_V3_1, "", (1, 2, 4, 8, 16)),
        (quantized(LLAMA, quant_method="bitsandbytes"), "", (1,)),
        (quantized(LLAMA, group_size=-1), "", (1, 2, 4, 8, 16)),
        (
            quantized(
                real.QWEN_3_30B_A3B, config_groups={"group_0": {"weights": {"group_size": 128}}}
            ),
            "",
            (1, 2),
        ),
    ],
)
def test_a_model_runs_on_the_numbers_of_gpus_that_divide_it(config, args, counts):
    assert profile(config, args).device_counts == counts


def test_the_cache_is_divided_among_no_more_gpus_than_it_has_heads():
    grouped, latent = profile(real.QWEN_3_30B_A3B).cache, profile(real.DEEPSEEK_V3_1).cache
    assert grouped.sequence_bytes(4096, 8) == grouped.sequence_bytes(4096) / 4
    assert latent.sequence_bytes(4096, 8) == latent.sequence_bytes(4096)


@pytest.mark.parametrize("estimator", [estimate, torch_estimate])
def test_a_cpu_that_lacks_bfloat16_holds_everything_in_float32(estimator):
    new, old = (estimator.profile(summary_of(LLAMA), [], cpu) for cpu in (CPU, OLD_CPU))
    assert (new.weight_bytes, old.weight_bytes) == (GIB, 2 * GIB)
    assert old.cache.bytes_per_token == 2 * new.cache.bytes_per_token


@pytest.mark.parametrize("hardware", [CPU, OLD_CPU, H100])
def test_the_flags_that_fma_ray_adds_do_not_change_the_estimate(model_directory, hardware):
    directory = Path(model_directory(SMOL))
    added = VllmDriver().default_args(hardware, directory, [])
    model = summary.read(directory)
    assert estimate.profile(model, added, hardware) == estimate.profile(model, [], hardware)


@pytest.mark.parametrize(
    "change",
    [
        {"num_hidden_layers": 10**9},
        {"num_attention_heads": "32"},
        {"hidden_size": -1},
        {"layer_types": ["a_new_kind_of_attention"]},
        {"block_configs": [{}]},
    ],
)
def test_a_model_whose_shape_is_in_doubt_has_a_kind_but_no_size(change):
    found = profile(LLAMA | change)
    assert (found.kind, found.weight_bytes) == (ModelKind.GENERATE, 0)


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.integers(0, 70)
    | st.floats()
    | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=4,
)
KEYS = sorted(
    {key for config in CONFIGS for key in config} | {"num_kv_shared_layers", "num_labels"}
)


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.sampled_from(CONFIGS), st.dictionaries(st.sampled_from(KEYS), JSON, max_size=4))
def test_any_config_gives_a_profile_that_can_be_planned(config, changes):
    for estimator in (estimate, torch_estimate):
        found = estimator.profile(summary_of(config | changes), [], H100)
        sizes = (found.weight_bytes, found.overhead_bytes, found.cache.sequence_bytes(100, 2))
        assert all(type(size) is int and size >= 0 for size in sizes)
        assert found.max_model_len is None or found.max_model_len > 0
        assert found.device_counts[0] == 1
