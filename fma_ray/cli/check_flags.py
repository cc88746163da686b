"""Has the engines that are installed here parse each model's `args`, for `fma check`."""

import asyncio
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from fma_ray import devices
from fma_ray.cli.terminal import print_note
from fma_ray.config import Config, ModelConfig
from fma_ray.launcher import node
from fma_ray.launcher.model_checks import run_checks
from fma_ray.launcher.runtime import RuntimeResolver
from fma_ray.launcher.zygote_pool import ZygotePool
from fma_ray.protocol.launcher import ModelCheck, ModelCheckResult
from fma_ray.protocol.shares import Device


def refused_flags(
    config: Config, directory: Path, local_gpus: Sequence[Device], *, for_this_machine: bool
) -> list[str]:
    """Return an error for each model whose engine refuses its flags.

    On other machines, `engine: auto` may choose a different engine, so such models are checked
    only `for_this_machine`.
    """
    models = {
        name: model
        for name, model in config.models.items()
        if model.args and model.has_built_in_engine and (for_this_machine or model.engine != "auto")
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
    if errors and not local_gpus and any(model.engine == "auto" for model in models.values()):
        errors.append(
            "The flags were checked for this machine, which has no GPU in use. If the config is "
            "for GPU machines, pass --gpus."
        )
    return errors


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
            return await run_checks(
                checks, lambda model: runtimes.for_model(model, device), zygotes
            )
        finally:
            await zygotes.close()
