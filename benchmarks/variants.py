"""Fine-tunes and adapters of a real model, and a client that checks which of them has answered.

A variant is recognised by its log-probabilities for the first token after a fixed prompt, as
transformers computes them. Unlike greedy text, those also tell variants apart in bfloat16.
"""

import json
import multiprocessing
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.figure import Figure, Target
from testkit import checkpoints
from testkit.load import Connection, post

ADAPTER_RANK = 16
BASE = "base"
PROMPT = "Once upon a time there was a"
_TOP_TOKENS = 20  # The most that vLLM reports by default.
# An answer has to be this many times as close to its own variant as to any other. In bfloat16,
# rounding alone can make one of 200 adapters miss that. A run in float32 tells the two apart.
_MARGIN = 3


@dataclass(frozen=True)
class Variant:
    """A checkpoint or an adapter, and the log-probability that it gives each first token."""

    directory: Path
    logprobs: NDArray[np.float32]


@dataclass(frozen=True)
class Timing:
    """How long one request took."""

    first_token_s: float
    total_s: float


class CheckingClient:
    """Times requests, and counts the answers that do not come from the weights asked for."""

    def __init__(self, variants: Mapping[str, Variant]) -> None:
        self._variants = variants
        self._answers = 0
        self._wrong = 0

    async def ask(self, url: str, name: str, start: str | None, tokens: int = 1) -> Timing:
        """Time a greedy completion. Raise RuntimeError unless its kind of start is `start`."""
        fields = {"model": name, "prompt": PROMPT, "max_tokens": tokens, "temperature": 0}
        fields |= {"logprobs": _TOP_TOKENS, "return_tokens_as_token_ids": True}
        request = post("/v1/completions", fields | {"ignore_eos": True, "stream": True})
        connection = await Connection.open(url)
        try:
            began_s = perf_counter()
            timing = Timing(await connection.send(request), total_s=perf_counter() - began_s)
        finally:
            connection.close()
        found = connection.headers.get(b"x-fma-start", b"").decode()
        if start is not None and found != start:
            raise RuntimeError(f"The start of {name} was {found}, and should have been {start}.")
        chunk = json.loads(connection.body.partition(b"\n")[0].removeprefix(b"data: "))
        top = chunk["choices"][0]["logprobs"]["top_logprobs"][0]
        logprobs = {int(token.removeprefix("token_id:")): value for token, value in top.items()}
        self._answers += 1
        self._wrong += chunk["model"] != name or not comes_from(name, logprobs, self._variants)
        return timing

    def figure(self) -> Figure:
        return Figure(
            measure="Answers from other weights or under another name than were asked for",
            ours=f"{self._wrong} of {self._answers}",
            value=self._wrong,
            target=Target.at_most(0),
        )


def comes_from(name: str, logprobs: Mapping[int, float], variants: Mapping[str, Variant]) -> bool:
    """Return whether some tokens' log-probabilities are clearly those of this variant."""
    own = variants[name]

    def distance(variant: Variant) -> float:
        return float(np.abs(variant.logprobs[list(logprobs)] - list(logprobs.values())).mean())

    others = (other for other in variants.values() if other.directory != own.directory)
    return _MARGIN * distance(own) < min(map(distance, others))


def fine_tunes(base: str, directory: Path, count: int) -> dict[str, Variant]:
    """Write `count` fine-tunes of a checkpoint, and return them by name."""
    return _in_own_process(_make_fine_tunes, base, directory, count)


def adapters(base: str, directory: Path, count: int) -> dict[str, Variant]:
    """Write `count` adapters for a checkpoint. Return them by name, after the base itself."""
    return _in_own_process(_make_adapters, base, directory, count)


def _in_own_process(make: Callable[..., dict[str, Variant]], *args: object) -> dict[str, Variant]:
    """Keep torch out of this process, where it would share pages with the engines under test."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(make, *args).result()


def _make_fine_tunes(base: str, directory: Path, count: int) -> dict[str, Variant]:
    variants, prompt = {}, _prompt_tokens(base)
    for seed in range(count):
        path = checkpoints.make_fine_tune(base, directory / f"tuned-{seed}", seed=seed, noise=0.1)
        variants[path.name] = Variant(path, _first_logprobs(_load(path), prompt))
    return variants


def _make_adapters(base: str, directory: Path, count: int) -> dict[str, Variant]:
    import peft

    paths = [
        checkpoints.make_adapter(
            base, directory / f"adapter-{seed}", seed=seed, rank=ADAPTER_RANK, strength=0.03
        )
        for seed in range(count)
    ]
    network, prompt = _load(Path(base)), _prompt_tokens(base)
    variants = {BASE: Variant(Path(base), _first_logprobs(network, prompt))}
    network = peft.PeftModel.from_pretrained(network, paths[0])
    for path in paths:
        peft.set_peft_model_state_dict(network, peft.load_peft_weights(str(path), device="cpu"))
        variants[path.name] = Variant(path, _first_logprobs(network, prompt))
    return variants


def _load(model: Path) -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32")


def _prompt_tokens(model: str) -> Any:
    import transformers

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model)
    return tokenizer(PROMPT, return_tensors="pt").input_ids


def _first_logprobs(network: Any, prompt: Any) -> NDArray[np.float32]:
    return np.asarray(network(input_ids=prompt).logits[0, -1].log_softmax(-1).detach().numpy())
