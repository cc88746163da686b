"""Describes a network by the few sizes that decide its memory, whichever engine runs it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fma_ray.model_files import layers
from fma_ray.model_files.layers import Layer, RecurrentState
from fma_ray.model_files.network_settings import NetworkSettings, UnknownShapeError

# A model of these types sees its whole input at once, and so has no cache.
_ENCODER_TYPE = re.compile(r"bert|mpnet|electra|bidirec|^(new|gte)$")


@dataclass(frozen=True, kw_only=True)
class NetworkShape:
    """The sizes of a network. They count values, so they do not depend on its type of float."""

    hidden_size: int
    feed_forward_size: int  # For one token, over all the experts that it visits.
    expert_size: int  # The feed-forward size of one expert, or 0 if there are none.
    experts: int
    vocabulary_size: int
    heads: int
    head_size: int
    cache_heads: int  # The key-value heads, among which the cache can be divided.
    layer_count: int
    rotary_positions: int  # The length of the rotary embedding's table, whatever the context is.

    # The layers that have a cache, by what they keep. An encoder has none.
    full_layers: int
    windowed_layers: int
    recurrent_layers: int
    full_values: int  # For one token in one layer, and likewise the next.
    windowed_values: int
    window: int
    state: RecurrentState
    # The tokens of encoded audio for which each full layer also keeps keys and values.
    cross_attended_tokens: int
    # With latent attention (MLA), what a token's cache in one layer expands to. Otherwise 0.
    expanded_values: int

    @property
    def has_cache(self) -> bool:
        return bool(self.full_layers or self.windowed_layers or self.recurrent_layers)

    def activation_values(self, tokens: int) -> int:
        """Return about the most values that one layer holds while it computes this many tokens.

        A gated feed-forward block holds three vectors of its size. The residual stream, its norm,
        the queries, keys and values, and the outputs come to at most eight of the hidden size.
        """
        return tokens * (3 * self.feed_forward_size + 8 * self.hidden_size)


def shape_of(config: Mapping[str, Any]) -> NetworkShape:
    """Return the shape that a config.json describes. Raise UnknownShapeError if in doubt."""
    settings = NetworkSettings(config)
    if settings.get("compress_ratios") or settings.get("block_configs"):
        raise UnknownShapeError("its layers' caches differ in size")
    every_layer = layers.layers_of(settings)
    cached = [] if _is_encoder(settings) else every_layer
    hidden_size = settings.number("hidden_size")
    attends = Layer.FULL in every_layer or Layer.WINDOWED in every_layer
    heads = settings.number("num_attention_heads", None if attends else 1)
    head_size = settings.number("head_dim", hidden_size // heads)
    cache_heads = _cache_heads(settings, heads)
    token_values = _latent_values(settings) or 2 * cache_heads * head_size
    dense_size = settings.number("intermediate_size", 4 * hidden_size)
    experts = settings.number("num_experts", 0)
    expert_size = settings.number("moe_intermediate_size", dense_size) if experts else 0
    return NetworkShape(
        hidden_size=hidden_size,
        feed_forward_size=max(dense_size, expert_size * settings.number("num_experts_per_tok", 1)),
        expert_size=expert_size,
        experts=experts,
        vocabulary_size=settings.number("vocab_size"),
        heads=heads,
        head_size=head_size,
        cache_heads=cache_heads,
        layer_count=settings.number("num_hidden_layers", len(every_layer)),
        rotary_positions=_rotary_positions(settings),
        full_layers=cached.count(Layer.FULL),
        windowed_layers=cached.count(Layer.WINDOWED),
        recurrent_layers=cached.count(Layer.RECURRENT),
        full_values=_own_full_values(settings, cache_heads, head_size) or token_values,
        windowed_values=token_values,
        window=layers.window_of(settings) if Layer.WINDOWED in cached else 0,
        state=layers.recurrent_state_of(settings)
        if Layer.RECURRENT in cached
        else RecurrentState(),
        cross_attended_tokens=settings.number("max_source_positions", 0),
        expanded_values=heads * _expanded_head_values(settings),
    )


def _is_encoder(settings: NetworkSettings) -> bool:
    if settings.get("is_causal") is False or settings.get("use_bidirectional_attention") is True:
        return True
    return bool(_ENCODER_TYPE.search(settings.model_type)) and not settings.get("is_decoder")


def _rotary_positions(settings: NetworkSettings) -> int:
    positions = settings.number("max_position_embeddings", 0)
    rope_type, factor = settings.rope_scaling()
    return int(positions * factor) if rope_type in ("linear", "dynamic") else positions


def _cache_heads(settings: NetworkSettings, heads: int) -> int:
    # Falcon's newer models say `multi_query`, although they have several key-value heads.
    is_multi_query = settings.get("multi_query") and not settings.get("new_decoder_architecture")
    if is_multi_query or _latent_values(settings):
        return 1
    return settings.number("num_key_value_heads", heads)


def _latent_values(settings: NetworkSettings) -> int:
    """Return what latent attention (MLA) keeps for a token, for all heads, or 0 without MLA."""
    if not settings.get("kv_lora_rank"):
        return 0
    indexer = settings.number("index_head_dim", 0)  # Sparse attention also keeps a key to search.
    return settings.number("kv_lora_rank") + settings.number("qk_rope_head_dim", 0) + indexer


def _expanded_head_values(settings: NetworkSettings) -> int:
    parts = ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    return sum(map(settings.number, parts)) if _latent_values(settings) else 0


def _own_full_values(settings: NetworkSettings, cache_heads: int, head_size: int) -> int:
    """Return what a full layer keeps for a token if it has heads of its own, as in Gemma 4."""
    if settings.get("global_head_dim"):
        heads = settings.number("num_global_key_value_heads", cache_heads)
        return 2 * heads * settings.number("global_head_dim")
    per_layer = settings.get("per_layer_config")
    overrides = per_layer.values() if isinstance(per_layer, Mapping) else ()
    own = (NetworkSettings(each) for each in overrides if isinstance(each, Mapping))
    sizes = (
        2 * each.number("num_key_value_heads", cache_heads) * each.number("head_dim", head_size)
        for each in own
    )
    return max(sizes, default=0)
