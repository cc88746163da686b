"""Loads another checkpoint into the parameters of a vLLM worker's model, for a first swap.

vLLM's own `reload_weights` is not used. It only warns of missing tensors, and it loads into new
memory, which neither a weight image nor a CUDA graph refers to.
"""

import copy
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model_loader

from fma_ray.engines.weights.proof import require_all_written

_HEAD = "lm_head.weight"


def load_in_place(model: Any, vllm_config: Any, directory: str) -> None:
    """Overwrite every parameter of `model` from `directory`, or else raise an error."""
    if not Path(directory).is_dir():  # vLLM would take it for a hub name.
        raise FileNotFoundError(f"{directory} is not a directory.")
    model_config = copy.copy(vllm_config.model_config)
    model_config.model = directory
    tensors = get_model_loader(vllm_config.load_config).get_all_weights(model_config, model)
    heads: list[torch.Tensor] = []
    if _has_tied_head(model):
        tensors = _set_heads_aside(tensors, heads)
    with (
        torch.no_grad(),
        set_current_vllm_config(vllm_config),
        require_all_written(dict(model.named_parameters())),
    ):
        model.load_weights(tensors)
    for head in heads:
        embeddings = model.lm_head.weight[: len(head)]
        if not torch.equal(head.to(embeddings.dtype), embeddings.cpu()):
            raise ValueError(
                f"The checkpoint's {_HEAD} differs from its embeddings, and this engine has tied "
                "the two. Set tie_word_embeddings to false in its config.json."
            )


def _has_tied_head(model: Any) -> bool:
    """Return whether the output layer's weight is also another layer's."""
    head = model.lm_head.weight if hasattr(model, "lm_head") else None
    parameters = model.named_parameters(remove_duplicate=False)
    return any(weight is head and not name.startswith("lm_head.") for name, weight in parameters)


def _set_heads_aside(
    tensors: Iterable[tuple[str, torch.Tensor]], heads: list[torch.Tensor]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield all tensors but the output layer's, which vLLM would ignore whatever its values."""
    for name, tensor in tensors:
        if name == _HEAD:
            heads.append(tensor)
        else:
            yield name, tensor
