"""Turns the contestants' measurements into figures with targets, a table and a chart."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import chain
from statistics import mean

from benchmarks.figure import Figure, Target, table
from benchmarks.race import chart
from benchmarks.race.run import CLIENTS, Measurements
from fma_ray.simulation.summary import percentile

_SOONER_THAN_PEERS = 3
_GIB = 2**30


class Contestant(Enum):
    """Each value is the contestant's word in FMA_BENCH_CONTESTANTS."""

    FMA_VLLM = "fma-vllm"
    FMA_TORCH = "fma-torch"
    OLLAMA = "ollama"
    LLAMA_CPP = "llama.cpp"
    STOCK_VLLM = "stock-vllm"


OURS = (Contestant.FMA_VLLM, Contestant.FMA_TORCH)
PEERS = (Contestant.OLLAMA, Contestant.LLAMA_CPP)
TITLES = {
    Contestant.FMA_VLLM: "fma-ray, vLLM",
    Contestant.FMA_TORCH: "fma-ray, built-in engine",
    Contestant.OLLAMA: "Ollama",
    Contestant.LLAMA_CPP: "llama.cpp's router",
    Contestant.STOCK_VLLM: "Stock vLLM, manual sleep",
}
Results = Mapping[Contestant, Measurements]


@dataclass(frozen=True)
class Column:
    """One measure, as the table and the chart show it."""

    title: str
    unit: str
    value: Callable[[Measurements], float]
    higher_is_better: bool = False

    def label(self, result: Measurements) -> str:
        return chart.label(self.value(result), self.unit)


def _pooled(by_model: Mapping[str, Sequence[float]], fraction: float) -> float:
    """Return a percentile of all models' times together."""
    return percentile(sorted(chain.from_iterable(by_model.values())), fraction)


def _tokens_per_s(result: Measurements) -> float:
    return sum(result.concurrent_tokens.values()) / sum(result.concurrent_s.values())


_SWITCH_P50 = Column("First token after a switch, p50", "s", lambda r: _pooled(r.switches_s, 0.5))
_SWITCH_P99 = Column("First token after a switch, p99", "s", lambda r: _pooled(r.switches_s, 0.99))
_AWAKE = Column("First token when awake, p50", "s", lambda r: _pooled(r.awake_s, 0.5))
_THROUGHPUT = Column(
    f"Throughput, {CLIENTS} clients", "tokens/s", _tokens_per_s, higher_is_better=True
)
_PEAK_MEMORY = Column("Peak host memory", "GiB", lambda r: max(r.host_bytes) / _GIB)
_MEAN_MEMORY = Column("Mean host memory", "GiB", lambda r: mean(r.host_bytes) / _GIB)
_FIRST_ANSWER = Column("Start to first answer", "s", lambda r: r.first_answer_s)
_GPU_MEMORY = Column("Peak GPU memory", "GiB", lambda r: max(r.gpu_bytes) / _GIB)
_CHARTED = (_SWITCH_P50, _SWITCH_P99, _PEAK_MEMORY, _AWAKE, _THROUGHPUT, _FIRST_ANSWER)
_TABULATED = (
    _SWITCH_P50,
    _SWITCH_P99,
    _AWAKE,
    _THROUGHPUT,
    _PEAK_MEMORY,
    _MEAN_MEMORY,
    _FIRST_ANSWER,
)


def figures(results: Results) -> Iterator[Figure]:
    """Yield the figures that have a target, leaving out any for which a side did not run."""
    peers = [peer for peer in PEERS if peer in results]
    for ours in (name for name in OURS if name in results and peers):
        for column in (_SWITCH_P50, _SWITCH_P99):
            times_s = {peer: column.value(results[peer]) for peer in peers}
            better = min(times_s, key=times_s.__getitem__)
            yield _comparison(results, column, ours, better, _SOONER_THAN_PEERS)
    if Contestant.FMA_VLLM in results and Contestant.OLLAMA in results:
        yield _comparison(results, _THROUGHPUT, Contestant.FMA_VLLM, Contestant.OLLAMA, 1)


def summary(results: Results) -> str:
    """Return a Markdown table with a row for each contestant."""
    has_gpu = any(any(result.gpu_bytes) for result in results.values())
    columns = [*_TABULATED, _GPU_MEMORY] if has_gpu else _TABULATED
    rows = [[TITLES[name], *(c.label(result) for c in columns)] for name, result in results.items()]
    return table(["", *(column.title for column in columns)], rows)


def by_model(result: Measurements) -> str:
    """Return a line for each model. The summary's percentiles hide how much the models differ."""
    return "\n".join(
        f"  {model}: {percentile(sorted(result.switches_s.get(model, [])), 0.5):.3f} s after a"
        f" switch, {percentile(sorted(awake_s), 0.5):.3f} s awake,"
        f" {result.concurrent_tokens[model]} tokens in {result.concurrent_s[model]:.1f} s"
        for model, awake_s in result.awake_s.items()
    )


def picture(results: Results, caption: str) -> str:
    """Return the chart as SVG."""
    panels = [
        chart.Panel(
            title=column.title,
            unit=column.unit,
            values=[column.value(result) for result in results.values()],
            higher_is_better=column.higher_is_better,
        )
        for column in _CHARTED
    ]
    highlighted = {TITLES[name] for name in OURS}
    return chart.draw([TITLES[name] for name in results], highlighted, panels, caption)


def _comparison(
    results: Results, column: Column, ours: Contestant, theirs: Contestant, target: float
) -> Figure:
    ratio = column.value(results[ours]) / column.value(results[theirs])
    return Figure(
        measure=f"{column.title}: {TITLES[ours]}, against {TITLES[theirs]}",
        ours=column.label(results[ours]),
        baseline=column.label(results[theirs]),
        value=ratio if column.higher_is_better else 1 / ratio,
        target=Target.at_least(target, "x"),
    )
