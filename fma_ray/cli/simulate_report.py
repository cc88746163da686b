"""The text report of `fma simulate`: totals, a table of delays, and a timeline."""

from rich.table import Table
from rich.text import Text

from fma_ray.cli.simulate_timeline import draw_timeline
from fma_ray.cli.terminal import out, printable
from fma_ray.simulation.result import SimulationResult
from fma_ray.simulation.study import describe_overload
from fma_ray.simulation.summary import SimulationSummary, WaitStats
from fma_ray.units import plural

_MAX_MODELS_SHOWN = 12
_MAX_REFUSALS_SHOWN = 3
_NUMBER_COLUMNS = ("REQUESTS", "DELAY P50", "P90", "P99", "MAX", "AWAKE", "HOT", "WARM")


def print_report(summary: SimulationSummary, result: SimulationResult) -> None:
    """Print the report for one simulation. `summary` is that of `result`."""
    out.print(_totals(summary))
    if summary.swaps:
        out.print(_swaps(summary))
    out.print()
    out.print(_delays_table(summary))
    for message, count in result.refusals.most_common(_MAX_REFUSALS_SHOWN):
        out.print(printable(f"Refused {plural(count, 'time')}: {message}"), style="yellow")
    if overload := describe_overload(result):
        out.print(printable(overload), style="yellow")
    if result.served:
        out.print(draw_timeline(result, gpus=summary.gpus, width=out.width))


def _totals(summary: SimulationSummary) -> str:
    wakes = summary.switches - summary.swaps - summary.starts
    return (
        f"Simulated {plural(summary.requests, 'request')} on {plural(summary.gpus, 'GPU')}: "
        f"{plural(wakes, 'wake')}, {plural(summary.starts, 'start')}, "
        f"{plural(summary.evictions, 'eviction')}, "
        f"{summary.refused} refused, {summary.cut_off} cut off.\n"
        f"Paused {plural(summary.paused, 'request')}. The p99 of the wait alone is "
        f"{summary.wait_p99_s:.1f} s, and of the slowdown {summary.slowdown_p99:.1f}x."
    )


def _swaps(summary: SimulationSummary) -> str:
    return (
        f"Sharing took {plural(summary.swaps, 'swap')} "
        f"({plural(summary.first_loads, 'first load')}) and {plural(summary.drops, 'drop')}, "
        f"with at most {plural(summary.peak_engines, 'engine')}."
    )


def _delays_table(summary: SimulationSummary) -> Table:
    """Build a table with a row for all requests, and then one for each of the busiest models."""
    table = Table("MODEL", box=None, pad_edge=False)
    for title in _NUMBER_COLUMNS:
        table.add_column(title, justify="right")
    table.add_row("(all)", *_number_cells(summary), style="bold")
    busiest_first = sorted(summary.models, key=lambda name: -summary.models[name].served)
    for name in busiest_first[:_MAX_MODELS_SHOWN]:
        table.add_row(Text(printable(name)), *_number_cells(summary.models[name]))
    if hidden := busiest_first[_MAX_MODELS_SHOWN:]:
        table.caption = f"Pass --json to see {plural(len(hidden), 'more model')}."
    return table


def _number_cells(waits: WaitStats) -> list[str]:
    percentiles_s = (waits.delay_p50_s, waits.delay_p90_s, waits.delay_p99_s, waits.delay_max_s)
    return [
        str(waits.served),
        *(f"{delay_s:.1f} s" for delay_s in percentiles_s),
        *(f"{rate:.0%}" for rate in waits.hit_rates.values()),
    ]
