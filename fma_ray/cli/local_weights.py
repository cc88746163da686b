"""Reads what this machine knows of a config's models. Nothing is downloaded."""

import os
from pathlib import Path

from fma_ray.config import Config, ModelConfig
from fma_ray.engines.driver import EngineDriver
from fma_ray.engines.vllm import installation
from fma_ray.launcher.runtime import choose_driver
from fma_ray.model_files import locations


def drivers(config: Config, *, on_gpus: bool) -> dict[str, EngineDriver]:
    """Return the driver that each model would get with this machine's installation."""
    vllm_version = installation.installed_version()
    return {
        name: choose_driver(model, config.engines, vllm_version, gpu=on_gpus)
        for name, model in config.models.items()
    }


def weight_bytes(model: ModelConfig, directory: Path) -> int:
    """Return the size of the loaded weights, or 0 if their files are not on this machine."""
    path = locations.find_model(model.model, model.args, directory, os.environ | model.env)
    return model.driver.weight_bytes(path, model.args) if path else 0
