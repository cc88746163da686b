"""Works out from a config what each layer of a network remembers about a sequence.

An attention layer keeps a key and a value for every token, or only for those in a sliding window. A
recurrent layer, such as Mamba's, keeps a state of a fixed size instead.
"""

from dataclasses import dataclass
from enum import Enum, auto

from fma_ray.model_files.network_settings import NetworkSettings, UnknownShapeError

_MAX_LAYERS = 4096


class Layer(Enum):
    FULL = auto()
    WINDOWED = auto()
    RECURRENT = auto()
    STATELESS = auto()


# The names in a config's `layer_types`, and the letters in Nemotron's `hybrid_override_pattern`.
_LAYERS_BY_NAME = {
    **dict.fromkeys(("full_attention", "attention", "indexed_attention", "*"), Layer.FULL),
    **dict.fromkeys(("sliding_attention", "chunked_attention"), Layer.WINDOWED),
    **dict.fromkeys(("linear_attention", "mamba", "conv", "M"), Layer.RECURRENT),
    **dict.fromkeys(("mlp", "moe", "-", "E"), Layer.STATELESS),
}
# In a model of these types with no `layer_types`, only the last of every so many layers is full.
_FULL_LAYER_PERIODS = {"gemma2": 2, "gpt_oss": 2, "gemma3_text": 6, "cohere2": 4, "llama4_text": 4}
# In these, a sliding window applies to every layer. Many other types name one, and do not use it.
_ALL_WINDOWED_TYPES = {"mistral", "mixtral", "phi3", "phimoe", "starcoder2"}
_ALL_RECURRENT_TYPES = {"mamba", "mamba2", "falcon_mamba"}
_MAMBA_1_TYPES = {"mamba", "falcon_mamba", "jamba"}


@dataclass(frozen=True, kw_only=True)
class RecurrentState:
    """The number of values that one recurrent layer keeps for a sequence."""

    convolution: int = 0
    recurrence: int = 0  # Many models keep these in float32, whatever the type of their weights.


def layers_of(settings: NetworkSettings) -> list[Layer]:
    """List the layers that have a cache of their own. Raise UnknownShapeError if in doubt."""
    names = settings.get("layer_types") or settings.get("hybrid_override_pattern")
    if not names:
        layers = _implied_layers(settings)
    elif isinstance(names, list | str) and all(str(name) in _LAYERS_BY_NAME for name in names):
        layers = [_LAYERS_BY_NAME[name] for name in names]
    else:
        raise UnknownShapeError("one of its layers is of an unknown type")
    # The last layers of Gemma 3n and Gemma 4 read the cache of earlier ones.
    return layers[: len(layers) - settings.number("num_kv_shared_layers", 0)]


def window_of(settings: NetworkSettings) -> int:
    """Return the number of tokens to which a windowed layer attends."""
    return settings.number("sliding_window", 0) or settings.number("attention_chunk_size")


def recurrent_state_of(settings: NetworkSettings) -> RecurrentState:
    """Return the size of a recurrent layer's state. Raise UnknownShapeError for an unknown kind."""
    number = settings.number
    if settings.get("conv_L_cache"):  # A short convolution, as in LFM2.
        return RecurrentState(convolution=number("hidden_size") * number("conv_L_cache"))
    if settings.get("linear_num_value_heads"):  # A gated delta network, as in Qwen3-Next.
        keys = number("linear_num_key_heads") * number("linear_key_head_dim")
        values = number("linear_num_value_heads") * number("linear_value_head_dim")
        return RecurrentState(
            convolution=(2 * keys + values) * number("linear_conv_kernel_dim"),
            recurrence=values * number("linear_key_head_dim"),
        )
    if settings.model_type == "nemotron_h":
        width = number("mamba_n_heads") * number("mamba_d_head")
    else:
        width = number("mamba_d_ssm", 0) or number("mamba_expand") * number("hidden_size")
    groups = 0 if settings.model_type in _MAMBA_1_TYPES else number("mamba_n_groups")
    return RecurrentState(
        convolution=(width + 2 * groups * number("mamba_d_state")) * number("mamba_d_conv"),
        recurrence=width * number("mamba_d_state"),
    )


def _implied_layers(settings: NetworkSettings) -> list[Layer]:
    """List the layers of a model whose config does not list them."""
    # Whisper's `num_hidden_layers` counts the layers of its encoder, which have no cache.
    count = settings.number("decoder_layers", 0) or settings.number("num_hidden_layers")
    model_type = settings.model_type
    if count > _MAX_LAYERS:
        raise UnknownShapeError("it has more layers than any real model")
    if model_type in _ALL_RECURRENT_TYPES:
        return [Layer.RECURRENT] * count
    if model_type == "falcon_h1":  # Each of its layers is of both kinds.
        return [Layer.FULL, Layer.RECURRENT] * count
    if period := settings.number(
        "attn_layer_period", settings.number("full_attention_interval", 0)
    ):
        return _periodic(count, period, Layer.RECURRENT)
    if isinstance(full := settings.get("full_attn_idxs"), list):
        return [Layer.FULL if index in full else Layer.RECURRENT for index in range(count)]
    if any(map(settings.get, ("mamba_d_state", "linear_attn_config", "attn_type_list"))):
        raise UnknownShapeError("it does not say which of its layers are recurrent")
    if settings.get("sliding_window") or settings.get("attention_chunk_size"):
        if period := _FULL_LAYER_PERIODS.get(model_type, 0):
            return _periodic(
                count, settings.number("sliding_window_pattern", period), Layer.WINDOWED
            )
        if model_type in _ALL_WINDOWED_TYPES and type(settings.get("sliding_window")) is int:
            return [Layer.WINDOWED] * count
    return [Layer.FULL] * count


def _periodic(count: int, period: int, other: Layer) -> list[Layer]:
    return [other if (index + 1) % period else Layer.FULL for index in range(count)]
