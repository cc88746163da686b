"""What vLLM's driver decides about adapters and swaps from a model's args and files alone."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from fma_ray.engines.vllm import lora_flags
from fma_ray.engines.vllm.driver import VllmDriver

DRIVER = VllmDriver()
LLAMA = {"architectures": ["LlamaForCausalLM"]}


@pytest.mark.parametrize(
    ("args", "highest_rank", "added"),
    [
        ("", 0, ""),
        ("", 4, "--enable-lora --max-lora-rank 16 --max-loras 8"),
        ("", 33, "--enable-lora --max-lora-rank 64 --max-loras 4"),
        ("", 512, "--enable-lora --max-lora-rank 512 --max-loras 2"),
        ("--max_loras=3", 17, "--enable-lora --max-lora-rank 32"),
        ("--max-lora-rank 8", 4, "--enable-lora --max-loras 8"),
        ("--enable-lora", 0, "--max-lora-rank 16 --max-loras 8"),
        ("--enable-lora", 17, "--max-lora-rank 32 --max-loras 8"),
        ("--enable-lora --max-lora-r 64 --max-loras 1", 64, ""),
    ],
)
def test_only_the_lora_flags_that_the_args_lack_are_added(args, highest_rank, added):
    rank = DRIVER.lora_rank(args.split(), highest_rank)
    assert DRIVER.lora_args(args.split(), rank) == added.split()


@pytest.mark.parametrize(
    ("args", "highest_rank", "reason"),
    [("", 513, "up to 512"), ("--enable-lora --max-lora-rank 8", 9, "limit the rank to 8")],
)
def test_a_rank_that_is_too_high_is_refused(args, highest_rank, reason):
    with pytest.raises(ValueError, match=reason):
        DRIVER.lora_rank(args.split(), highest_rank)


def test_args_can_turn_adapters_off():
    assert DRIVER.why_no_adapters([]) is None
    assert DRIVER.why_no_adapters(["--no-enable-lora"]) == "its args have --no-enable-lora"


def test_lora_modules_are_read_in_both_of_their_forms():
    args = ["--lora-modules", "a=./x=1", '{"name": "b", "path": "./y"}', "--seed", "1"]
    assert lora_flags.lora_modules(args) == {"a": "./x=1", "b": "./y"}


@pytest.mark.parametrize(
    ("config", "args", "reason"),
    [
        (LLAMA, "--dtype float32 --enable-lora -tp 1 --runner generate", None),
        (LLAMA, "-q fp8", "its args have --quantization, which quantises its weights"),
        (LLAMA, "-sc.method ngram", "its args have --speculative-config, which adds a draft model"),
        (LLAMA, "--cpu_offload_g=1", "its args have --cpu-offload-gb, which offloads its weights"),
        (LLAMA, "-tp 2", "it runs on several devices"),
        (LLAMA, "--runner pooling", "it does not generate text"),
        (LLAMA | {"quantization_config": {"bits": 4}}, "", "it is quantised"),
        ({}, "", "its config.json does not name one architecture"),
        (3, "", "its config.json cannot be read"),
        (
            {"architectures": ["DeepseekV3ForCausalLM"]},
            "",
            "fma-ray does not swap the weights of a DeepseekV3ForCausalLM on vLLM",
        ),
    ],
)
def test_a_model_that_cannot_swap_has_a_reason(tmp_path, config, args, reason):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert DRIVER.why_no_swap(tmp_path, args.split()) == reason


@pytest.mark.parametrize(("offset", "can_swap"), [(0, True), (1, False)])
def test_a_tied_model_whose_stored_head_differs_cannot_swap(tmp_path, offset, can_swap):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"tie_word_embeddings": True}))
    embeddings = np.ones((4, 4), dtype=np.float32)
    tensors = {"model.embed_tokens.weight": embeddings, "lm_head.weight": embeddings + offset}
    save_file(tensors, tmp_path / "model.safetensors")
    assert (DRIVER.why_no_swap(tmp_path, []) is None) == can_swap
