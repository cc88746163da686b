"""The estimates for real architectures, against the figures that others have published for them.

The figures come from these sources:

- The gallery: Sebastian Raschka's LLM Architecture Gallery, which gives the cache for one token.
  https://github.com/rasbt/llm-architecture-gallery/blob/0608b145/models.yml
- The report: llm-d's measurements of vLLM 0.19 on H100s, with --max-model-len 8192.
  https://github.com/llm-d-incubation/llm-d-planner/blob/3fdf824d/accuracy/accuracy_report.md
"""

import pytest

from fma_ray.engines.torch import estimate as torch_estimate
from fma_ray.engines.vllm import estimate
from tests.estimates import architectures as real
from tests.estimates.architectures import GIB, H100, KIB, summary_of

AS_REPORTED = ["--max-model-len", "8192"]
LLAMA_8B_BYTES = 8_030_261_248 * 2

# From the gallery: the KiB for a token in bfloat16, and the layers that are full and windowed.
GALLERY = {
    "GPT_2_XL": (300, 48, 0),
    "OLMO_2_7B": (512, 32, 0),
    "LLAMA_3_1_8B": (128, 32, 0),
    "QWEN_3_0_6B": (112, 28, 0),
    "QWEN_3_8B": (144, 36, 0),
    "PHI_4": (200, 40, 0),
    "QWEN_3_30B_A3B": (96, 48, 0),
    "QWEN_3_235B_FP8": (188, 94, 0),
    "DEEPSEEK_V3_1": (68.6, 61, 0),
    "GEMMA_3_270M": (18, 3, 15),
    "GPT_OSS_20B": (48, 12, 12),
    "QWEN_3_NEXT_80B": (24, 12, 0),
    "NEMOTRON_3_NANO_30B": (6, 6, 0),
    "MISTRAL_SMALL_3_1": (160, 40, 0),
    "LLAMA_4_SCOUT": (192, 12, 36),  # The gallery has Maverick, whose attention is the same.
}
# From the report: the GiB that the activations took at their peak.
ACTIVATIONS = {
    "LLAMA_3_1_8B": 1.89,
    "LLAMA_3_1_8B_W4A16": 1.89,
    "QWEN_2_5_7B": 2.21,
    "QWEN_3_8B": 2.21,
    "PHI_4": 1.52,
    "MIXTRAL_8X7B": 1.21,
    "QWEN_3_30B_A3B": 2.68,
    "DEEPSEEK_V2_LITE": 1.93,
    "GEMMA_2_9B": 3.65,
    "GPT_OSS_20B": 2.87,
    "GEMMA_3_27B": 3.99,
    "MISTRAL_SMALL_3_1": 2.03,
    "LLAMA_4_SCOUT": 3.19,
}


def on_h100(config, *args, file_bytes=GIB):
    return estimate.profile(summary_of(config, file_bytes), args, H100)


@pytest.mark.parametrize("name", GALLERY)
def test_the_cache_for_a_token_is_the_published_one(name):
    kib, full_layers, windowed_layers = GALLERY[name]
    layer_bytes = kib * KIB / (full_layers + windowed_layers)
    cache = on_h100(getattr(real, name)).cache
    assert cache.bytes_per_token == pytest.approx(full_layers * layer_bytes, rel=1e-3)
    assert cache.windowed_bytes_per_token == windowed_layers * layer_bytes


def test_vllm_pads_the_windowed_layers_of_gemma_3_to_groups_of_as_many_as_are_full():
    # The gallery gives 496 KiB, for 10 full layers and 52 windowed ones. vLLM makes those 60.
    layer_bytes = 496 * KIB // 62
    cache = on_h100(real.GEMMA_3_27B).cache
    assert cache.bytes_per_token == 10 * layer_bytes
    assert cache.windowed_bytes_per_token == 60 * layer_bytes


@pytest.mark.parametrize("name", ["OLMO_2_7B", "QWEN_3_8B", "GEMMA_3_270M", "QWEN_3_NEXT_80B"])
def test_the_torch_engine_keeps_the_published_cache_for_every_token(name):
    profile = torch_estimate.profile(summary_of(getattr(real, name)), [], H100)
    assert profile.cache.bytes_per_token == GALLERY[name][0] * KIB


@pytest.mark.parametrize(
    ("config", "args", "gib", "tokens"),
    [
        (real.LLAMA_3_1_8B, [], 58.11, 476_016),
        (real.LLAMA_3_1_8B, ["--kv-cache-dtype", "fp8"], 58.11, 952_032),
        (real.LLAMA_3_1_8B, ["--dtype", "float32"], 42.80, 175_296),
        (real.QWEN_2_5_7B, [], 58.53, 1_096_000),
        (real.QWEN_2_5_7B, ["--kv-cache-dtype", "fp8"], 58.53, 2_192_000),
    ],
)
def test_a_cache_holds_as_many_tokens_as_in_the_report(config, args, gib, tokens):
    cache = on_h100(config, *args).cache
    assert cache.sequence_bytes(tokens) == pytest.approx(gib * GIB, rel=1e-3)


@pytest.mark.parametrize(
    ("args", "gib"),
    [([], 14.99), (["--dtype", "float32"], 29.98), (["--quantization", "fp8"], 8.49)],
)
def test_the_weights_of_llama_take_what_the_report_measured(args, gib):
    profile = on_h100(real.LLAMA_3_1_8B, *args, file_bytes=LLAMA_8B_BYTES)
    assert profile.weight_bytes == pytest.approx(gib * GIB, rel=0.02)


def test_mxfp4_weights_grow_as_in_the_report():
    files_gib = 1 - 0.086  # The files of gpt-oss-20b were 8.6% smaller than what vLLM loaded.
    assert GIB <= on_h100(real.GPT_OSS_20B, file_bytes=files_gib * GIB).weight_bytes <= 1.02 * GIB


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_overhead_covers_the_activations_in_the_report(name):
    config = getattr(real, name)
    overhead_gib = on_h100(config, *AS_REPORTED, "--enforce-eager").overhead_bytes / GIB
    # The room for images is the same for every model. Llama 4 also has 2.5 GiB of rotary table.
    spare_gib = {"LLAMA_4_SCOUT": 3, "MISTRAL_SMALL_3_1": 2.5}.get(name, 1)
    assert ACTIVATIONS[name] <= overhead_gib <= ACTIVATIONS[name] + spare_gib


def test_all_that_llama_takes_besides_its_cache_is_a_little_more_than_in_the_report():
    measured_gib = 17.12 + 0.91  # Its weights, its activations and the rest, and its CUDA graphs.
    profile = on_h100(real.LLAMA_3_1_8B, *AS_REPORTED, file_bytes=LLAMA_8B_BYTES)
    assert 1 <= (profile.weight_bytes + profile.overhead_bytes) / GIB / measured_gib <= 1.05


def test_only_whispers_decoder_has_a_cache():
    # In its turbo and distilled models, the encoder has many more layers than the decoder.
    deep_encoder = real.WHISPER_TINY | {"encoder_layers": 32, "num_hidden_layers": 32}
    tiny, turbo = (
        estimate.profile(summary_of(config), [], H100).cache
        for config in (real.WHISPER_TINY, deep_encoder)
    )
    assert turbo == tiny
    assert tiny.bytes_per_token == 4 * 2 * 384 * 2
