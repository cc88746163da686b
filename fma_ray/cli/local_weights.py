"""Reads the size of a model's weights from this machine's files. Nothing is downloaded."""

import os
from pathlib import Path

from fma_ray.config import ModelConfig
from fma_ray.engines.driver_registry import driver_for
from fma_ray.model_files import locations


def weight_bytes(model: ModelConfig, directory: Path) -> int:
    """Return the size of the loaded weights, or 0 if their files are not on this machine."""
    path = locations.find_model(model.model, model.args, directory, os.environ)
    return driver_for(model.engine).weight_bytes(path, model.args) if path else 0
