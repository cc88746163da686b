"""`fma simulate`, which estimates delays, or the number of GPUs that a workload needs."""

import gc
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import typer
from rich.progress import Progress

from fma_ray.cli import check_groups, local_plan, local_weights, options
from fma_ray.cli import simulate_options as own
from fma_ray.cli.simulate_assumptions import assumptions_json, assumptions_table, describe_shares
from fma_ray.cli.simulate_report import print_report
from fma_ray.cli.terminal import err, out, print_note, printable
from fma_ray.config import Config, from_arguments
from fma_ray.simulation import study, trace, workload
from fma_ray.simulation.groups import assume_groups
from fma_ray.simulation.hardware import SimulatedHardware
from fma_ray.simulation.launchers import UNLISTED_MODEL
from fma_ray.simulation.simulator import ProgressCallback
from fma_ray.simulation.summary import summarise
from fma_ray.simulation.workload import SimulatedRequest
from fma_ray.units import format_names, plural

_MAX_SYNTHETIC_REQUESTS = 5_000_000
_MAX_MODELS_NAMED = 5
_DEFAULT = SimulatedHardware(gpus=1)


def simulate(
    sources: options.ConfigOrModels,
    trace_file: own.TraceFile = None,
    gpus: options.Gpus = None,
    target_wait: own.TargetWait = None,
    rate: own.Rate = 1,
    span: own.Span = 3600,
    zipf: own.Zipf = 1.1,
    seed: own.Seed = 0,
    gpus_per_node: options.GpusPerNode = _DEFAULT.gpus_per_node,
    gpu_memory: options.GpuMemory = None,
    host_memory: own.HostMemory = None,
    disk_space: own.DiskSpace = None,
    model_size: own.ModelSize = None,
    process_memory: own.ProcessMemory = None,
    residue: own.Residue = None,
    group_count: own.Groups = None,
    switch_time: own.SwitchTime = None,
    switch_overhead: own.SwitchOverhead = _DEFAULT.switch_overhead_s,
    link_speed: own.LinkSpeed = None,
    pin_speed: own.PinSpeed = None,
    disk_speed: own.DiskSpeed = None,
    start_time: own.StartTime = _DEFAULT.start_s,
    profile_fraction: own.ProfileFraction = _DEFAULT.profile_fraction,
    concurrency: own.Concurrency = _DEFAULT.concurrency,
    half_speed_at: own.HalfSpeedAt = _DEFAULT.half_speed_at,
    tokens_per_second: own.TokensPerSecond = _DEFAULT.tokens_per_s,
    pause: own.Pause = True,
    prompt_tokens: own.PromptTokens = _DEFAULT.prompt_tokens,
    prefill_speed: own.PrefillSpeed = _DEFAULT.prefill_tokens_per_s,
    as_json: options.Json = False,
) -> None:
    """Estimate how long requests would wait, or how many GPUs you need.

    It runs a trace, or random requests, through the scheduler on simulated GPUs. Its assumptions
    are printed with the answer, and by default describe vLLM with 8B models on H100s.
    """
    if gpus and target_wait is not None:
        raise typer.BadParameter("Give --gpus or --target-wait, but not both.")
    loaded = from_arguments(sources)
    config = loaded.config
    if trace_file:
        names = {name: target.model for name, target in config.names().items()}
        requests = trace.read(trace_file, names, tokens_per_second)
        unlisted = _note_unlisted_models(config, requests)
    else:
        unlisted = []
        requests = _synthetic_requests(config, rate=rate, span_s=span, zipf=zipf, seed=seed)
    measured_weights = {
        name: size
        for name, model in config.models.items()
        if not model_size and (size := local_weights.weight_bytes(model, loaded.directory))
    }
    if group_count is None:
        groups = check_groups.groups(config, loaded.directory)
    else:
        groups = assume_groups(config.models | dict.fromkeys(unlisted, UNLISTED_MODEL), group_count)
    hardware = SimulatedHardware(
        gpus=gpus or 1,
        gpus_per_node=gpus_per_node,
        gpu_bytes=gpu_memory or _DEFAULT.gpu_bytes,
        host_bytes=host_memory or _DEFAULT.host_bytes,
        disk_bytes=disk_space or _DEFAULT.disk_bytes,
        measured_weights=measured_weights,
        model_bytes=model_size or _DEFAULT.model_bytes,
        process_bytes=process_memory or _DEFAULT.process_bytes,
        residue_bytes=residue or _DEFAULT.residue_bytes,
        groups=groups,
        switch_s=switch_time,
        switch_overhead_s=switch_overhead,
        link_bytes_per_s=link_speed or _DEFAULT.link_bytes_per_s,
        pin_bytes_per_s=pin_speed or _DEFAULT.pin_bytes_per_s,
        disk_bytes_per_s=disk_speed or _DEFAULT.disk_bytes_per_s,
        start_s=start_time,
        profile_fraction=profile_fraction,
        concurrency=concurrency,
        half_speed_at=half_speed_at,
        can_pause=pause,
        prompt_tokens=prompt_tokens,
        tokens_per_s=tokens_per_second,
        prefill_tokens_per_s=prefill_speed,
    )
    if not model_size and any(model.has_auto_share for model in config.models.values()):
        plan = local_plan.make(config, loaded.directory, hardware.launchers(config))
        hardware = replace(hardware, profiles=plan.profiles)
    _run_and_print(config, hardware, requests, target_s=target_wait, as_json=as_json)


def _synthetic_requests(
    config: Config, *, rate: float, span_s: float, zipf: float, seed: int
) -> Sequence[SimulatedRequest]:
    if not config.models:
        raise typer.BadParameter("The config lists no models, so give --trace.")
    if rate * span_s > _MAX_SYNTHETIC_REQUESTS:
        raise typer.BadParameter(
            f"--rate and --span should make at most {_MAX_SYNTHETIC_REQUESTS} requests."
        )
    popularity = workload.zipf_weights(len(config.models), zipf)
    return workload.synthetic(list(config.models), popularity, rate, span_s, seed)


def _note_unlisted_models(config: Config, requests: Sequence[SimulatedRequest]) -> list[str]:
    """Return the models of a trace that the config lacks, and print a note if there are any."""
    unlisted = sorted({request.model for request in requests} - config.models.keys())
    if unlisted:
        names = format_names(unlisted, _MAX_MODELS_NAMED)
        print_note(f"these models are not in the config, so they get default settings: {names}.")
    return unlisted


def _run_and_print(
    config: Config,
    hardware: SimulatedHardware,
    requests: Sequence[SimulatedRequest],
    *,
    target_s: float | None,
    as_json: bool,
) -> None:
    """Simulate `hardware`. Given a target, search for the fewest such GPUs that meet it."""
    if not as_json:  # They come first, so that they also accompany a search that fails.
        out.print(assumptions_table(hardware))
        out.print()
    gc.freeze()  # The garbage collector then skips the modules and the trace.
    with _progress_bar(len(requests)) as progress:
        if target_s is None:
            gpus, result = hardware.gpus, study.simulate(config, hardware, requests, progress)
        else:
            gpus, result = study.fewest_gpus(
                config, hardware, requests, target_s, _print_attempt, progress
            )
    summary = summarise(result, gpus)
    shares = replace(hardware, gpus=gpus).automatic_shares(config)
    if as_json:
        assumptions = assumptions_json(hardware, shares)
        # Unlike pydantic, `json` writes ASCII, which any locale can print.
        print(json.dumps(summary.model_dump() | {"assumptions": assumptions}, indent=2))
        return
    if target_s is not None:
        out.print(f"The fewest GPUs for a p99 delay of {target_s:g} s: {gpus}.\n", style="bold")
    if shares:
        out.print(printable(describe_shares(shares)))
    print_report(summary, result)


@contextmanager
def _progress_bar(requests: int) -> Iterator[ProgressCallback | None]:
    """Show the progress of each simulation on standard error, if that is a terminal."""
    if not err.is_interactive:
        yield None
        return
    with Progress(console=err, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("Simulating", total=requests)
        yield lambda gpus, ended: bar.update(
            task, description=f"Simulating {plural(gpus, 'GPU')}", completed=ended
        )


def _print_attempt(gpus: int, outcome: str) -> None:
    err.print(printable(f"With {plural(gpus, 'GPU')}, {outcome}"), style="dim")
