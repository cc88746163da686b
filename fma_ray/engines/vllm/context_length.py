"""Derives a model's context from its files, by the rules that vLLM applies to them."""

from fma_ray.model_files.network_settings import NetworkSettings
from fma_ray.model_files.summary import SENTENCE_FILE, TOKENIZER_FILE, ModelSummary

_LENGTH_SETTINGS = (
    *("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "seq_len"),
    *("max_target_positions", "max_sequence_length", "max_seq_length", "max_trained_positions"),
)
# With these kinds of rotary embedding, the config's length already includes their factor.
_SCALED_ROPE_TYPES = ("su", "longrope", "llama3", "yarn", "deepseek_yarn", "deepseek_llama_scaling")


def context_length(summary: ModelSummary, *, has_sliding_window: bool = True) -> int | None:
    """Return the context that vLLM gives the model if memory allows, or None if no file has one.

    Raise UnknownShapeError if a length is not a number.
    """
    settings = NetworkSettings(summary.settings())
    if length := NetworkSettings(summary.settings(SENTENCE_FILE)).number("max_seq_length", 0):
        return length
    lengths = [length for name in _LENGTH_SETTINGS if (length := settings.number(name, 0))]
    length = settings.number("model_max_length", min(lengths, default=0))
    if not length:
        return None
    if not has_sliding_window:
        length = min(length, settings.number("sliding_window", length))
    tokenizer_limit = summary.settings(TOKENIZER_FILE).get("model_max_length")
    if settings.get("position_embedding_type") == "absolute" and type(tokenizer_limit) is int:
        length = min(length, max(tokenizer_limit, 1))
    return _with_rope_scaling(length, settings)


def _with_rope_scaling(length: int, settings: NetworkSettings) -> int:
    rope_type, factor = settings.rope_scaling()
    if rope_type in ("su", "longrope"):  # Its longer context would make short sequences worse.
        return settings.number("original_max_position_embeddings", length)
    if rope_type in _SCALED_ROPE_TYPES or "gemma3" in settings.model_type:
        return length
    return int(length * factor)
