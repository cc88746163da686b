"""The estimate for the torch engine, and how it compares with what transformers allocates."""

import json

import pytest

from fma_ray.engines.torch import estimate
from fma_ray.model_files.summary import TOKENIZER_FILE
from fma_ray.protocol.profile import CacheShape, ModelKind, ModelProfile
from tests.estimates import architectures as real
from tests.estimates.architectures import CPU, GIB, H100, summary_of

TOKENS = 24
SMALL = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 128, "torch_dtype": "float32"}
FEW_EXPERTS = {"num_experts": 2, "n_routed_experts": 2, "num_experts_per_tok": 1}


def profile(config, args="", hardware=H100, files=None):
    return estimate.profile(summary_of(config, files=files), args.split(), hardware)


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        real.QWEN_3_0_6B | {"num_hidden_layers": 2},
        real.GEMMA_2_9B | {"num_hidden_layers": 2},
        real.DEEPSEEK_V2_LITE | FEW_EXPERTS | {"num_hidden_layers": 2},
        real.QWEN_3_NEXT_80B | FEW_EXPERTS | {"num_hidden_layers": 4},
    ],
    ids=lambda config: config["model_type"],
)
def test_the_cache_is_as_large_as_in_transformers(config):
    import torch
    import transformers

    config = config | SMALL
    settings = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    model = transformers.AutoModelForCausalLM.from_config(settings)
    with torch.inference_mode():
        cache = model(torch.ones(1, TOKENS, dtype=torch.long), use_cache=True).past_key_values
    kept = torch.utils._pytree.tree_leaves([vars(layer) for layer in cache.layers])
    size_bytes = sum(each.nbytes for each in kept if isinstance(each, torch.Tensor))
    assert profile(config).cache.sequence_bytes(TOKENS) == pytest.approx(size_bytes, rel=1e-3)


def test_the_weights_are_loaded_in_the_type_that_the_config_or_a_flag_names():
    wide = real.QWEN_3_8B | {"torch_dtype": "float32"}
    assert profile(real.QWEN_3_8B).weight_bytes == GIB
    assert profile(wide).weight_bytes == 2 * GIB
    assert profile(wide, "--dtype float16").weight_bytes == GIB


def test_the_tokenizer_limits_the_context_of_an_encoder_but_not_of_a_chat_model():
    files = {TOKENIZER_FILE: {"model_max_length": 500}}
    assert profile(real.MINILM_L6, files=files).max_model_len == 500
    assert profile(real.QWEN_3_8B, files=files).max_model_len == 40960
    assert profile(real.GPT_2_XL, files=files).max_model_len == 1024


def test_a_flag_fixes_the_context():
    found = profile(real.QWEN_3_8B, "--max-model-len 100")
    assert (found.max_model_len, found.is_length_fixed) == (100, True)


def test_an_embedder_has_no_cache_but_room_to_pool_its_longest_input():
    embedder = real.QWEN_3_0_6B | {"architectures": ["Qwen3Model"]}
    short, long = profile(embedder, "--max-model-len 2048", CPU), profile(embedder, "", CPU)
    assert short.cache == long.cache == CacheShape()
    assert long.overhead_bytes > short.overhead_bytes + GIB


def test_a_cache_of_a_given_size_is_a_fixed_cost():
    found = profile(real.QWEN_3_8B, f"--kv-cache-memory-bytes {GIB}")
    assert found.overhead_bytes == profile(real.QWEN_3_8B).overhead_bytes + GIB
    assert found.cache == CacheShape()


def test_a_model_has_no_size_if_it_is_quantised_or_its_flags_are_refused():
    assert profile(real.LLAMA_3_1_8B_W4A16).weight_bytes == 0
    assert profile(real.QWEN_3_8B, "-tp 2") == ModelProfile(kind=ModelKind.GENERATE)
