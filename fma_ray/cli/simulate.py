"""`fma simulate`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table
from rich.text import Text

from fma_ray import config
from fma_ray.cli import options, timeline
from fma_ray.cli.terminal import err, out, plain
from fma_ray.simulation import study, workload
from fma_ray.simulation import trace as traces
from fma_ray.simulation.simulator import Hardware
from fma_ray.simulation.summary import Summary, Waits, summarise

_MODELS_SHOWN = 12
_MAX_SYNTHETIC = 5_000_000


def simulate(
    sources: options.Sources,
    trace: Annotated[
        Path | None, typer.Option(metavar="CSV", help="Requests: time, model, duration.")
    ] = None,
    gpus: options.Gpus = None,
    target_wait: Annotated[
        float | None, options.duration("Find the fewest GPUs with this p99 wait.")
    ] = None,
    gpus_per_node: options.GpusPerNode = 8,
    gpu_memory: options.GpuMemory = None,
    switch_time: Annotated[float, options.duration("A sleep and a wake, half each.")] = 2,
    start_time: Annotated[float, options.duration("A warm start.")] = 30,
    tokens_per_second: Annotated[
        float, typer.Option(min=0.001, max=1e9, help="One reply's speed, for token counts.")
    ] = 50,
    rate: Annotated[
        float, typer.Option(min=1e-6, max=1e6, help="Without a trace: requests a second.")
    ] = 1,
    span: Annotated[float, options.duration("Without a trace: for how long.")] = 3600,
    zipf: Annotated[
        float, typer.Option(min=0, max=10, help="Without a trace: how much the first models lead.")
    ] = 1.1,
    seed: Annotated[int, typer.Option(help="Without a trace: picks the requests.")] = 0,
    as_json: options.Json = False,
) -> None:
    """Run a trace, or made-up requests, through the real scheduler on simulated GPUs."""
    if gpus and target_wait is not None:
        raise typer.BadParameter("Give --gpus or --target-wait, but not both.")
    loaded, _ = config.from_arguments(sources)
    if trace:
        requests = traces.read(trace, loaded.names(), tokens_per_second)
    elif not loaded.models:
        raise typer.BadParameter("The config lists no models, so give --trace.")
    elif not rate * span <= _MAX_SYNTHETIC:
        raise typer.BadParameter(
            f"--rate and --span should make at most {_MAX_SYNTHETIC} requests."
        )
    else:
        weights = workload.zipf_weights(len(loaded.models), zipf)
        requests = workload.synthetic(list(loaded.models), weights, rate, span, seed)
    if unlisted := sorted({request.model for request in requests} - loaded.models.keys()):
        names = ", ".join(unlisted[:5]) + f" and {len(unlisted) - 5} more" * (len(unlisted) > 5)
        err.print(plain(f"Note: not in the config, so with the default settings: {names}."))
    hardware = Hardware(
        gpus=(gpus := gpus or 1),
        gpus_per_node=gpus_per_node,
        gpu_bytes=gpu_memory or Hardware.gpu_bytes,
        sleep_s=switch_time / 2,
        wake_s=switch_time / 2,
        start_s=start_time,
    )
    if target_wait is None:
        record = study.simulate(loaded, hardware, requests)
    else:
        gpus, record = study.fewest_gpus(loaded, hardware, requests, target_wait, _tell)
    summary = summarise(record, gpus)
    if as_json:
        return print(json.dumps(summary.model_dump(), indent=2))  # ASCII, whatever the locale.
    if target_wait is not None:
        out.print(f"The fewest GPUs for a p99 wait of {target_wait:g} s: {gpus}.\n", style="bold")
    out.print(_headline(summary), end="\n\n")
    out.print(_table(summary))
    for message, count in record.refusals.most_common(3):
        out.print(plain(f"Refused {count} times: {message}"), style="yellow")
    if record.served:
        out.print(timeline.draw(record, gpus, out.width))
    return None


def _tell(gpus: int, verdict: str) -> None:
    err.print(plain(f"With {gpus} GPU{'s' * (gpus > 1)}, {verdict}"), style="dim")


def _headline(summary: Summary) -> str:
    counts = {
        "switches": summary.switches,
        "of them starts": summary.starts,
        "evictions": summary.evictions,
        "refused": summary.refused,
        "cut off": summary.cut_off,
    }
    on = f"{summary.requests} requests on {summary.gpus} GPU{'s' * (summary.gpus > 1)}"
    return f"Simulated {on}: {', '.join(f'{n} {what}' for what, n in counts.items())}."


def _table(summary: Summary) -> Table:
    table = Table("MODEL", box=None, pad_edge=False)
    for title in ("REQUESTS", "WAIT P50", "P90", "P99", "MAX", "AWAKE", "HOT", "WARM"):
        table.add_column(title, justify="right")
    busiest = sorted(summary.models.items(), key=lambda pair: -pair[1].served)
    table.add_row("(all)", *_cells(summary), style="bold")
    for name, waits in busiest[:_MODELS_SHOWN]:
        table.add_row(Text(plain(name)), *_cells(waits))
    if len(busiest) > _MODELS_SHOWN:
        table.caption = f"--json has the other {len(busiest) - _MODELS_SHOWN} models."
    return table


def _cells(waits: Waits) -> list[str]:
    times = (waits.wait_p50_s, waits.wait_p90_s, waits.wait_p99_s, waits.wait_max_s)
    rates = (f"{rate:.0%}" for rate in waits.hit_rates.values())
    return [str(waits.served), *(f"{seconds:.1f} s" for seconds in times), *rates]
