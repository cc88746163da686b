"""Choosing the torch engine's next token, by a request's sampling options."""

import random
from typing import Any

import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from fma_ray.engines.torch.openai_requests import GenerationRequest

# A lower temperature counts as 0, which means greedy decoding. Dividing by it would overflow.
_MIN_TEMPERATURE = 1e-5


class Sampler:
    """Draws one choice's tokens.

    It has a random generator of its own, so that a seed repeats its output whatever else runs.
    """

    def __init__(
        self, request: GenerationRequest, defaults: Any, prompt_length: int, choice: int
    ) -> None:
        """`defaults` is the model's generation config, for the options that `request` omits."""

        def option(name: str, fallback: float) -> Any:
            candidates = (getattr(request, name), getattr(defaults, name, None), fallback)
            return next(value for value in candidates if value is not None)

        self._request = request
        self._prompt_length = prompt_length
        self._temperature = option("temperature", 1.0)
        self._filters = _build_filters(
            top_k=option("top_k", 0), top_p=option("top_p", 1.0), min_p=option("min_p", 0.0)
        )
        self._repetition_penalty = float(option("repetition_penalty", 1.0))
        self._generator = _seeded_generator(request.seed, choice)

    def draw(self, tokens: list[int], logits: torch.Tensor) -> int:
        """Return the token that follows `tokens`. This leaves `logits` unchanged."""
        scores: Any = self._penalize(tokens, logits[None])
        if self._temperature < _MIN_TEMPERATURE:
            return int(scores.argmax())
        scores = scores / self._temperature
        for apply_filter in self._filters:
            scores = apply_filter(None, scores)  # No filter looks at the earlier tokens.
        return int(torch.multinomial(scores.softmax(-1).cpu(), 1, generator=self._generator))

    def _penalize(self, tokens: list[int], scores: Any) -> Any:
        request = self._request
        if self._repetition_penalty != 1:
            seen: Any = torch.tensor([tokens], device=scores.device)
            scores = RepetitionPenaltyLogitsProcessor(self._repetition_penalty)(seen, scores)
        if bias := request.logit_bias:
            biased = torch.tensor(list(bias), device=scores.device)
            scores = scores.index_add(1, biased, scores.new_tensor([list(bias.values())]))
        if request.presence_penalty or request.frequency_penalty:
            output = torch.tensor(tokens[self._prompt_length :], dtype=torch.long)
            counts = torch.bincount(output, minlength=scores.shape[1]).to(scores.device)
            presence = request.presence_penalty * (counts > 0)
            scores = scores - (request.frequency_penalty * counts + presence)
        return scores


def _build_filters(*, top_k: int, top_p: float, min_p: float) -> list[Any]:
    """Return a filter for each of these options that excludes any tokens."""
    filters: list[Any] = []
    if top_k > 0:
        filters.append(TopKLogitsWarper(top_k))
    if top_p < 1:
        filters.append(TopPLogitsWarper(top_p))
    if min_p > 0:
        filters.append(MinPLogitsWarper(min_p))
    return filters


def _seeded_generator(seed: int | None, choice: int) -> torch.Generator:
    """Return the random generator for one choice. Without a seed, it is unpredictable."""
    generator = torch.Generator()
    if seed is None:
        generator.seed()
    else:
        # The two numbers are hashed, because torch keeps only 32 bits of a seed, and with a sum
        # the choices of neighbouring seeds would repeat each other.
        generator.manual_seed(random.Random(f"{seed} {choice}").getrandbits(32))
    return generator
