"""Choosing the next token."""

import random
from typing import Any

import torch
from transformers import (
    LogitsProcessor,
    MinPLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from fma_ray.engines.torch.requests import Generation

_GREEDY_BELOW = 1e-5  # Dividing by less overflows.


class Sampler(LogitsProcessor):
    """Draws the token itself, and leaves `generate` only that one to pick.

    `generate` would draw from torch's global generator, where one request's seed means nothing
    while another runs.
    """

    def __init__(self, request: Generation, defaults: Any, prompt_length: int, choice: int) -> None:
        def option(name: str, neutral: float) -> Any:
            given = (getattr(request, name), getattr(defaults, name, None), neutral)
            return next(value for value in given if value is not None)

        self._request = request
        self._prompt_length = prompt_length
        self._temperature = option("temperature", 1.0)
        self._filters: list[LogitsProcessor] = []
        if (top_k := option("top_k", 0)) > 0:
            self._filters.append(TopKLogitsWarper(top_k))
        if (top_p := option("top_p", 1.0)) < 1:
            self._filters.append(TopPLogitsWarper(top_p))
        if (min_p := option("min_p", 0.0)) > 0:
            self._filters.append(MinPLogitsWarper(min_p))
        self._random = torch.Generator()
        if request.seed is None:
            self._random.seed()
        else:
            # Mixed, because torch keeps 32 bits, and a sum would repeat across near seeds.
            self._random.manual_seed(random.Random(f"{request.seed} {choice}").getrandbits(32))

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        request = self._request
        for token, bias in request.logit_bias.items():
            scores[0, token] += bias
        if request.presence_penalty or request.frequency_penalty:
            counts = torch.bincount(input_ids[0, self._prompt_length :], minlength=scores.shape[1])
            scores -= request.frequency_penalty * counts + request.presence_penalty * (counts > 0)
        if self._temperature < _GREEDY_BELOW:
            return scores
        scores = scores / self._temperature
        for narrow in self._filters:
            scores = narrow(input_ids, scores)
        drawn = torch.multinomial(scores.softmax(-1).cpu(), 1, generator=self._random)
        return torch.full_like(scores, -torch.inf).scatter_(1, drawn.to(scores.device), 0)
