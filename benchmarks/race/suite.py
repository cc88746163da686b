"""Runs the race's contestants one at a time, and reports on them."""

import os
import sys
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.bench_setup import BenchSetup
from benchmarks.figure import Figure
from benchmarks.race import ours, peers, report
from benchmarks.race.models import as_chat_models
from benchmarks.race.report import PEERS, Contestant
from benchmarks.race.run import CLIENTS, TOKENS_PER_CLIENT, Measurements, StartContestant, run
from benchmarks.race.stock_vllm import stock_vllm
from testkit.processes import ROOT

_SWITCHES = 150
_CHART = "build/race.svg"
_STARTS: dict[Contestant, StartContestant] = {
    Contestant.FMA_VLLM: partial(ours.fma_ray, engine="vllm"),
    Contestant.FMA_TORCH: partial(ours.fma_ray, engine="torch"),
    Contestant.OLLAMA: peers.ollama,
    Contestant.LLAMA_CPP: peers.llama_cpp,
    Contestant.STOCK_VLLM: stock_vllm,
}


async def measure(directory: Path) -> AsyncIterator[Figure | str]:
    switches = int(os.environ.get("FMA_BENCH_SWITCHES", _SWITCHES))
    bench = BenchSetup.from_environment(directory)
    bench = replace(bench, weights=as_chat_models(bench.weights, directory / "models"))
    if len(bench.weights) < 2 or switches < 1:
        sys.exit("The race needs at least two FMA_BENCH_MODELS, and FMA_BENCH_SWITCHES above 0.")
    contestants = choose(os.environ.get("FMA_BENCH_CONTESTANTS", ""), has_gpu=bool(bench.gpus))
    if any(name in PEERS for name in contestants):
        peers.prepare(bench)  # So that a failure comes before the others have run for minutes.

    results: dict[Contestant, Measurements] = {}
    prompt_tokens: dict[str, int] = {}
    for name in contestants:
        result = results[name] = await run(_STARTS[name], bench, switches, prompt_tokens)
        print(report.summary({name: result}), report.by_model(result), sep="\n", file=sys.stderr)
    for figure in report.figures(results):
        yield figure

    device = bench.gpus[0].name if bench.gpus else f"{len(os.sched_getaffinity(0))} CPU cores"
    caption = f"{', '.join(bench.weights)} alternate on {device}, for {switches} switches."
    (ROOT / _CHART).parent.mkdir(exist_ok=True)
    (ROOT / _CHART).write_text(report.picture(results, caption))
    notes = "\n".join(f"- {note}" for note in _notes(contestants, has_gpu=bool(bench.gpus)))
    yield f"{report.summary(results)}\n\n{caption} The chart is in {_CHART}.\n\n{notes}"


def choose(words: str, *, has_gpu: bool) -> list[Contestant]:
    """Return the contestants named in `words`, or all, less those that cannot use the GPU."""
    known = [name.value for name in Contestant]
    named = words.replace(",", " ").split() or known
    if unknown := [word for word in named if word not in known]:
        sys.exit(f"FMA_BENCH_CONTESTANTS has {unknown[0]!r}. Choose from: {', '.join(known)}.")
    chosen = [c for c in Contestant if c.value in named and not (has_gpu and c in PEERS)]
    if not chosen:
        sys.exit("Ollama and llama.cpp race only on a CPU. Add another to FMA_BENCH_CONTESTANTS.")
    return chosen


def _notes(contestants: list[Contestant], *, has_gpu: bool) -> Iterator[str]:
    yield (
        f"Throughput: {CLIENTS} clients ask an awake model for {TOKENS_PER_CLIENT} tokens each, at"
        " once. The figure is all models' tokens over all models' time, prompts included."
    )
    yield (
        "Memory: the proportional set size of all of a contestant's processes, plus any shared"
        " memory that they have left unmapped, sampled after each switch. Files that are only in"
        " the page cache are in nobody's figure."
    )
    if Contestant.LLAMA_CPP in contestants:
        yield (
            "conda-forge's x86 build of llama.cpp does not use AVX, so it computes more slowly than"
            " one built for this machine would. Ollama's build picks kernels for the CPU."
        )
    if has_gpu:
        yield "Ollama and llama.cpp are left out: their CPU builds are not comparable on a GPU."
    elif Contestant.STOCK_VLLM in contestants:
        yield (
            "Stock vLLM runs with --enforce-eager, since its default compiles for minutes, and with"
            " no reserved core. On a CPU its sleep frees nothing."
        )
