"""The requests that each contestant is sent, and what is measured from them."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from itertools import cycle, islice

from benchmarks import memory
from benchmarks.bench_setup import BenchSetup
from benchmarks.race import chat
from benchmarks.race.contestant import RunningContestant
from benchmarks.race.questions import questions

CLIENTS, TOKENS_PER_CLIENT = 8, 32
_AWAKE_REQUESTS_PER_MODEL = 7
_KNOWN_QUESTION, _KNOWN_ANSWER = "What is the capital of France?", "Paris"

StartContestant = Callable[[BenchSetup], AbstractAsyncContextManager[RunningContestant]]


@dataclass
class Measurements:
    """A contestant's measurements. The dictionaries are by model."""

    first_answer_s: float
    switches_s: dict[str, list[float]] = field(default_factory=dict)
    awake_s: dict[str, list[float]] = field(default_factory=dict)
    concurrent_tokens: dict[str, int] = field(default_factory=dict)
    concurrent_s: dict[str, float] = field(default_factory=dict)
    host_bytes: list[int] = field(default_factory=list)
    gpu_bytes: list[int] = field(default_factory=list)


async def run(
    start: StartContestant, bench: BenchSetup, switches: int, prompt_tokens: dict[str, int]
) -> Measurements:
    """Start a contestant, check its answers, and measure it.

    `prompt_tokens` is shared by all contestants. The first fills it, and the rest must agree.
    """
    shared_before_bytes = memory.shared_bytes()
    async with start(bench) as server:
        client, result = _Client(server), Measurements(first_answer_s=server.first_answer_s)
        for model in bench.weights:  # This is also the warm-up round.
            response = await client.ask(model, _KNOWN_QUESTION, max_tokens=16)
            check_answer(model, response, prompt_tokens.setdefault(model, response.prompt_tokens))
        for model in islice(cycle(bench.weights), switches):
            waited_s = await client.first_token_s(model, is_switch=True)
            result.switches_s.setdefault(model, []).append(waited_s)
            result.host_bytes.append(memory.host_bytes(shared_before_bytes))
            result.gpu_bytes.append(memory.gpu_bytes(bench.gpus[:1]))
        for model in bench.weights:
            await client.first_token_s(model)
            result.awake_s[model] = [
                await client.first_token_s(model) for _ in range(_AWAKE_REQUESTS_PER_MODEL)
            ]
            began_at = time.perf_counter()
            result.concurrent_tokens[model] = await client.generate_concurrently(model)
            result.concurrent_s[model] = time.perf_counter() - began_at
    return result


def check_answer(model: str, response: chat.ChatResponse, prompt_tokens: int) -> None:
    """Raise unless the response is right, and came from a prompt of the expected length."""
    if _KNOWN_ANSWER not in response.text:
        raise RuntimeError(f"Model '{model}' answered {_KNOWN_QUESTION!r} with {response.text!r}.")
    if response.prompt_tokens != prompt_tokens:
        raise RuntimeError(
            f"Model '{model}' has a prompt of {response.prompt_tokens} tokens here, and of"
            f" {prompt_tokens} with the first contestant. Their chat templates differ."
        )


class _Client:
    """Sends the sequence of questions to one contestant."""

    def __init__(self, server: RunningContestant) -> None:
        self._server, self._questions = server, questions()

    async def ask(self, model: str, question: str, max_tokens: int) -> chat.ChatResponse:
        if self._server.switch_to:
            await self._server.switch_to(model)
        return await chat.ask(self._server.urls[model], model, question, max_tokens)

    async def first_token_s(self, model: str, *, is_switch: bool = False) -> float:
        question, began_at = next(self._questions), time.perf_counter()
        response = await self.ask(model, question, max_tokens=1)
        if is_switch and not self._server.switch_headers.items() <= response.headers.items():
            raise RuntimeError(
                f"The switch to '{model}' should carry {self._server.switch_headers}."
                f" Its headers are {response.headers}."
            )
        return response.first_token_at - began_at

    async def generate_concurrently(self, model: str) -> int:
        """Send a request from each client at once. Return the tokens that the server counted."""
        asked = (self.ask(model, q, TOKENS_PER_CLIENT) for q in islice(self._questions, CLIENTS))
        return sum(response.completion_tokens for response in await asyncio.gather(*asked))
