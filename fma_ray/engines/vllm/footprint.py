"""The formulas for what vLLM allocates besides a model's weights: its cache, and its overhead.

They follow vLLM 0.32's source, and round up. docs/shares.md explains them.
"""

from math import ceil

from fma_ray.engines.vllm.run_settings import RunSettings
from fma_ray.model_files.network_shape import NetworkShape
from fma_ray.protocol.profile import CacheShape

_MIB = 2**20
_FLOAT32_BYTES = 4
# With prefix caching, a sequence has its recurrent state, the one before, and one for a prefill.
_STATES_PER_SEQUENCE = 3

# The sampler holds a sequence's logits in 16 bits, and four more vectors of them in float32.
_SAMPLER_BYTES_PER_LOGIT = 18
_WORKSPACE_BYTES = 128 * _MIB  # For cuBLAS and the attention backend.
_GRAPH_BYTES_PER_LAYER = 28 * _MIB
# Latent attention expands this many cached tokens at a time, for a long prompt.
_LATENT_WORKSPACE_TOKENS = 2**16
# vLLM reserves room to encode the largest input that the model takes, which no config states.
_VISION_ENCODER_BYTES = 2048 * _MIB
_AUDIO_ENCODER_BYTES = 512 * _MIB
_CPU_PROCESS_BYTES = 1024 * _MIB  # The API server and the engine core.


def cache_shape(network: NetworkShape, run: RunSettings) -> CacheShape:
    """Return the cache that vLLM requires for one sequence."""
    if not network.has_cache:
        return CacheShape()
    group = _group_size(network)
    full_layers, windowed_layers, recurrent_layers = (
        ceil(count / group) * group for count in _layer_counts(network)
    )
    full = full_layers * network.full_values * run.cache_value_bytes
    windowed = windowed_layers * network.windowed_values * run.cache_value_bytes
    if not run.uses_windows:
        full, windowed = full + windowed, 0
    block_tokens, block_bytes = _block(network, run)
    states = recurrent_layers * _STATES_PER_SEQUENCE * block_bytes
    audio = full * ceil(network.cross_attended_tokens / block_tokens) * block_tokens
    # A sequence fills its last blocks only in part, and the pool keeps one block unused.
    slack = block_tokens * (full + 2 * windowed) + group * block_bytes
    return CacheShape(
        bytes_per_token=full,
        windowed_bytes_per_token=windowed,
        window=network.window + run.tokens_in_flight if windowed else 0,
        state_bytes=states + audio + slack,
        state_block_bytes=group * block_bytes if states and run.has_cuda_graphs else 0,
        max_split=network.cache_heads,
    )


def overhead_bytes(network: NetworkShape, run: RunSettings) -> int:
    """Return what the engine takes on each device besides its weights, cache and CUDA context."""
    values = _lora_values(network, run) + network.rotary_positions * network.head_size
    values += min(run.context, _LATENT_WORKSPACE_TOKENS) * network.expanded_values
    total = values * run.value_bytes + _peak_step_bytes(network, run)
    if not run.on_gpu:
        return total + _CPU_PROCESS_BYTES
    graphs = network.layer_count * _GRAPH_BYTES_PER_LAYER if run.has_cuda_graphs else 0
    return total + _WORKSPACE_BYTES + graphs


def _peak_step_bytes(network: NetworkShape, run: RunSettings) -> int:
    """Return the most that a step takes. The layers free their memory before the sampler runs."""
    layers = network.activation_values(run.batch_tokens) * run.value_bytes
    layers += _VISION_ENCODER_BYTES * run.encodes_images + _AUDIO_ENCODER_BYTES * run.encodes_audio
    outputs = run.batch_tokens * network.hidden_size * run.value_bytes
    logits = run.sampled_tokens * network.vocabulary_size * _SAMPLER_BYTES_PER_LOGIT
    return max(layers, outputs + logits)


def _layer_counts(network: NetworkShape) -> tuple[int, int, int]:
    return network.full_layers, network.windowed_layers, network.recurrent_layers


def _group_size(network: NetworkShape) -> int:
    """Return the number of layers that share a block. vLLM pads each kind to a multiple of it."""
    counts = [count for count in _layer_counts(network) if count]
    return max(counts) if max(counts) < 1.5 * min(counts) else min(counts)


def _block(network: NetworkShape, run: RunSettings) -> tuple[int, int]:
    """Return the tokens in a block of the cache, and its bytes in one layer.

    A block is made large enough to hold a recurrent state, and the state then takes all of it.
    """
    state = network.state.convolution * run.value_bytes + network.state.recurrence * _FLOAT32_BYTES
    if not (network.full_layers or network.windowed_layers):
        return run.block_tokens, state
    token_bytes = max(network.full_values, network.windowed_values) * run.cache_value_bytes
    tokens = max(ceil(state / (run.block_tokens * token_bytes)), 1) * run.block_tokens
    return tokens, tokens * token_bytes


def _lora_values(network: NetworkShape, run: RunSettings) -> int:
    """Return the size of the adapter slots, which have two thin matrices for each linear layer."""
    hidden, queries = network.hidden_size, network.heads * network.head_size
    attention = 4 * hidden + 2 * queries + network.full_values
    feed_forward = 3 * (hidden + (network.expert_size or network.feed_forward_size))
    layer = attention + feed_forward * max(network.experts, 1)
    embeddings = 2 * (network.vocabulary_size + hidden)
    return run.lora_ranks * (network.layer_count * layer + embeddings)
