"""For `fma check`: asking the engines that are installed here whether they take their flags."""

import asyncio
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from fma_ray.config import Config, ModelConfig
from fma_ray.devices import Device
from fma_ray.launcher import node
from fma_ray.launcher.checks import run_checks
from fma_ray.launcher.messages import Check, CheckResult
from fma_ray.launcher.recipes import Recipes
from fma_ray.launcher.zygotes import Zygotes


def ask_engines(
    config: Config, models: Mapping[str, ModelConfig], directory: Path, device: Device
) -> dict[str, CheckResult]:
    """Each engine runs under the interpreter that a launcher with `device` would give it."""
    recipes = Recipes(config.engines, [device], node.describe([device]), os.environ, directory)
    checks = {name: Check(config=model, flags=True, hub=False) for name, model in models.items()}

    async def ask(logs: Path) -> dict[str, CheckResult]:
        zygotes = Zygotes(logs / "check")
        try:
            return await run_checks(checks, lambda m: recipes.for_model(m, device), zygotes)
        finally:
            await zygotes.close()

    with tempfile.TemporaryDirectory() as logs:
        return asyncio.run(ask(Path(logs)))
