"""Compare the three models of a RAG pipeline, served together with no settings, with each alone.

Two servers run side by side on CPU slots: one with all three models, and one with a single model.
"""

import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractContextManager, closing
from pathlib import Path
from statistics import median

from benchmarks.figure import Figure, Target, median_ratio
from fma_ray import Client
from fma_ray.config import load
from testkit.load import Connection, post
from testkit.processes import ROOT, VLLM_PYTHON, Program, serving

_CONFIG = ROOT / "recipes/rag.yaml"
# What each engine needs in the config. vLLM is installed apart, so the config has to say where.
_ENGINES: dict[str, dict[str, object]] = {
    "the torch engine": {},
    "vLLM": {"engines": {"vllm": {"python": str(VLLM_PYTHON)}}},
}
_QUESTION = "From which pier does the morning ferry to the island leave?"
_PASSAGES = [
    f"Ferry {number} leaves from pier {number} at {number + 5} o'clock, and takes forty minutes."
    for number in range(1, 9)
]
_CHAT = {
    "messages": [{"role": "user", "content": f"{_PASSAGES[0]}\n\n{_QUESTION}"}],
    "temperature": 0,
    "max_tokens": 8,
    "ignore_eos": True,
}
# The requests for one question, in their order, by the name of their model.
_REQUESTS = {
    "embedder": post("/v1/embeddings", {"model": "embedder", "input": _QUESTION}),
    "reranker": post(
        "/v1/rerank", {"model": "reranker", "query": _QUESTION, "documents": _PASSAGES}
    ),
    "chat": post("/v1/chat/completions", {"model": "chat", **_CHAT}),
}
_ROUNDS = 40
_SWITCH_EVENTS = {"sleep", "swap", "evict", "stop"}


async def measure(directory: Path) -> AsyncIterator[Figure]:
    models = {name: model.model for name, model in load(_CONFIG).models.items()}
    for engine, sections in _ENGINES.items():
        with _serve(directory / "together", {"models": models, **sections}) as together:
            for name in _REQUESTS:
                alone_config = {"models": {name: models[name]}, **sections}
                with _serve(directory / "alone", alone_config) as alone:
                    yield await _latency(name, engine, together.url, alone.url)
            yield _switches(engine, together.url)


def _serve(directory: Path, config: Mapping[str, object]) -> AbstractContextManager[Program]:
    directory.mkdir(exist_ok=True)
    return serving(directory, config, "--cpu-devices", "1")


async def _latency(name: str, engine: str, together_url: str, alone_url: str) -> Figure:
    """Time one model in turn with the other two, and then alone, round after round."""
    together_s, alone_s = [], []
    for _ in range(1 + _ROUNDS):
        in_turn_s = {each: await _request_s(together_url, each) for each in _REQUESTS}
        together_s.append(in_turn_s[name])
        # A model that is served alone follows only itself, so the first of these is not counted.
        alone_s.append([await _request_s(alone_url, name) for _ in range(2)][-1])
    del together_s[0], alone_s[0]  # That round started the engines.
    return Figure(
        measure=f"RAG on {engine}: the {name} model in turn, slower than alone by",
        ours=f"{median(together_s) * 1000:.1f} ms",
        baseline=f"{median(alone_s) * 1000:.1f} ms",
        value=100 * (median_ratio(together_s, alone_s) - 1),
        target=Target.at_most(10, "%"),
    )


async def _request_s(url: str, name: str) -> float:
    with closing(await Connection.open(url)) as connection:
        began_s = time.perf_counter()
        await connection.send(_REQUESTS[name])
        return time.perf_counter() - began_s


def _switches(engine: str, url: str) -> Figure:
    with Client(url) as client:
        count = sum(event.kind in _SWITCH_EVENTS for event in client.events())
    return Figure(
        measure=f"RAG on {engine}: switches among the three models",
        ours=str(count),
        value=count,
        target=Target.at_most(0),
    )
