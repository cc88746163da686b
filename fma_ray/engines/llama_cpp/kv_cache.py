"""Works out what llama-server allocates for a model's KV cache and for its recurrent state.

Where a header leaves a doubt, a layer counts as attending to the whole context, which errs high.
"""

from collections.abc import Sequence
from math import ceil

from fma_ray.engines.llama_cpp import flags
from fma_ray.engines.llama_cpp.network import Network
from fma_ray.protocol.profile import CacheShape

PADDING_TOKENS = 256  # llama-server rounds the size of a cache up to a multiple of this.

_BITS_BY_TYPE = {
    "f32": 32, "q8_0": 8.5, "q5_1": 6, "q5_0": 5.5, "q4_1": 5, "q4_0": 4.5, "iq4_nl": 4.5,
}  # fmt: skip
_DEFAULT_BITS = 16
_STATE_VALUE_BYTES = 4
# In these, one layer in so many attends to the whole context. Their files need not say so.
_WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6, "gemma3n": 5, "gpt-oss": 2, "cohere2": 4, "exaone4": 4}


def shape_of(network: Network, args: Sequence[str]) -> CacheShape:
    """Return how the cache grows with the context that one request may have."""
    if network.is_encoder:
        return CacheShape()
    caches = flags.cache_count(args)
    whole_bytes = windowed_bytes = 0
    # The last layers of some models use the cache of earlier ones.
    own_layers = max(0, network.layers - network.number("attention.shared_kv_layers"))
    layers = zip(_cached_heads(network)[:own_layers], _have_windows(network), strict=False)
    for heads, has_window in layers:
        layer_bytes = ceil(heads * _head_bytes(network, args, has_window=has_window))
        if has_window and not flags.is_given(args, flags.FULL_WINDOWS):
            windowed_bytes += layer_bytes
        else:
            whole_bytes += layer_bytes
    # A cache has a window for each slot that uses it, and room for the tokens under way.
    window = network.number("attention.sliding_window") * flags.slots(args) // caches
    window += flags.number(args, flags.MICRO_BATCH) or flags.DEFAULT_MICRO_BATCH
    return CacheShape(
        bytes_per_token=whole_bytes * caches,
        windowed_bytes_per_token=windowed_bytes * caches,
        window=ceil(window / PADDING_TOKENS) * PADDING_TOKENS if windowed_bytes else 0,
        max_split=network.layers,  # Each GPU gets some of the layers, with their caches.
    )


def state_bytes(network: Network, args: Sequence[str]) -> int:
    """Return the size of the state that recurrent layers, such as Mamba's, keep for all slots."""
    inner, size = network.number("ssm.inner_size"), network.number("ssm.state_size")
    channels = inner + 2 * network.number("ssm.group_count") * size
    values = inner * size + channels * (network.number("ssm.conv_kernel", 1) - 1)
    values += network.width * network.number("wkv.head_size")
    # If no layer is without attention, then each has both kinds.
    layers = _cached_heads(network).count(0) or network.layers
    return values * _STATE_VALUE_BYTES * layers * flags.slots(args)


def _cached_heads(network: Network) -> list[int]:
    """Return the number of key-value heads in each layer. A recurrent layer has none."""
    heads = network.by_layer("attention.head_count_kv", network.number("attention.head_count"))
    period = network.number("full_attention_interval", 1)
    return [count if (layer + 1) % period == 0 else 0 for layer, count in enumerate(heads)]


def _have_windows(network: Network) -> list[bool]:
    """Return, for each layer, whether it attends only to a sliding window."""
    key = "attention.sliding_window_pattern"
    if not network.number("attention.sliding_window"):
        return [False] * network.layers
    if isinstance(network.get(key), list):
        return list(map(bool, network.by_layer(key, 0)))
    period = network.number(key, _WINDOW_PERIODS.get(network.architecture, 1))
    return [(layer + 1) % period != 0 for layer in range(network.layers)]


def _head_bytes(network: Network, args: Sequence[str], *, has_window: bool) -> float:
    """Return what one head caches for one token."""
    head_width = network.width // network.number("attention.head_count", 1)
    bits = 0.0
    for name, type_flag in (("key", flags.KEY_TYPE), ("value", flags.VALUE_TYPE)):
        length = network.number(f"attention.{name}_length", head_width)
        if has_window:
            length = network.number(f"attention.{name}_length_swa", length)
        # With latent attention (MLA), the values are a part of the keys.
        if name == "key" or not network.number("attention.key_length_mla"):
            bits += length * _BITS_BY_TYPE.get(flags.value(args, type_flag), _DEFAULT_BITS)
    return bits / 8
