"""Loads a LoRA adapter in a vLLM worker, and checks that all of it applies to the model.

vLLM ignores an adapter's weights for a layer that the model lacks, and pads weights that are too
small with zeros. An adapter of another base would then give wrong answers instead of an error.
"""

import traceback
from collections.abc import Iterator
from typing import Any

import torch
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.lora.request import LoRARequest


def load(worker: Any, name: str, number: int, path: str) -> str | None:
    """Load an adapter under vLLM's id `number`. Return why that failed, as a clause, or None.

    Nothing is raised, because vLLM would then leave its other workers' responses unread.
    """
    request = LoRARequest(lora_name=name, lora_int_id=number, lora_path=path)
    try:
        worker.model_runner.add_lora(request)
        reason = next(_misfits(_manager(worker), number), None)
    except Exception:
        traceback.print_exc()
        reason = "vLLM refuses it. Its base's log says why"
    if reason:
        worker.remove_lora(number)  # It may have a slot already, with half of its weights.
    return reason


def copy_out_of_files(worker: Any, number: int) -> None:
    """Give a loaded adapter memory of its own, where vLLM would go on mapping its files."""
    for weights in _manager(worker).get_adapter(number).loras.values():
        weights.lora_a, weights.lora_b = _clone(weights.lora_a), _clone(weights.lora_b)


def _clone(matrices: Any) -> Any:
    """Copy a matrix, or a fused layer's list, which has None for each part that is not adapted."""
    if isinstance(matrices, list):
        return list(map(_clone, matrices))
    return None if matrices is None else matrices.clone()


def _manager(worker: Any) -> Any:
    return worker.model_runner.lora_manager._adapter_manager


def _misfits(manager: Any, number: int) -> Iterator[str]:
    """Yield a clause for each layer of a loaded adapter that does not fit the model."""
    # With these settings, a worker applies only a part of an adapter, or has other names for it.
    has_all_layers = not (
        manager.lora_config.target_modules
        or manager.supports_mm
        or manager.is_pooling_model
        or manager._is_moe
        or torch.distributed.get_world_size() > 1
    )
    for name, weights in manager.get_adapter(number).loras.items():
        layer = manager.modules.get(name)
        if layer is None and has_all_layers:
            yield f"it has weights for {name}, which vLLM cannot adapt in its base"
        elif isinstance(layer, BaseLinearLayerWithLoRA) and not _fits(weights, layer):
            yield f"its weights for {name} do not have the shape of that layer in its base"


def _fits(weights: Any, layer: Any) -> bool:
    """Return whether an adapter's matrices for a linear layer are as wide as the layer's slots."""
    down, up = weights.lora_a, weights.lora_b
    if not isinstance(down, list):
        down, up = [down], [up]
    if layer.tp_size > 1 or len(down) != layer.n_slices:
        return True  # vLLM splits these matrices before it copies them.
    return all(
        a is None or (a.shape[1], b.shape) == (a_slots.shape[-1], (b_slots.shape[-2], a.shape[0]))
        for a, b, a_slots, b_slots in zip(
            down, up, layer.lora_a_stacked, layer.lora_b_stacked, strict=True
        )
    )
