"""Has the engines that are installed here parse each model's `args`, for `fma check`."""

import asyncio
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from fma_ray import devices
from fma_ray.cli.check_paths import missing_llama_server
from fma_ray.cli.terminal import print_note
from fma_ray.config import Config, ModelConfig
from fma_ray.engines.driver_registry import LLAMA_CPP
from fma_ray.launcher import node
from fma_ray.launcher.model_checks import run_checks
from fma_ray.launcher.runtime import RuntimeResolver, find_program
from fma_ray.launcher.zygote_pool import ZygotePool
from fma_ray.protocol.launcher import ModelCheck, ModelCheckResult
from fma_ray.protocol.shares import Device


def refused_flags(
    config: Config, directory: Path, local_gpus: Sequence[Device], *, for_this_machine: bool
) -> list[str]:
    """Return an error for each model whose engine refuses its flags, or is not installed.

    On other machines, `engine: auto` may choose a different engine, and llama-server may be
    installed. So those two things are errors only `for_this_machine`.
    """
    if missing := missing_llama_server(config, directory):
        if for_this_machine:
            return [missing]
        print_note(missing)
    models = {
        name: model
        for name, model in config.models.items()
        if model.args and _can_check(model, directory, for_this_machine=for_this_machine)
    }
    if not models or sys.platform != "linux":
        return []
    device = local_gpus[0] if local_gpus else devices.cpu_slots(1, "check")[0]
    errors = []
    for name, result in asyncio.run(_ask_engines(config, models, directory, device)).items():
        if not result.engine_ran:
            print_note(f"models.{name}.args was not checked, because its engine does not run here.")
        elif result.problem:
            errors.append(f"models.{name}.args: {result.problem}")
    if errors and not local_gpus and any(map(_depends_on_machine, models.values())):
        errors.append(
            "The flags were checked for this machine, which has no GPU in use. If the config is "
            "for GPU machines, pass --gpus."
        )
    return errors


def _can_check(model: ModelConfig, directory: Path, *, for_this_machine: bool) -> bool:
    if model.driver is LLAMA_CPP:
        return bool(find_program(model, directory, os.environ))
    return model.has_built_in_engine and (for_this_machine or not _depends_on_machine(model))


def _depends_on_machine(model: ModelConfig) -> bool:
    """Return whether its engine is vLLM where that can run, and otherwise torch."""
    return model.engine == "auto" and model.has_built_in_engine


async def _ask_engines(
    config: Config, models: Mapping[str, ModelConfig], directory: Path, device: Device
) -> dict[str, ModelCheckResult]:
    """Run each engine's parser under the interpreter that a launcher with `device` would use."""
    runtimes = RuntimeResolver(
        config.engines, [device], node.describe([device]), os.environ, directory
    )
    checks = {
        name: ModelCheck(config=model, flags=True, hub=False) for name, model in models.items()
    }
    with tempfile.TemporaryDirectory() as log_directory:
        zygotes = ZygotePool(Path(log_directory, "check"))
        try:
            return await run_checks(checks, runtimes.for_any_device, zygotes)
        finally:
            await zygotes.close()
