"""Checks the local paths that a config names, for `fma check` and `fma doctor`."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from fma_ray.config import Config
from fma_ray.launcher.runtime import resolve_python
from fma_ray.model_files import hub, locations, validation


def missing_paths(config: Config, directory: Path) -> Iterator[str]:
    """Yield a warning for each model directory or interpreter that this machine lacks.

    These are not errors, because the config may be meant for other machines.
    """
    for name, model in config.models.items():
        path = locations.expand_path(model.model, directory)
        if hub.is_path(model.model) and not locations.exists(path):
            yield f"models.{name}: there is no directory {path} on this machine."
    for name, settings in config.engines:
        if settings.python and not shutil.which(resolve_python(settings.python, directory)):
            yield f"engines.{name}.python: {settings.python} is not a program on this machine."


def unusable_paths(config: Config, directory: Path) -> Iterator[str]:
    """Yield an error for each model whose path exists here, but holds no model."""
    for name, model in config.models.items():
        if model.has_built_in_engine:
            path = locations.expand_path(model.model, directory)
            if problem := validation.why_not_a_model(path, model.args):
                yield f"models.{name}: {problem}"
