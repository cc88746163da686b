"""Applies the right adapter to the output layer when vLLM computes a prompt's log-probabilities.

vLLM tells its LoRA kernels which adapter each sampled token has. It then passes them the tokens of
prompts under that same description. So one request's adapter of `lm_head` changes the results of
other requests, and is missing from its own.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from vllm.lora.layers.logits_processor import LogitsProcessorWithLoRA

Runs = Sequence[tuple[slice, int]]  # Consecutive rows that have one adapter, with its slot.

_NO_ADAPTER = -1


def install(runner: Any) -> None:
    """Correct a model runner that has loaded its model and its LoRA layers."""
    model = runner.get_model()
    for layer in model.modules():
        if isinstance(layer, LogitsProcessorWithLoRA):
            kernels = layer.punica_wrapper = _HeadKernels(layer.punica_wrapper)
            model.compute_logits = partial(kernels.compute_logits, model.compute_logits)
            for owner, name in _prompt_methods(runner):
                setattr(owner, name, partial(kernels.score_prompts, getattr(owner, name)))


def runs_of(slots: torch.Tensor) -> Runs:
    """Return the runs of a batch, given the slot of each row. Rows without an adapter have none."""
    runs, start = [], 0
    for slot, rows in groupby(slots.tolist()):
        end = start + len(list(rows))
        if slot != _NO_ADAPTER:
            runs.append((slice(start, end), slot))
        start = end
    return runs


def add_to_logits(
    runs: Runs,
    logits: torch.Tensor,
    states: torch.Tensor,
    lora_a_stacked: torch.Tensor,
    lora_b_stacked: torch.Tensor,
    scale: float,
) -> None:
    """Add to each run of `logits` what its adapter makes of the same rows of `states`."""
    width = min(logits.shape[-1], lora_b_stacked.shape[-2])  # Either one may be padded.
    for rows, slot in runs:
        shrunk = states[rows].to(lora_a_stacked.dtype) @ lora_a_stacked[slot, 0].T
        logits[rows, :width].add_(shrunk @ lora_b_stacked[slot, 0, :width].T, alpha=scale)


def _prompt_methods(runner: Any) -> list[tuple[object, str]]:
    """Return the methods that compute the logits of prompts, in either of vLLM's model runners."""
    owners = (runner, getattr(runner, "prompt_logprobs_worker", None))
    names = (
        "_get_prompt_logprobs_dict",
        "compute_prompt_logprobs",
        "compute_prompt_token_id_logprobs",
    )
    return [(owner, name) for owner in owners for name in names if hasattr(owner, name)]


class _HeadKernels:
    """The LoRA kernels of the output layer. Sampled tokens go to the kernels that it had before."""

    def __init__(self, kernels: Any) -> None:
        self._kernels = kernels
        # These are None except while prompts are being scored.
        self._step_states: torch.Tensor | None = None  # A row for each of the step's tokens.
        self._prompt_runs: Runs | None = None

    def score_prompts(self, method: Callable[..., object], *args: object, **kwargs: object) -> Any:
        """Call one of the `_prompt_methods`, whose first tensor is the step's hidden states."""
        arguments = (*args, *kwargs.values())
        self._step_states = next(each for each in arguments if isinstance(each, torch.Tensor))
        try:
            return method(*args, **kwargs)
        finally:
            self._step_states = self._prompt_runs = None

    def compute_logits(
        self, method: Callable[..., object], states: torch.Tensor, *args: object, **kwargs: object
    ) -> Any:
        """Call the model's method. For a prompt, `states` is a slice of the step's states."""
        if (step := self._step_states) is not None:
            first = (states.storage_offset() - step.storage_offset()) // step.stride(0)
            slots = self._kernels.token_lora_indices[first : first + len(states)]
            self._prompt_runs = runs_of(slots)
        return method(states, *args, **kwargs)

    def add_lora_logits(self, *args: Any) -> Any:
        if self._prompt_runs is None:
            return self._kernels.add_lora_logits(*args)
        return add_to_logits(self._prompt_runs, *args)
