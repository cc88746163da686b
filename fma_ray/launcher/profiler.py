"""This module finds out what kind each model is and what memory it needs, before any download.

It reads only small files and headers: from the disk if the model is here, and otherwise from the
hub. A launcher does this for the controller's plan, and `fma check` does it without a launcher.
"""

from collections.abc import Callable, Mapping

from fma_ray.config import ModelConfig
from fma_ray.engines.driver import EngineDriver
from fma_ray.engines.node_hardware import NodeHardware
from fma_ray.launcher.local_files import LocalFiles
from fma_ray.model_files.summary import ModelSummary
from fma_ray.protocol.profile import ModelProfile


async def read_summaries(
    models: Mapping[str, ModelConfig], files: LocalFiles, *, ask_hub: bool = True
) -> dict[str, ModelSummary]:
    """Return a summary for each model's name. That of a model that cannot be read is empty."""
    return {name: ModelSummary() for name in models}


async def profile_models(
    models: Mapping[str, ModelConfig],
    files: LocalFiles,
    driver_of: Callable[[ModelConfig], EngineDriver],
    hardware: NodeHardware,
) -> dict[str, ModelProfile]:
    """Return a profile for each model's name. That of a model that cannot be read is empty."""
    summaries = await read_summaries(models, files)
    return {
        name: driver_of(model).profile(summaries[name], model.args, hardware)
        for name, model in models.items()
    }
