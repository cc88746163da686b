"""`fma check`, which finds a config's mistakes without starting a server or loading a model."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from fma_ray import devices, masking
from fma_ray.capacity import feasibility
from fma_ray.capacity.policies import capacity_of
from fma_ray.cli import check_groups, local_plan, local_weights, options
from fma_ray.cli.check_adapters import check_adapters
from fma_ray.cli.check_flags import refused_flags
from fma_ray.cli.check_hub import ask_hub
from fma_ray.cli.check_paths import missing_paths, unusable_paths
from fma_ray.cli.check_plan import print_plan
from fma_ray.cli.local_plan import LocalPlan
from fma_ray.cli.terminal import out, print_note, printable
from fma_ray.cli_flags import flag_value
from fma_ray.config import Config, ConfigError, from_arguments
from fma_ray.engines.driver import EngineDriver
from fma_ray.errors import FmaError
from fma_ray.protocol.shares import Device
from fma_ray.scheduling.events import LauncherJoined
from fma_ray.simulation.hardware import SimulatedHardware
from fma_ray.units import format_names, plural

_MAX_NAMED = 6


def check(
    sources: options.ConfigOrModels,
    gpus: options.Gpus = None,
    gpus_per_node: options.GpusPerNode = 8,
    gpu_memory: options.GpuMemory = None,
) -> None:
    """Validate a config, and print the plan: each model's kind and share, and which fit together.

    It uses this machine's GPUs, unless --gpus or --gpu-memory describes others.
    """
    loaded = from_arguments(sources, ask_hub=True)
    config, directory = loaded.config, loaded.directory
    for warning in missing_paths(config, directory):
        print_note(warning)
    described = None
    if gpus or gpu_memory:
        described = SimulatedHardware(
            gpus=gpus or gpus_per_node,
            gpus_per_node=gpus_per_node,
            gpu_bytes=gpu_memory or SimulatedHardware.gpu_bytes,
        )
    local_gpus = [] if described or config.launchers.cpu_devices else _discover_local_gpus()
    hub_findings = ask_hub(config, directory)
    launchers = described.launchers(config) if described else _launchers_of(local_gpus, config)
    plan = local_plan.make(config, directory, launchers)
    drivers = plan.drivers
    adapter_findings = check_adapters(config, directory, drivers)
    for warning in (*hub_findings.warnings, *adapter_findings.warnings):
        print_note(warning)
    errors = [
        *unusable_paths(config, directory),
        *hub_findings.errors,
        *adapter_findings.errors,
        *_models_for_another_engine(config, plan, for_this_machine=not described),
        *_models_that_cannot_fit(config, directory, launchers, plan, are_local=not described),
    ]
    if not errors:  # This check is last, because it is slow: it imports the engines.
        as_started = _with_lora_flags(config, drivers, adapter_findings.lora_ranks)
        errors = refused_flags(as_started, directory, local_gpus, for_this_machine=not described)
    if errors:
        raise ConfigError("\n".join(errors))
    _print_models(config, drivers)
    for line in check_groups.describe(check_groups.compare(config, directory, drivers)):
        out.print(printable(line))
    print_plan(config, plan)


def _with_lora_flags(
    config: Config, drivers: Mapping[str, EngineDriver], lora_ranks: Mapping[str, int]
) -> Config:
    """Return a copy whose `args` have the flags that a launcher adds for the adapters."""
    models = dict(config.models)
    for name, rank in lora_ranks.items():
        args = models[name].args
        if args:  # Our own flags need no check, which is slow.
            all_args = [*drivers[name].lora_args(args, rank), *args]
            models[name] = models[name].model_copy(update={"args": all_args})
    return config.model_copy(update={"models": models})


def _models_for_another_engine(
    config: Config, plan: LocalPlan, *, for_this_machine: bool
) -> Iterator[str]:
    """Yield an error for each model that its engine cannot serve.

    On other machines, `engine: auto` may choose an engine that can.
    """
    for name, model in config.models.items():
        try:
            if for_this_machine or model.engine != "auto":
                plan.drivers[name].check_model(plan.summaries[name])
        except FmaError as error:
            yield f"models.{name}: {error}"


def _discover_local_gpus() -> list[Device]:
    try:
        discovered = devices.discover_gpus()
    except FmaError:
        return []
    for problem in discovered.problems:
        print_note(problem)
    return discovered.gpus


def _launchers_of(local_gpus: Sequence[Device], config: Config) -> list[LauncherJoined]:
    capacities = {gpu.id: capacity_of(gpu, config.budgets) for gpu in local_gpus}
    return feasibility.launchers_of("here", capacities, config.launchers)


def _models_that_cannot_fit(
    config: Config,
    directory: Path,
    launchers: Sequence[LauncherJoined],
    plan: LocalPlan,
    *,
    are_local: bool,
) -> list[str]:
    """Return an error for each model that the GPUs of these launchers cannot hold.

    With no launcher, only what would fit on no machine at all is an error.
    """
    weight_bytes = {
        name: local_weights.weight_bytes(model, directory) for name, model in config.models.items()
    }
    if not launchers:
        return feasibility.on_any_machine(config, weight_bytes)
    errors = feasibility.on_launchers(config, weight_bytes, launchers, plan.shares)
    if errors and are_local:
        errors.append(
            "The models were checked against this machine's GPUs. To describe other GPUs, pass "
            "--gpus and --gpu-memory."
        )
    return errors


def _print_models(config: Config, drivers: Mapping[str, EngineDriver]) -> None:
    out.print(f"The config is valid. It has {plural(len(config.models), 'model')}:")
    for name, model in config.models.items():
        facts = [f"engine {drivers[name].name}"]
        if model.gpu:
            facts.append(str(model.share))
        if revision := flag_value(model.args, "--revision"):
            facts.append(f"revision {revision}")
        if model.drain_timeout is not None:
            facts.append("never paused because it sets drain_timeout")
        if model.aliases:
            facts.append(f"also called {', '.join(model.aliases)}")
        source = masking.mask_command(model.command) or masking.mask_value(model.model)
        out.print(printable(f"  {name}: {source} ({', '.join(facts)})"))
        adapters = [*model.adapters, *model.flag_adapters]
        for noun, names in (("adapter", adapters), ("preset", list(model.presets))):
            if names:
                listed = format_names(names, _MAX_NAMED)
                out.print(printable(f"    {plural(len(names), noun)}: {listed}"))
