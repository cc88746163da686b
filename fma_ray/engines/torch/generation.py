"""The generation of one choice, which can be interrupted and go on from its last token."""

from collections.abc import Callable
from typing import Any

import torch

from fma_ray.engines.torch.openai_requests import GenerationRequest
from fma_ray.engines.torch.sampling import Sampler


class Generation:
    """One choice's tokens so far and its sampler's state. None of that is on the device."""

    def __init__(
        self,
        defaults: Any,
        prompt: list[int],
        request: GenerationRequest,
        *,
        choice: int,
        max_tokens: int,
    ) -> None:
        """`defaults` is the model's generation config."""
        self._tokens = list(prompt)
        self._tokens_left = max_tokens
        self._sampler = Sampler(request, defaults, len(prompt), choice)
        self._repetition_penalty = request.repetition_penalty or defaults.repetition_penalty

    def run(self, network: Any, on_token: Callable[[int], bool]) -> None:
        """Call `on_token` with each new token, until it returns False or `max_tokens` is reached.

        If the network raises an error, this may be called again. It then prefills the prompt and
        the tokens so far. The sampler draws only after a complete step, so a seed's sequence goes
        on unchanged.
        """

        def should_stop(input_ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
            token = int(input_ids[0, -1])
            self._tokens.append(token)
            self._tokens_left -= 1
            return input_ids.new_full((1,), not on_token(token), dtype=torch.bool)

        inputs = torch.tensor([self._tokens], device=network.device)
        network.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=self._tokens_left,
            do_sample=False,  # The Sampler draws the token.
            num_beams=1,
            use_cache=True,  # Trainers turn it off, and leave it so in a fine-tune's config.
            eos_token_id=None,  # `on_token` decides whether an end-of-sequence token counts.
            repetition_penalty=self._repetition_penalty,
            logits_processor=[self._sampler],
            stopping_criteria=[should_stop],
            disable_compile=True,  # A compiled network would not run the hooks that interrupt it.
        )
