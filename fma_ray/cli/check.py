"""`fma check`."""

import os
import sys
from pathlib import Path

from fma_ray import config, devices, masking
from fma_ray.capacity import feasibility
from fma_ray.capacity.policies import capacity_of
from fma_ray.cli import doctor, options
from fma_ray.cli.engine_flags import ask_engines
from fma_ray.cli.hub_names import ask_hub
from fma_ray.cli.terminal import err, out, plain
from fma_ray.cli_flags import flag_value
from fma_ray.config import Config, ConfigError, ModelConfig
from fma_ray.engines.registry import driver_for
from fma_ray.engines.vllm import installation
from fma_ray.errors import FmaError
from fma_ray.launcher.runtime import choose_driver
from fma_ray.model_files import checkpoint
from fma_ray.protocol.shares import Device
from fma_ray.simulation.simulator import Hardware


def check(
    sources: options.Sources,
    gpus: options.Gpus = None,
    gpus_per_node: options.GpusPerNode = 8,
    gpu_memory: options.GpuMemory = None,
) -> None:
    """Validate a config and its engines' flags, and see that its models fit the GPUs."""
    loaded, directory = config.from_arguments(sources)
    for finding in doctor.config_paths(loaded, directory):
        err.print(f"Note: {finding.text}", style="yellow")
    hardware = None
    if gpus or gpu_memory:
        each = gpu_memory or Hardware.gpu_bytes
        hardware = Hardware(gpus=gpus or gpus_per_node, gpus_per_node=gpus_per_node, gpu_bytes=each)
    own = [] if hardware or loaded.launchers.cpu_devices else _own_gpus()
    answers = ask_hub(loaded, directory)
    for text in answers.not_given:
        err.print(plain(f"Note: {text} Check its name, HF_TOKEN and the network."), style="yellow")
    unusable = [*doctor.unusable_paths(loaded, directory), *answers.unservable]
    problems = unusable + _misfits(loaded, directory, hardware, own)
    if problems := problems or _refused_flags(loaded, directory, own, is_here=not hardware):
        raise ConfigError("\n".join(problems))
    count = len(loaded.models)
    out.print(f"OK, {count} model{'s' * (count != 1)}:")
    vllm_version = installation.installed_version()
    for name, model in loaded.models.items():
        driver = choose_driver(model, loaded.engines, vllm_version, gpu=bool(hardware or own))
        facts = [f"engine {driver.name}", *([str(model.share)] if model.gpu else [])]
        revision = flag_value(model.args, "--revision")
        facts += [f"revision {revision}"] if revision else []
        facts += [f"also called {', '.join(model.aliases)}"] if model.aliases else []
        out.print(plain(f"  {name}: {masking.mask_value(model.model)} ({', '.join(facts)})"))


def _own_gpus() -> list[Device]:
    try:
        survey = devices.discover_gpus()
    except FmaError:
        return []
    for problem in survey.problems:
        err.print(f"Note: {problem}", style="yellow")
    return survey.gpus


def _refused_flags(
    loaded: Config, directory: Path, own: list[Device], *, is_here: bool
) -> list[str]:
    """On other machines, `engine: auto` may stand for another engine than it does here."""
    models = {
        name: model
        for name, model in loaded.models.items()
        if model.args and model.engine in ("vllm", "torch", *(["auto"] if is_here else []))
    }
    if not models or sys.platform != "linux":
        return []
    device = own[0] if own else devices.cpu_slots(1, "check")[0]
    results = ask_engines(loaded, models, directory, device)
    problems = []
    for name, result in results.items():
        if not result.engine_ran:
            note = f"Note: models.{name}.args was not checked, since its engine does not run here."
            err.print(plain(note), style="yellow")
        elif result.problem:
            problems.append(f"models.{name}.args: {result.problem}")
    if problems and not own and any(model.engine == "auto" for model in models.values()):
        problems.append("That is with this machine's engines. Describe GPU machines with --gpus.")
    return problems


def _weight_bytes(model: ModelConfig, directory: Path) -> int:
    folder = checkpoint.find(model.model, model.args, directory, os.environ)
    return driver_for(model.engine).weight_bytes(folder, model.args) if folder else 0


def _misfits(
    loaded: Config, directory: Path, hardware: Hardware | None, own: list[Device]
) -> list[str]:
    weights = {name: _weight_bytes(model, directory) for name, model in loaded.models.items()}
    if hardware:
        return feasibility.on_launchers(loaded, weights, hardware.launchers(loaded))
    if not own:
        return feasibility.on_any_machine(loaded, weights)
    cards = {gpu.id: capacity_of(gpu, loaded.budgets) for gpu in own}
    problems = feasibility.on_launchers(
        loaded, weights, feasibility.launchers_of("here", cards, loaded.launchers)
    )
    hint = "That is on this machine's GPUs. Describe others with --gpus and --gpu-memory."
    return problems and [*problems, hint]
