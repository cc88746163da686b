"""Which of vLLM's models can share an engine. All others keep engines of their own.

A swap replaces the model's parameters and nothing else. That is right only if vLLM computes from
the parameters as it loaded them, and derives no other tensor from their values. So only the
architectures for which a test compares a swapped engine with transformers are shared.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fma_ray.engines.vllm import flags
from fma_ray.model_files import checkpoint

# Mixtures of experts are absent, because their kernels rearrange the weights after loading.
ARCHITECTURES = (
    "Gemma2ForCausalLM",
    "Gemma3ForCausalLM",
    "GemmaForCausalLM",
    "GPT2LMHeadModel",
    "GraniteForCausalLM",
    "LlamaForCausalLM",
    "MistralForCausalLM",
    "Phi3ForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
)

_SAMPLE_BYTES = 2**16
_QUANTISED = "it is quantised"
_POOLS = "it does not generate text"
# Patterns for the names of the flags that rule out a swap, each with what such a flag does.
_EFFECTS_OF_FLAGS = {
    "quantization.*": "quantises its weights",
    "spec-.*|speculative-config": "adds a draft model",
    "cpu-offload-.*|offload-.*": "offloads its weights",
    "(kv|ec)-(transfer|events)-config|kv-offloading-.*": "keeps a cache outside the engine",
    "weight-transfer-config": "lets others replace its weights",
    "load-format|model-loader-extra-config|config-format": "changes how it is loaded",
    "model-impl|model-class-overrides|hf-config-path": "may change the code that runs it",
    "linear-backend|kernel-config": "may choose kernels that rearrange its weights",
    "worker-cls|worker-extension-cls": "changes its worker",
    "convert|pooler-config": "makes it a pooling model",
    "lora-modules|default-mm-loras": "loads adapters at the start",
}


def why_model_cannot_swap(directory: Path, args: Sequence[str]) -> str | None:
    """Return why the model in `directory` needs its own engine, judging by its files and args."""
    if reason := _why_args_cannot_swap(args):
        return reason
    try:
        config = dict(json.loads((directory / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return "its config.json cannot be read"
    if config.get("quantization_config"):
        return _QUANTISED
    if (directory / "modules.json").exists():  # It is a model of sentence-transformers.
        return _POOLS
    if any(directory.glob("consolidated*.safetensors")):
        return "vLLM loads it from its files in Mistral's own format"
    if config.get("tie_word_embeddings") and _has_own_head(directory):
        return "its config.json ties its embeddings, but its lm_head has other values"
    return _why_architecture_cannot_swap(config.get("architectures"))


def why_engine_cannot_swap(config: Any) -> str | None:
    """Return why an engine with this `VllmConfig` cannot swap, or else None.

    vLLM derives some settings from variables and from other flags, so only the engine knows them.
    """
    try:
        return _why_settings_cannot_swap(config)
    except AttributeError as error:
        return f"fma-ray cannot read the settings of this release of vLLM ({error})"


def _why_settings_cannot_swap(config: Any) -> str | None:
    model = config.model_config
    if model.quantization:
        return _QUANTISED
    if model.runner_type != "generate":
        return _POOLS
    if config.speculative_config:
        return "it has a draft model"
    if config.parallel_config.world_size > 1:
        return "it runs on several devices"
    if config.kv_transfer_config or config.ec_transfer_config:
        return "it keeps a cache outside the engine"
    if model.using_transformers_backend():
        return "vLLM runs it with the code of transformers"
    return _why_architecture_cannot_swap([model.architecture])


def _why_args_cannot_swap(args: Sequence[str]) -> str | None:
    for flag in flags.parse(args)[1]:
        for pattern, effect in _EFFECTS_OF_FLAGS.items():
            if re.fullmatch(f"--({pattern})", flag.name):
                return f"its args have {flag.name}, which {effect}"
        if flag.name == "--runner" and flag.values not in (["auto"], ["generate"]):
            return _POOLS
    if (flags.parallel_device_count(args) or 1) > 1:
        return "it runs on several devices"
    return None


def _has_own_head(directory: Path) -> bool:
    """Return whether the checkpoint has an output layer that begins unlike its embeddings.

    vLLM then unties the two, so the model does not fit an engine that has tied them. A swap
    compares all of their values.
    """
    samples = set()
    with suppress(OSError):
        for path in checkpoint.weight_files(directory):
            for tensor in checkpoint.tensor_ranges(path):
                if tensor.name in ("lm_head.weight", "model.embed_tokens.weight"):
                    with path.open("rb") as file:
                        file.seek(tensor.start)
                        samples.add(file.read(min(tensor.end - tensor.start, _SAMPLE_BYTES)))
    return len(samples) > 1


def _why_architecture_cannot_swap(architectures: object) -> str | None:
    if not (isinstance(architectures, list) and len(architectures) == 1):
        return "its config.json does not name one architecture"
    if architectures[0] not in ARCHITECTURES:
        return f"fma-ray does not swap the weights of a {architectures[0]} on vLLM"
    return None
