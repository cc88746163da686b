"""Measures the built-in engine's throughput with concurrent clients.

The baseline is one batched `generate` call of `transformers` for the same chats, with no server.
Ollama's figure is reported beside it. All three compute in the same rounds, one after another.
"""

import asyncio
import multiprocessing
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.bench_setup import BenchSetup
from benchmarks.figure import Figure, Target, median_ratio
from benchmarks.race import chat, peers
from benchmarks.race.models import as_chat_models
from benchmarks.race.questions import questions
from fma_ray import devices
from fma_ray.cli_flags import flag_value
from fma_ray.engines.torch.driver import TorchDriver
from fma_ray.launcher import node

_CLIENTS = 8
_TOKENS_PER_CLIENT = 64
_ROUNDS = 5
_OURS, _TRANSFORMERS = "fma-ray", "transformers"
# Ollama answers one request at a time unless it is told otherwise.
_OLLAMAS = {
    "at its defaults": {},
    f"with OLLAMA_NUM_PARALLEL={_CLIENTS}": {"OLLAMA_NUM_PARALLEL": str(_CLIENTS)},
}


@dataclass(frozen=True, kw_only=True)
class _Round:
    """One side's answers to a round's questions."""

    texts: list[str]
    tokens_per_s: float


async def measure(directory: Path) -> AsyncIterator[Figure | str]:
    bench = BenchSetup.from_environment(directory)
    [(model, weights)] = as_chat_models(dict(islice(bench.weights.items(), 1)), directory).items()
    bench = replace(bench, weights={model: weights})
    hardware = node.describe(bench.gpus[:1] or devices.cpu_slots(1, "bench"))
    dtype = flag_value(TorchDriver().default_args(hardware, Path(weights), []), "--dtype") or "auto"
    device = "cuda" if bench.gpus else "cpu"
    rates: dict[str, list[float]] = {}
    async with AsyncExitStack() as stack:
        urls = {_OURS: stack.enter_context(bench.platform([model], engine="torch")).url}
        for number, (name, env) in enumerate({} if bench.gpus else _OLLAMAS.items()):
            own = replace(bench, directory=directory / str(number))
            own.directory.mkdir()
            urls[name] = (await stack.enter_async_context(peers.ollama(own, env))).urls[model]
        # The baseline has a process of its own, so that later suites do not count its memory.
        pool = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        unasked = questions()
        for number in range(_ROUNDS + 1):  # The first round is a warm-up.
            asked = list(islice(unasked, _CLIENTS))
            baseline = pool.submit(_generate, weights, dtype, device, asked)
            rounds = {_TRANSFORMERS: await asyncio.wrap_future(baseline)}
            for name, url in urls.items():
                rounds[name] = await _ask_at_once(url, model, asked)
            if dtype == "float32":
                _check_answers(rounds[_OURS].texts, rounds[_TRANSFORMERS].texts)
            for name, result in rounds.items() if number else ():
                rates.setdefault(name, []).append(result.tokens_per_s)
    yield Figure(
        measure=f"Built-in engine, {_CLIENTS} clients, against one batched `generate`",
        ours=_rate(rates[_OURS]),
        baseline=_rate(rates[_TRANSFORMERS]),
        value=100 * median_ratio(rates[_OURS], rates[_TRANSFORMERS]),
        target=Target.at_least(90, "%"),
    )
    yield (
        f"Batching: {_CLIENTS} clients ask {model} for {_TOKENS_PER_CLIENT} tokens each, at once."
        " The time includes their prompts, whose common beginning the engine computes only once."
        + "".join(
            f" Ollama, in float16, gives {_rate(rates[n])} {n}." for n in _OLLAMAS if n in rates
        )
    )


def _check_answers(ours: Sequence[str], expected: Sequence[str]) -> None:
    """Raise unless the answers agree. Rounding may decide a rare tie, so one of them may differ."""
    differing = [pair for pair in zip(ours, expected, strict=True) if pair[0] != pair[1]]
    if len(differing) > 1:
        raise RuntimeError(f"The engine's answers differ from those of transformers: {differing}")


async def _ask_at_once(url: str, model: str, asked: Sequence[str]) -> _Round:
    began_s = time.perf_counter()
    responses = await asyncio.gather(*(chat.ask(url, model, q, _TOKENS_PER_CLIENT) for q in asked))
    tokens = sum(response.completion_tokens for response in responses)
    return _Round(
        texts=[response.text for response in responses],
        tokens_per_s=tokens / (time.perf_counter() - began_s),
    )


def _generate(weights: str, dtype: str, device: str, asked: Sequence[str]) -> _Round:
    """Answer all the questions in one call. The padding after an answer's end is not counted."""
    tokenizer, network = _load(weights, dtype, device)
    began_s = time.perf_counter()
    chats = [[{"role": "user", "content": question}] for question in asked]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    ).to(device)
    output = network.generate(**inputs, max_new_tokens=_TOKENS_PER_CLIENT, do_sample=False)
    answers = output[:, inputs["input_ids"].shape[1] :].tolist()
    texts = tokenizer.batch_decode(answers, skip_special_tokens=True)
    seconds = time.perf_counter() - began_s
    end = tokenizer.eos_token_id
    tokens = sum(answer.index(end) + 1 if end in answer else len(answer) for answer in answers)
    return _Round(texts=texts, tokens_per_s=tokens / seconds)


@cache
def _load(weights: str, dtype: str, device: str) -> tuple[Any, Any]:
    import transformers

    transformers.logging.disable_progress_bar()
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(weights, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    network: Any = transformers.AutoModelForCausalLM.from_pretrained(weights, dtype=dtype)
    return tokenizer, network.to(device)


def _rate(tokens_per_s: Sequence[float]) -> str:
    return f"{median(tokens_per_s):.0f} tokens/s"
