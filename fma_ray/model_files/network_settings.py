"""Reads the numbers in a config.json under the names that Llama's config gives them.

Other architectures have other names for them. A multimodal model nests its language model's config,
and often leaves out every value that is the default of its class in `transformers`.
"""

from collections.abc import Mapping
from typing import Any

_MAX_NUMBER = 2**31  # No real size comes near this.
_MAX_ROPE_FACTOR = 1024
_NESTED_CONFIGS = ("thinker_config", "text_config", "llm_config", "language_config")
_OTHER_NAMES = {
    "hidden_size": ("n_embd", "d_model", "dim"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads", "decoder_attention_heads"),
    "num_key_value_heads": ("num_kv_heads", "multi_query_group_num", "num_attention_groups"),
    "head_dim": ("kv_channels",),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size", "decoder_ffn_dim", "hidden_dim"),
    "vocab_size": ("padded_vocab_size",),
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": ("experts_per_token", "top_k_experts", "moe_topk", "moe_k"),
    "layer_types": ("layers_block_type",),
    "mamba_d_state": ("ssm_state_size", "state_size"),
    "mamba_d_conv": ("conv_kernel",),
    "mamba_expand": ("expand",),
    "mamba_n_groups": ("n_groups",),
    "mamba_n_heads": ("mamba_num_heads",),
    "mamba_d_head": ("mamba_head_dim",),
}

_LLAMA = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32000,
    "max_position_embeddings": 2048,
}
_GEMMA_2 = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "vocab_size": 256000,
    "max_position_embeddings": 8192,
    "sliding_window": 4096,
}
# The defaults of the language models that multimodal models are most often built on.
DEFAULTS: Mapping[str, Mapping[str, int]] = {
    "llama": _LLAMA,
    "mistral": _LLAMA
    | {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072},
    "qwen2": _LLAMA
    | {"intermediate_size": 22016, "vocab_size": 151936, "max_position_embeddings": 32768},
    "gemma": {"head_dim": 256, "max_position_embeddings": 8192},
    "gemma2": _GEMMA_2,
    "gemma3_text": _GEMMA_2 | {"vocab_size": 262208, "max_position_embeddings": 131072},
}


class UnknownShapeError(ValueError):
    """A config lacks a number that an estimate needs, or describes layers that are not known."""


class NetworkSettings:
    """The settings of a model's language model, or of its only network."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        for name in _NESTED_CONFIGS:
            if isinstance(nested := config.get(name), Mapping):
                config = nested
        self.model_type = str(config.get("model_type", ""))
        self._values = {**DEFAULTS.get(self.model_type, {}), **config}

    def get(self, name: str, default: Any = None) -> Any:
        """Return a setting under any of its names. A null counts as absent."""
        values = map(self._values.get, (name, *_OTHER_NAMES.get(name, ())))
        return next((value for value in values if value is not None), default)

    def number(self, name: str, default: int | None = None) -> int:
        """Return a setting that is a whole number above 0, or `default` if it is absent or 0.

        Of a list, which has a number for each layer, return the largest. Raise UnknownShapeError
        for any other value, and if there is no default to return.
        """
        value = self.get(name)
        if not value and default is not None:
            return default
        numbers = value if isinstance(value, list) and value else [value]
        if not all(type(number) is int and 0 < number < _MAX_NUMBER for number in numbers):
            raise UnknownShapeError(f"{name} is not a whole number above 0")
        return int(max(numbers))

    def rope_scaling(self) -> tuple[str, float]:
        """Return the type of the rotary embedding, and the factor by which it is stretched."""
        rope = self.get("rope_scaling") or self.get("rope_parameters")
        if isinstance(rope, Mapping):
            rope = rope.get("full_attention", rope)  # Each type of layer may have its own.
        if not isinstance(rope, Mapping):
            return "default", 1
        factor = rope.get("factor")
        is_valid = isinstance(factor, int | float) and 1 <= factor <= _MAX_ROPE_FACTOR
        return str(rope.get("rope_type", rope.get("type"))), rope["factor"] if is_valid else 1
