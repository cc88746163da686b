"""The kernels with which fma-ray's CPU worker applies LoRA adapters.

vLLM marks the tokens that have no adapter with the slot -1, and its CPU kernels use that as an
index. So the base model's requests get the adapter in the last slot whenever they share a batch
with any adapter. Those kernels also copy an adapter's weights once for each token.
"""

from typing import Any

import torch
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
from vllm.platforms import current_platform

from fma_ray.engines.vllm.head_lora import Runs, add_to_logits, runs_of


def install() -> None:
    """Have vLLM use these kernels for the model that it is about to load."""
    path = f"{__name__}.{CpuLoraKernels.__name__}"
    type(current_platform).get_punica_wrapper = classmethod(lambda _: path)


class CpuLoraKernels(PunicaWrapperCPU):  # type: ignore[misc]
    """Applies each adapter to its own rows of a batch, and leaves the other rows alone.

    The stacked weights have one entry for each slot. vLLM never compiles a model with LoRA on a
    CPU, so the rows can be kept in plain lists.
    """

    _token_runs: Runs = ()
    _sample_runs: Runs = ()

    def update_metadata(self, *args: Any, **kwargs: Any) -> None:
        super().update_metadata(*args, **kwargs)
        self._token_runs = runs_of(self.token_lora_indices)
        self._sample_runs = runs_of(self.sampler_indices)

    def add_lora_linear(self, y: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        if self._token_runs:
            super().add_lora_linear(y, *args, **kwargs)

    def add_lora_embedding(
        self, y: torch.Tensor, x: torch.Tensor, lora_b_stacked: torch.Tensor, **_: Any
    ) -> None:
        self._apply_expand(y, x, lora_b_stacked, 0, y.shape[-1])

    def add_lora_logits(self, *args: Any) -> None:
        add_to_logits(self._sample_runs, *args)

    def _apply_shrink(
        self, y: torch.Tensor, x: torch.Tensor, w_t_all: torch.Tensor, scale: float
    ) -> None:
        for rows, slot in self._token_runs:
            y[rows] = scale * (x[rows].to(w_t_all.dtype) @ w_t_all[slot, 0].T)

    def _apply_expand(
        self,
        y: torch.Tensor,
        x: torch.Tensor,
        w_t_all: torch.Tensor,
        y_offset: int,
        y_slice_size: int,
        add_inputs: bool = True,
    ) -> None:
        for rows, slot in self._token_runs:
            output = y[rows, y_offset : y_offset + y_slice_size]
            weights = w_t_all[slot, 0].to(y.dtype)
            output.addmm_(x[rows].to(y.dtype), weights.T, beta=int(add_inputs))
