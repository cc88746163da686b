"""Gives a language model's config one form, whichever release of transformers has saved it.

A later release writes out the defaults that an earlier one left implicit, and a trainer sets the
tokens that it needs for its batches. A test compares these rules with transformers.
"""

from typing import Any

Settings = dict[str, Any]

# The types that these rules hold for. In others, such as RoBERTa, the padding token sets positions.
_UNTIED = {"tie_word_embeddings": False}
_TIED = {"tie_word_embeddings": True, "attention_bias": False, "use_bidirectional_attention": None}
_DEFAULTS_BY_TYPE: dict[str, Settings] = {
    "gemma": _TIED,
    "gemma2": _TIED,
    "gemma3_text": _TIED | {"use_bidirectional_attention": False},
    "granite": _UNTIED | {"attention_bias": False, "mlp_bias": False},
    "llama": _UNTIED | {"attention_bias": False, "mlp_bias": False, "pretraining_tp": 1},
    "mistral": _UNTIED,
    "phi3": _UNTIED,
    "qwen2": _UNTIED | {"use_sliding_window": False},
    "qwen3": _UNTIED | {"use_sliding_window": False, "attention_bias": False},
}
# Engines pad no batches, and they take the first token of a prompt from the tokenizer.
_UNUSED_TOKENS = ("pad_token_id", "bos_token_id")


def model_config(config: Settings) -> Settings:
    """Return the settings of a config.json with its defaults written out, if its type is known."""
    model_type = str(config.get("model_type"))
    generates_text = str(config.get("architectures")).endswith("ForCausalLM']")
    if model_type not in _DEFAULTS_BY_TYPE or not generates_text or "auto_map" in config:
        return config
    config = _DEFAULTS_BY_TYPE[model_type] | _without(config, *_UNUSED_TOKENS)
    try:
        if model_type in ("llama", "mistral") and not config.get("head_dim"):
            config["head_dim"] = config["hidden_size"] // config["num_attention_heads"]
        if model_type in ("qwen2", "qwen3") and not config["use_sliding_window"]:
            config["sliding_window"] = None
            config.setdefault("layer_types", ["full_attention"] * config["num_hidden_layers"])
        if model_type == "gemma2":
            kinds, layers = ("sliding_attention", "full_attention"), config["num_hidden_layers"]
            config.setdefault("layer_types", [kinds[layer % 2] for layer in range(layers)])
        # Gemma 3 has two sets of rotary settings.
        return config if model_type == "gemma3_text" else _with_rope_parameters(config)
    except (LookupError, TypeError, ArithmeticError):  # An engine reports what is wrong with it.
        return config


def generation_config(config: Settings) -> Settings:
    """Return the settings of a generation_config.json that an engine uses."""
    config = _without(config, *_UNUSED_TOKENS, "max_length")
    ends = config.get("eos_token_id")
    if ends is not None:  # Any one of them ends an answer.
        config["eos_token_id"] = sorted(set(map(str, ends if isinstance(ends, list) else [ends])))
    return config


def _with_rope_parameters(config: Settings) -> Settings:
    """Gather the rotary settings under the key that transformers has had since version 5."""
    older_keys = config.keys() & {"rope_theta", "partial_rotary_factor"}
    rope: Settings = {key: config[key] for key in older_keys}
    rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope.setdefault("rope_type", rope.pop("type", "default"))
    return _without(config, "rope_theta", "rope_scaling") | {"rope_parameters": rope}


def _without(config: Settings, *keys: str) -> Settings:
    return {key: value for key, value in config.items() if key not in keys}
