"""Tells a GGUF model's kind from its header, and estimates the memory that llama-server gives it.

These functions do no I/O. Their results are the same with and without the driver's default flags.
"""

from collections.abc import Sequence
from enum import IntEnum

from fma_ray.engines.llama_cpp import flags, kv_cache
from fma_ray.engines.llama_cpp.network import Network
from fma_ray.model_files.gguf_files import GgufModel
from fma_ray.protocol.profile import ModelKind, ModelProfile

_MAX_GPUS = 16  # llama.cpp's own limit.
# An embedder or a reranker takes each text in one batch, whose buffers grow with the context. So
# that is cut to these lengths. A decoder's buffers also hold logits for every token.
_MAX_ENCODER_CONTEXT = 8192
_MAX_DECODER_CONTEXT = 4096
_LEAST_GPU_CONTEXT = 4096  # llama-server's own fitting stops at the same length.
_PROCESS_BYTES = 192 * 2**20  # On a CPU, llama-server and the gate. On a GPU, cuBLAS's work space.
_PROJECTOR_WORK_BYTES = 2**29  # For the activations of one image.
_UNKNOWN_PROJECTOR_BYTES = 2**30
_ACTIVATION_BYTES = 4
_MASK_BYTES = 6  # The attention mask is there in 32 bits and in 16.


class Pooling(IntEnum):
    """The values of a header's `pooling_type`. It may also be absent, or 0 for none."""

    MEAN = 1
    CLS = 2
    LAST = 3
    RANK = 4


def kind_by_flags(args: Sequence[str]) -> ModelKind:
    """Return what llama-server serves a model as, when it gets just these flags."""
    if flags.is_given(args, flags.RERANK) or flags.value(args, flags.POOLING) == "rank":
        return ModelKind.RERANK
    return ModelKind.EMBED if flags.is_given(args, flags.EMBED) else ModelKind.GENERATE


def kind_of(model: GgufModel, args: Sequence[str]) -> ModelKind:
    """Return the kind that the flags ask for, or else the one that the header shows."""
    if (asked := kind_by_flags(args)) is not ModelKind.GENERATE:
        return asked
    network = Network(model.metadata)
    pooling = pooling_of(network)
    # A BERT cross-encoder names no pooling. Only its classifier's tensors tell it apart.
    has_classifier = "cls.output.weight" in model.tensor_names or (
        "cls.weight" in model.tensor_names and not pooling
    )
    if pooling is Pooling.RANK or has_classifier:
        return ModelKind.RERANK
    return ModelKind.EMBED if pooling or network.is_encoder else ModelKind.GENERATE


def pooling_of(network: Network) -> Pooling | None:
    number = network.number("pooling_type")
    return Pooling(number) if number in tuple(Pooling) else None


def context_of(model: GgufModel, args: Sequence[str]) -> int:
    """Return the context of one request if memory allows, or 0 if that is unknown."""
    network = Network(model.metadata)
    if flags.is_given(args, flags.CONTEXT):
        return (flags.number(args, flags.CONTEXT) or network.context) // flags.cache_count(args)
    if kind_of(model, args) is ModelKind.GENERATE:
        return network.context
    return min(
        network.context, _MAX_ENCODER_CONTEXT if network.is_encoder else _MAX_DECODER_CONTEXT
    )


def micro_batch_of(model: GgufModel, args: Sequence[str]) -> int:
    """Return the most tokens that go through the network at once."""
    if given := flags.number(args, flags.MICRO_BATCH):
        return given
    pooling = flags.value(args, flags.POOLING)
    network = Network(model.metadata)
    pools_last = pooling == "last" if pooling else pooling_of(network) is Pooling.LAST
    kind = kind_of(model, args)
    # llama-server divides a text among batches only if it needs just the last token's output.
    can_divide = kind is ModelKind.GENERATE or (kind is ModelKind.EMBED and pools_last)
    if can_divide and not network.is_encoder:
        return flags.DEFAULT_MICRO_BATCH
    return context_of(model, args) or flags.DEFAULT_MICRO_BATCH


def profile(model: GgufModel, args: Sequence[str], *, on_gpu: bool) -> ModelProfile:
    """Return the model's profile. Its size is unknown if its header or its flags leave a doubt."""
    network, kind, context = Network(model.metadata), kind_of(model, args), context_of(model, args)
    is_length_fixed = flags.is_given(args, flags.CONTEXT)
    has_shape = network.layers and network.width and context
    is_placed_by_flags = flags.is_given(args, flags.PLACEMENT) or layers_left_out(network, args)
    if not has_shape or flags.is_given(args, flags.DRAFT_MODEL) or (on_gpu and is_placed_by_flags):
        return ModelProfile(
            kind=kind, max_model_len=context or None, is_length_fixed=is_length_fixed
        )
    chooses_layers = on_gpu and not flags.is_given(args, flags.GPU_LAYERS)
    overhead_bytes = _PROCESS_BYTES + kv_cache.state_bytes(network, args)
    overhead_bytes += _compute_bytes(network, micro_batch_of(model, args), context)
    return ModelProfile(
        kind=kind,
        max_model_len=context,
        is_length_fixed=is_length_fixed,
        least_model_len=min(context, _LEAST_GPU_CONTEXT) if chooses_layers else 0,
        weight_bytes=model.file_bytes,
        overhead_bytes=overhead_bytes + _projector_bytes(model, args),
        cache=kv_cache.shape_of(network, args),
        device_counts=tuple(range(1, min(network.layers, _MAX_GPUS) + 1)),
    )


def layers_left_out(network: Network, args: Sequence[str]) -> int:
    """Return the number of layers that --gpu-layers leaves in host memory."""
    on_gpu = flags.number(args, flags.GPU_LAYERS)
    return 0 if on_gpu is None else max(0, network.layers - on_gpu)


def _compute_bytes(network: Network, micro_batch: int, context: int) -> int:
    """Return the size of the buffers for one batch: activations, logits and the attention mask."""
    experts = network.number("expert_feed_forward_length") * network.number("expert_used_count")
    feed_forward = max(network.number("feed_forward_length"), experts)
    logits = 0 if network.is_encoder else network.vocabulary_size
    values = 8 * network.width + 3 * feed_forward + logits
    return min(micro_batch, context) * (values * _ACTIVATION_BYTES + context * _MASK_BYTES)


def _projector_bytes(model: GgufModel, args: Sequence[str]) -> int:
    """Return what the vision projector takes. It is not divided among GPUs."""
    is_named = flags.is_given(args, flags.PROJECTOR)
    if flags.is_given(args, flags.NO_PROJECTOR) or not (is_named or model.projector_bytes):
        return 0
    return (model.projector_bytes or _UNKNOWN_PROJECTOR_BYTES) + _PROJECTOR_WORK_BYTES
