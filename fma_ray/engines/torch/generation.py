"""The jobs of a model that generates text, and the runner that gives each of them its tokens."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fma_ray.engines.torch.packed_attention import PackedDecoder, can_pack
from fma_ray.engines.torch.sampling import Sampler
from fma_ray.engines.torch.single_decoder import SingleDecoder
from fma_ray.engines.torch.steps import Chunk, Job, Limits, Step

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity, and OpenAI reports this instead.


@dataclass(frozen=True, kw_only=True)
class Token:
    """A generated token. Its log-probabilities are the model's own, before any sampling option."""

    id: int
    finish_reason: str | None  # It is "stop" for an end-of-sequence token, or "length", or None.
    logprob: float | None = None
    top_logprobs: Sequence[tuple[int, float]] = ()  # The likeliest tokens, in falling order.


@dataclass(eq=False, kw_only=True)
class Choice(Job):
    """One choice's prompt and output so far, with its sampler."""

    sampler: Sampler
    max_length: int  # With the prompt.
    eos_tokens: Collection[int | None]
    top_logprobs: int | None  # How many to report. None means that no log-probabilities are wanted.

    def extend(self, logits: torch.Tensor) -> Token:
        """Draw the next token, and append it."""
        logits = logits.float()
        token = self.sampler.draw(self.tokens, logits)
        self.tokens.append(token)
        is_full = len(self.tokens) >= self.max_length
        finish_reason = "stop" if token in self.eos_tokens else "length" if is_full else None
        if finish_reason:
            self.is_done = True
        if self.top_logprobs is None:
            return Token(id=token, finish_reason=finish_reason)
        logprobs = logits.log_softmax(-1).nan_to_num(_LOWEST_LOGPROB).clamp(min=_LOWEST_LOGPROB)
        top = logprobs.topk(self.top_logprobs)
        return Token(
            id=token,
            finish_reason=finish_reason,
            logprob=float(logprobs[token]),
            top_logprobs=list(zip(top.indices.tolist(), top.values.tolist(), strict=True)),
        )


class GenerationRunner:
    """The `Runner` of a model that generates text. Its results are of the type `Token`."""

    def __init__(self, module: Any, limits: Limits) -> None:
        self.is_batched = can_pack(module)
        self.cache_tokens: int | None = limits.cache_tokens
        self._limits = limits
        self._decoder = (PackedDecoder if self.is_batched else SingleDecoder)(module, limits)

    def has_room(self, submitted: Sequence[Choice], job: Choice) -> bool:
        """Let a request have half of the sequences, and prompts that fill half of the cache."""
        tokens = sum(len(choice.tokens) for choice in (*submitted, job))
        limits = self._limits
        return 2 * len(submitted) < limits.sequences and 2 * tokens <= limits.cache_tokens

    def plan(self, jobs: Sequence[Choice]) -> Step[Choice]:
        return self._decoder.plan(jobs)

    def compute(self, module: Any, chunks: Sequence[Chunk[Choice]]) -> list[Any]:
        # A sampler draws only after a whole step, so a pause does not change a seed's sequence.
        logits = self._decoder.logits(module, chunks)
        results: list[Token | Exception | None] = []
        for chunk in chunks:
            choice = chunk.job
            choice.computed = chunk.end
            try:
                results.append(choice.extend(logits[choice]) if choice in logits else None)
            except RuntimeError as error:  # One choice's NaN does not fail the others.
                results.append(error.with_traceback(None))
        return results

    def release(self, job: Choice) -> None:
        self._decoder.release(job)
        job.computed = 0
