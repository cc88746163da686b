"""Choosing the torch engine's next token, by a request's sampling options."""

import random
from typing import Any

import torch
from transformers import (
    LogitsProcessor,
    MinPLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from fma_ray.engines.torch.openai_requests import GenerationRequest

# A lower temperature counts as 0, which means greedy decoding. Dividing by it would overflow.
_MIN_TEMPERATURE = 1e-5


class Sampler(LogitsProcessor):
    """A logits processor that draws the next token itself, and masks out every other token.

    The `generate` of `transformers` would draw from torch's global random generator. A request's
    seed would then not repeat its output while another request runs.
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
        self._generator = _seeded_generator(request.seed, choice)

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        request = self._request
        for token, bias in request.logit_bias.items():
            scores[0, token] += bias
        if request.presence_penalty or request.frequency_penalty:
            counts = torch.bincount(input_ids[0, self._prompt_length :], minlength=scores.shape[1])
            scores -= request.frequency_penalty * counts + request.presence_penalty * (counts > 0)
        if self._temperature < _MIN_TEMPERATURE:
            return scores
        scores = scores / self._temperature
        for apply_filter in self._filters:
            scores = apply_filter(input_ids, scores)
        drawn = torch.multinomial(scores.softmax(-1).cpu(), 1, generator=self._generator)
        return torch.full_like(scores, -torch.inf).scatter_(1, drawn.to(scores.device), 0)


def _build_filters(*, top_k: int, top_p: float, min_p: float) -> list[LogitsProcessor]:
    """Return a filter for each of these options that excludes any tokens."""
    filters: list[LogitsProcessor] = []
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
