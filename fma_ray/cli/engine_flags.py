"""For `fma check`: asking the engines that are installed here whether they take their flags."""

import asyncio
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from fma_ray.config import Config, ModelConfig
from fma_ray.launcher import node
from fma_ray.launcher.checks import run_checks
from fma_ray.launcher.runtime import RuntimeResolver
from fma_ray.launcher.zygote_pool import ZygotePool
from fma_ray.protocol.launcher import ModelCheck, ModelCheckResult
from fma_ray.protocol.shares import Device


def ask_engines(
    config: Config, models: Mapping[str, ModelConfig], directory: Path, device: Device
) -> dict[str, ModelCheckResult]:
    """Each engine runs under the interpreter that a launcher with `device` would give it."""
    recipes = RuntimeResolver(
        config.engines, [device], node.describe([device]), os.environ, directory
    )
    checks = {
        name: ModelCheck(config=model, flags=True, hub=False) for name, model in models.items()
    }

    async def ask(logs: Path) -> dict[str, ModelCheckResult]:
        zygotes = ZygotePool(logs / "check")
        try:
            return await run_checks(checks, lambda m: recipes.for_model(m, device), zygotes)
        finally:
            await zygotes.close()

    with tempfile.TemporaryDirectory() as logs:
        return asyncio.run(ask(Path(logs)))
