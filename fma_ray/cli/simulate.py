"""`fma simulate`, which estimates waits, or the number of GPUs that a workload needs."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from fma_ray.cli import options
from fma_ray.cli.simulate_report import print_report
from fma_ray.cli.terminal import err, out, print_note, printable
from fma_ray.config import Config, from_arguments
from fma_ray.simulation import study, trace, workload
from fma_ray.simulation.hardware import SimulatedHardware
from fma_ray.simulation.summary import summarise
from fma_ray.simulation.workload import SimulatedRequest
from fma_ray.units import format_names, plural

_MAX_SYNTHETIC_REQUESTS = 5_000_000
_MAX_MODELS_NAMED = 5

_TraceFile = Annotated[
    Path | None,
    typer.Option(
        "--trace", metavar="CSV", help="A file of requests, with columns time, model and duration."
    ),
]
_TargetWait = Annotated[
    float | None, options.duration("Find the fewest GPUs that keep the p99 wait within this.")
]
_SwitchTime = Annotated[
    float, options.duration("The time to put one model to sleep and wake another.")
]
_StartTime = Annotated[float, options.duration("The time to start an engine (a warm start).")]
_TokensPerSecond = Annotated[
    float,
    typer.Option(min=0.001, max=1e9, help="One response's speed, for a trace with token counts."),
]
_Rate = Annotated[
    float, typer.Option(min=1e-6, max=1e6, help="Without a trace: the requests per second.")
]
_Span = Annotated[float, options.duration("Without a trace: how long requests keep arriving.")]
_Zipf = Annotated[
    float,
    typer.Option(
        min=0,
        max=10,
        help="Without a trace: how much more popular the first models are. 0 is even.",
    ),
]
_Seed = Annotated[int, typer.Option(help="Without a trace: the seed for the random requests.")]


def simulate(
    sources: options.ConfigOrModels,
    trace_file: _TraceFile = None,
    gpus: options.Gpus = None,
    target_wait: _TargetWait = None,
    gpus_per_node: options.GpusPerNode = 8,
    gpu_memory: options.GpuMemory = None,
    switch_time: _SwitchTime = 2,
    start_time: _StartTime = 30,
    tokens_per_second: _TokensPerSecond = 50,
    rate: _Rate = 1,
    span: _Span = 3600,
    zipf: _Zipf = 1.1,
    seed: _Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Estimate how long requests would wait, or how many GPUs you need.

    It runs a trace, or random requests, through the scheduler on simulated GPUs.
    """
    if gpus and target_wait is not None:
        raise typer.BadParameter("Give --gpus or --target-wait, but not both.")
    config = from_arguments(sources).config
    if trace_file:
        requests = trace.read(trace_file, config.names(), tokens_per_second)
        _note_unlisted_models(config, requests)
    else:
        requests = _synthetic_requests(config, rate=rate, span_s=span, zipf=zipf, seed=seed)
    hardware = SimulatedHardware(
        gpus=gpus or 1,
        gpus_per_node=gpus_per_node,
        gpu_bytes=gpu_memory or SimulatedHardware.gpu_bytes,
        switch_s=switch_time,
        start_s=start_time,
    )
    _run_and_print(config, hardware, requests, target_wait_s=target_wait, as_json=as_json)


def _synthetic_requests(
    config: Config, *, rate: float, span_s: float, zipf: float, seed: int
) -> Sequence[SimulatedRequest]:
    if not config.models:
        raise typer.BadParameter("The config lists no models, so give --trace.")
    if not rate * span_s <= _MAX_SYNTHETIC_REQUESTS:  # This form also refuses `--rate nan`.
        raise typer.BadParameter(
            f"--rate and --span should make at most {_MAX_SYNTHETIC_REQUESTS} requests."
        )
    popularity = workload.zipf_weights(len(config.models), zipf)
    return workload.synthetic(list(config.models), popularity, rate, span_s, seed)


def _note_unlisted_models(config: Config, requests: Sequence[SimulatedRequest]) -> None:
    unlisted = sorted({request.model for request in requests} - config.models.keys())
    if unlisted:
        names = format_names(unlisted, _MAX_MODELS_NAMED)
        print_note(f"these models are not in the config, so they get default settings: {names}.")


def _run_and_print(
    config: Config,
    hardware: SimulatedHardware,
    requests: Sequence[SimulatedRequest],
    *,
    target_wait_s: float | None,
    as_json: bool,
) -> None:
    """Simulate `hardware`. Given a target, search for the fewest such GPUs that meet it."""
    if target_wait_s is None:
        gpus = hardware.gpus
        result = study.simulate(config, hardware, requests)
    else:
        gpus, result = study.fewest_gpus(config, hardware, requests, target_wait_s, _print_attempt)
    summary = summarise(result, gpus)
    if as_json:
        # Unlike pydantic, `json` writes ASCII, which any locale can print.
        print(json.dumps(summary.model_dump(), indent=2))
        return
    if target_wait_s is not None:
        out.print(f"The fewest GPUs for a p99 wait of {target_wait_s:g} s: {gpus}.\n", style="bold")
    print_report(summary, result)


def _print_attempt(gpus: int, outcome: str) -> None:
    err.print(printable(f"With {plural(gpus, 'GPU')}, {outcome}"), style="dim")
