"""Computes one sequence in each step, for the networks whose sequences cannot be packed."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from transformers.generation.utils import ALL_CACHE_NAMES

from fma_ray.engines.torch.steps import Chunk, Job, Limits, Step, plan_single


class SingleDecoder:
    """Calls a network as its own `generate` would, with the network's own cache for each choice."""

    def __init__(self, module: Any, limits: Limits) -> None:
        self._limits = limits
        self._caches: dict[Job, dict[str, Any]] = {}  # Each is an argument of the network.
        self._parameters = inspect.signature(module.forward).parameters

    def plan(self, jobs: Sequence[Any]) -> Step[Any]:
        return plan_single(jobs, self._limits)

    def release(self, job: Job) -> None:
        self._caches.pop(job, None)

    def logits(self, module: Any, chunks: Sequence[Chunk[Any]]) -> dict[Job, torch.Tensor]:
        """Compute the one chunk, and return the logits of its job's next token."""
        [chunk] = chunks
        cache = self._caches.get(chunk.job, {})
        tokens = torch.tensor([chunk.job.tokens], device=module.device)
        optional = {
            "logits_to_keep": 1,
            "position_ids": torch.arange(chunk.end, device=module.device)[None],
        }
        inputs = module.prepare_inputs_for_generation(
            tokens,
            attention_mask=torch.ones_like(tokens),
            next_sequence_length=chunk.size if cache else None,
            is_first_iteration=not cache,
            use_cache=True,  # Trainers turn it off, and leave it so in a fine-tune's config.
            **{name: value for name, value in optional.items() if name in self._parameters},
            **cache,
        )
        output = module(**inputs, return_dict=True)
        self._caches[chunk.job] = {name: output[name] for name in ALL_CACHE_NAMES if name in output}
        return {chunk.job: output.logits[0, -1]}
