"""Measure what pausing gains and costs, with two models on real vLLM that share one device."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import median

import httpx

from benchmarks.bench_setup import BenchSetup
from benchmarks.figure import Figure, Target
from fma_ray import Client

_LONG_S = 60  # The long stream has to take at least this long alone.
_MARGIN = 1.25  # Its length is chosen from a sample of the model's speed, which may be too low.
_SAMPLE_TOKENS = 100
_PROMPT = "Once upon a time"
_PROMPT_ROOM = 16  # The tokens of the context that are left for the prompt.
_SHORT_ARRIVES_S = 3.0  # This long after the stream has begun.


@dataclass
class Stream:
    """A greedy completion of a fixed length, and when each of its tokens arrived."""

    model: str
    length: int
    sent_at_s: float = 0.0
    token_times_s: list[float] = field(default_factory=list)

    @property
    def first_token_s(self) -> float:
        return self.token_times_s[0] - self.sent_at_s

    @property
    def total_s(self) -> float:
        return self.token_times_s[-1] - self.sent_at_s

    @property
    def longest_gap_s(self) -> float:
        return max(end_s - start_s for start_s, end_s in pairwise(self.token_times_s))

    async def run(self, http: httpx.AsyncClient) -> "Stream":
        fields = {"model": self.model, "prompt": _PROMPT, "max_tokens": self.length}
        fields |= {"temperature": 0, "ignore_eos": True, "return_token_ids": True, "stream": True}
        self.sent_at_s = time.perf_counter()
        async with http.stream("POST", "/v1/completions", json=fields) as response:
            async for line in response.raise_for_status().aiter_lines():
                if line.startswith("data: {"):
                    for choice in json.loads(line.removeprefix("data: ")).get("choices", []):
                        self.token_times_s += [time.perf_counter()] * len(choice["token_ids"])
        return self


async def measure(directory: Path) -> AsyncIterator[Figure | str]:
    bench = BenchSetup.from_environment(directory)
    models = busy, other = list(bench.weights)[:2]
    with bench.platform(models, share_engine=False) as platform, Client(platform.url) as client:
        async with httpx.AsyncClient(base_url=platform.url, timeout=600) as http:
            # An engine's first sleep makes its weight image, so it is not one to measure.
            for model in [*models, *models]:
                await Stream(model, 1).run(http)
            length = await _long_length(http, busy)
            paused, ours_s = await _short_beside_long(http, Stream(busy, length), other)
            rivals = [Stream(model, length // 2) for model in models]
            await _run_until_one_ends(http, rivals)
            client.apply(bench.config(models, "vllm", share_engine=False, drain_timeout="1h"))
            drained, baseline_s = await _short_beside_long(http, Stream(busy, length), other)

    yield Figure(
        measure=f"First token of another model, beside a stream of {drained.total_s:.0f} s",
        ours=f"{ours_s:.2f} s",
        baseline=f"{baseline_s:.1f} s with draining",
        value=baseline_s / ours_s,
        target=Target.at_least(10, "x"),
    )
    yield Figure(
        measure="Tokens that the paused stream lost or repeated",
        ours=f"{len(paused.token_times_s):,} tokens, paused for {paused.longest_gap_s:.1f} s",
        baseline=f"{length:,} asked for",
        value=abs(len(paused.token_times_s) - length),
        target=Target.at_most(0),
    )
    gaps_s, contended_s = switch_gaps_s([stream.token_times_s for stream in rivals])
    yield Figure(
        measure="A device's time that goes to switching between two long streams",
        ours=f"{len(gaps_s)} switches in {contended_s:.0f} s, median {median(gaps_s):.2f} s",
        value=100 * sum(gaps_s) / contended_s,
        target=Target.at_most(20, "%"),
    )
    if drained.total_s < _LONG_S:
        yield (
            f"The long stream of the pause suite took less than {_LONG_S} s. Put a slower model, "
            "or one with a longer context, first in FMA_BENCH_MODELS."
        )


def switch_gaps_s(token_times_s: Sequence[Sequence[float]]) -> tuple[list[float], float]:
    """Return the length of each switch between some streams, and the time from first to last token.

    A switch lasts from one stream's last token to the next token of another. So it includes the
    pause, the sleep, the wake and the prefill.
    """
    tokens = sorted((at_s, index) for index, times in enumerate(token_times_s) for at_s in times)
    gaps_s = [
        end_s - start_s for (start_s, one), (end_s, next_) in pairwise(tokens) if one != next_
    ]
    return gaps_s, tokens[-1][0] - tokens[0][0]


async def _long_length(http: httpx.AsyncClient, model: str) -> int:
    """Return the number of tokens that the model needs `_LONG_S` for, if its context holds them."""
    sample = await Stream(model, _SAMPLE_TOKENS).run(http)
    tokens_per_s = _SAMPLE_TOKENS / (sample.total_s - sample.first_token_s)
    limits = (await http.post("/tokenize", json={"model": model, "prompt": _PROMPT})).json()
    return min(int(_LONG_S * _MARGIN * tokens_per_s), int(limits["max_model_len"]) - _PROMPT_ROOM)


async def _short_beside_long(
    http: httpx.AsyncClient, long: Stream, other_model: str
) -> tuple[Stream, float]:
    """Return the long stream once it has ended, and a short request's time to its first token."""
    await Stream(long.model, 1).run(http)  # Its engine is then awake.
    running = asyncio.create_task(long.run(http))
    await asyncio.sleep(_SHORT_ARRIVES_S)
    short = await Stream(other_model, 8).run(http)
    return await running, short.first_token_s


async def _run_until_one_ends(http: httpx.AsyncClient, streams: Sequence[Stream]) -> None:
    """Run the streams for as long as they all contend for the device."""
    tasks = [asyncio.create_task(stream.run(http)) for stream in streams]
    done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    await asyncio.wait(tasks)
    done.pop().result()
