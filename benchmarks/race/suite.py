"""The race: its figure, its table and its chart."""

from collections.abc import AsyncIterator
from pathlib import Path

from benchmarks.figure import Figure, table
from benchmarks.race import chart, contestants
from benchmarks.race.run import Result, bursty_trace, run
from benchmarks.workbench import Workbench
from fma_ray.simulation.summary import percentile
from tests.support.processes import ROOT

_SEED = 0
_OURS, _LIMIT = "fma-ray", "All always awake"
_SWAPPERS = {
    "Stop and start": contestants.stop_and_start,
    "Ray Serve, scale to zero": contestants.scale_to_zero,
}
_PANELS = [
    ("First token, p50", "s"),
    ("First token, p99", "s"),
    ("Total time", "s"),
    ("Peak host memory", "GiB"),
    ("Peak GPU memory", "GiB"),
]
_CHART = "build/race.svg"


async def measure(folder: Path) -> AsyncIterator[Figure | str]:
    bench = Workbench.from_environment(folder)
    trace = bursty_trace(list(bench.weights), _SEED)
    panels, results = _PANELS if bench.gpus else _PANELS[:-1], {}
    # The limit goes first, and fills the page cache and vLLM's own caches for the others.
    entries = {_LIMIT: contestants.always_awake, _OURS: contestants.fma_ray, **_SWAPPERS}
    for name, contestant in entries.items():
        async with contestant(bench) as reach:
            results[name] = _row(await run(reach, trace, bench.gpus))[: len(panels)]
    rows = {name: results[name] for name in (_OURS, *_SWAPPERS, _LIMIT)}

    ours_s, theirs_s = rows[_OURS][1], min(rows[name][1] for name in _SWAPPERS)
    title = "First token in the race, p99, against the better swapper"
    shown = (chart.label(ours_s, "s"), chart.label(theirs_s, "s"))
    yield Figure(title, *shown, theirs_s / ours_s, "at least", 20, "x")

    device = bench.gpus[0].name if bench.gpus else "CPU slot"
    caption = f"{len(bench.weights)} models on {bench.slots} {device}, {len(trace)} requests."
    if not bench.gpus:
        caption += " On a CPU, vLLM frees nothing when it sleeps: a GPU's wake adds a weight copy."
    (ROOT / _CHART).parent.mkdir(exist_ok=True)
    (ROOT / _CHART).write_text(chart.draw(panels, rows, caption))
    titles, units = zip(*panels, strict=True)
    cells = [[name, *map(chart.label, row, units)] for name, row in rows.items()]
    yield f"{table(['', *titles], cells)}\n\n{caption} The chart is in {_CHART}."


def _row(result: Result) -> list[float]:
    waits_s = [percentile(result.first_tokens_s, part) for part in (0.5, 0.99)]
    return [*waits_s, result.total_s, result.host_gib, result.gpu_gib]
