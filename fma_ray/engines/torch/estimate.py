"""Profiles a model as the torch engine would run it, from its files and its flags.

This runs in the launcher, so it imports neither torch nor transformers.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from fma_ray.engines.cpu_defaults import dtype_args
from fma_ray.engines.node_hardware import NodeHardware
from fma_ray.engines.torch.flags import parse_args
from fma_ray.engines.torch.steps import ATTENDED_TOKENS, DEFAULT_MAX_SEQUENCES, STEP_TOKENS
from fma_ray.errors import FmaError
from fma_ray.model_files.checkpoint import BYTES_PER_VALUE
from fma_ray.model_files.kinds import kind_of
from fma_ray.model_files.network_settings import NetworkSettings
from fma_ray.model_files.network_shape import NetworkShape, shape_of
from fma_ray.model_files.summary import TOKENIZER_FILE, ModelSummary
from fma_ray.protocol.profile import CacheShape, ModelKind, ModelProfile

_MIB = 2**20
_FLOAT32_BYTES = 4
_CPU_PROCESS_BYTES = 512 * _MIB
_GPU_WORKSPACE_BYTES = 256 * _MIB  # For cuBLAS, and for what torch's allocator cannot reuse.
# Some architectures prefill a prompt in one step. Room is kept for a prompt of up to this length.
_LONG_PROMPT_TOKENS = 8192
_BYTES_PER_LOGIT = 16  # The sampler holds up to four copies in float32.


def profile(summary: ModelSummary, args: Sequence[str], hardware: NodeHardware) -> ModelProfile:
    """Return as much of the model's kind, context and memory as its files and flags tell.

    The result is the same whether or not `args` already has the defaults that fma-ray adds.
    """
    stored = summary.checkpoint
    known = ModelProfile(kind=kind_of(summary))
    with suppress(ValueError, FmaError):  # A flag or a setting is not valid, as the start will say.
        given = parse_args([*dtype_args(hardware, stored, args), *args])
        is_fixed = (given.max_model_len or 0) > 0
        context = given.max_model_len if is_fixed else _context_length(summary, known.kind)
        known = replace(known, max_model_len=context, is_length_fixed=is_fixed)
        # transformers may unpack quantised weights, depending on the device and on its kernels.
        if stored.is_quantized or not stored.file_bytes:
            return known
        network = shape_of(summary.settings())
        dtype = _loaded_dtype(summary) if given.dtype == "auto" else given.dtype
        value_bytes = BYTES_PER_VALUE[dtype]
        overhead = _GPU_WORKSPACE_BYTES if hardware.on_gpu else _CPU_PROCESS_BYTES
        overhead += _step_bytes(known, network, value_bytes, given.max_num_seqs)
        cache = cache_shape(network, value_bytes) if _may_generate(known) else CacheShape()
        if given.kv_cache_memory_bytes and _may_generate(known):  # Then its cache is a fixed cost.
            overhead, cache = overhead + given.kv_cache_memory_bytes, CacheShape()
        weight_bytes = stored.bytes_in(dtype)
        return replace(known, weight_bytes=weight_bytes, overhead_bytes=overhead, cache=cache)
    return known


def _may_generate(known: ModelProfile) -> bool:
    return known.kind in (ModelKind.GENERATE, None)


def _step_bytes(
    known: ModelProfile, network: NetworkShape, value_bytes: int, sequences: int | None
) -> int:
    """Return the most that one pass through the network takes."""
    context = max(known.max_model_len or 0, *STEP_TOKENS.values())
    if not _may_generate(known):  # An input is pooled in one step, however long it is.
        return network.activation_values(context) * value_bytes
    tokens = min(context, _LONG_PROMPT_TOKENS)
    # One layer's cache is copied as it grows or is read, and latent attention expands it.
    copied = max(context, ATTENDED_TOKENS) * 2 * network.full_values
    copied += tokens * network.expanded_values
    logits = (sequences or DEFAULT_MAX_SEQUENCES) * network.vocabulary_size
    return (network.activation_values(tokens) + copied) * value_bytes + logits * _BYTES_PER_LOGIT


def _context_length(summary: ModelSummary, kind: ModelKind | None) -> int | None:
    settings = NetworkSettings(summary.settings())
    length = settings.number("max_position_embeddings", settings.number("n_positions", 0))
    tokenizer_limit = summary.settings(TOKENIZER_FILE).get("model_max_length")
    if kind is not ModelKind.GENERATE and type(tokenizer_limit) is int and tokenizer_limit > 0:
        length = min(length, tokenizer_limit)
    return length or None


def _loaded_dtype(summary: ModelSummary) -> str:
    """Return the type in which transformers loads a model: its config's, or else its files'."""
    config = summary.settings()
    named = (config.get("dtype"), config.get("torch_dtype"), summary.checkpoint.dtype)
    return next((name for name in map(str, named) if name in BYTES_PER_VALUE), "float32")


def cache_shape(network: NetworkShape, value_bytes: int) -> CacheShape:
    """Return the cache of one sequence. Windowed layers keep all of its tokens too."""
    full = network.full_layers * network.full_values
    windowed = network.windowed_layers * network.windowed_values
    state = network.state.convolution + network.state.recurrence
    return CacheShape(
        bytes_per_token=(full + windowed) * value_bytes,
        state_bytes=network.recurrent_layers * state * _FLOAT32_BYTES,
    )
