"""Works out how large a model's weights are once vLLM has loaded them, and how it splits them."""

from collections.abc import Mapping
from typing import Any

from fma_ray.engines.vllm.run_settings import RunSettings
from fma_ray.model_files.network_settings import NetworkSettings
from fma_ray.model_files.network_shape import NetworkShape
from fma_ray.model_files.summary import ModelSummary

# Kernels add tables to packed weights. Those for MXFP4 also pad the experts' matrices.
_QUANTIZED_GROWTH, _MXFP4_GROWTH = 1.02, 1.1
_DEVICE_COUNTS = (1, 2, 4, 8, 16)


def loaded_bytes(summary: ModelSummary, network: NetworkShape, run: RunSettings) -> int:
    """Return the size of the weights on all the devices together, or 0 if it is not known."""
    stored = summary.checkpoint
    if stored.is_quantized:
        is_mxfp4 = _part(summary, "quantization_config").get("quant_method") == "mxfp4"
        return int(stored.file_bytes * (_MXFP4_GROWTH if is_mxfp4 else _QUANTIZED_GROWTH))
    whole = stored.bytes_in(run.dtype)
    if not run.quantization:
        return whole
    if run.quantization != "fp8" or run.encodes_images or run.encodes_audio:
        return 0
    # vLLM converts the linear layers to one byte a value as it loads them, but not the embeddings.
    embeddings = min(whole, 2 * network.vocabulary_size * network.hidden_size * run.value_bytes)
    return int((embeddings + (whole - embeddings) / run.value_bytes) * _QUANTIZED_GROWTH)


def device_counts(summary: ModelSummary, network: NetworkShape) -> tuple[int, ...]:
    """Return the tensor-parallel sizes that divide all that vLLM has to divide among GPUs."""
    quantization = _part(summary, "quantization_config")
    if quantization.get("quant_method") == "bitsandbytes":
        return (1,)
    tower = NetworkSettings(_part(summary, "vision_config"))
    tower_heads = tower.number("num_attention_heads", tower.number("num_heads", 0))
    columns, group = network.expert_size or network.feed_forward_size, _group_size(quantization)

    def divides(count: int) -> bool:
        if network.heads % count or tower_heads % count or columns % (count * group):
            return False
        # With more GPUs than key-value heads, each head is copied to equally many of them.
        return not (network.cache_heads % count and count % network.cache_heads)

    return tuple(count for count in _DEVICE_COUNTS if count == 1 or divides(count))


def _group_size(quantization: Mapping[str, Any]) -> int:
    """Return how many quantised weights share a scale. Each GPU has to get whole groups."""
    match quantization:
        case {"weight_block_size": [_, int(size)]} | {"group_size": int(size)}:
            return max(size, 1)  # A size of -1 stands for a whole row, which can be divided.
        case {"config_groups": {"group_0": {"weights": {"group_size": int(size)}}}}:
            return max(size, 1)
        case {"config_groups": {"group_0": {"weights": {"block_structure": [_, int(size)]}}}}:
            return max(size, 1)
    return 1


def _part(summary: ModelSummary, name: str) -> Mapping[str, Any]:
    part = summary.settings().get(name)
    return part if isinstance(part, Mapping) else {}
