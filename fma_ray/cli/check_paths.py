"""Checks the local paths and the programs that a config needs, for `fma check` and `fma doctor`."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from fma_ray.config import Config
from fma_ray.engines.driver_registry import LLAMA_CPP
from fma_ray.engines.llama_cpp import installation
from fma_ray.launcher.local_files import why_unusable
from fma_ray.launcher.runtime import find_program, resolve_python
from fma_ray.model_files import hub, locations, validation
from fma_ray.units import format_names

_MAX_NAMED = 6


def missing_paths(config: Config, directory: Path) -> Iterator[str]:
    """Yield a warning for each model's path, program or interpreter that this machine lacks.

    These are not errors, because the config may be meant for other machines.
    """
    for name, model in config.models.items():
        path = locations.expand_path(model.model, directory)
        if model.has_weights and hub.is_path(model.model) and not locations.exists(path):
            noun = "file or directory" if model.command else validation.path_noun(model.model)
            yield f"models.{name}: there is no {noun} {path} on this machine."
        if model.command and not find_program(model, directory, os.environ):
            yield f"models.{name}.command: {model.command[0]} is not a program on this machine."
    for name, settings in config.engines:
        if settings.python and not shutil.which(resolve_python(settings.python, directory)):
            yield f"engines.{name}.python: {settings.python} is not a program on this machine."


def unusable_paths(config: Config, directory: Path) -> Iterator[str]:
    """Yield an error for each model whose path exists here, but holds no model."""
    for name, model in config.models.items():
        if problem := why_unusable(model, locations.expand_path(model.model, directory)):
            yield f"models.{name}: {problem}"


def missing_llama_server(config: Config, directory: Path) -> str | None:
    """Return a message that says how to install llama-server, if a model needs it and lacks it."""
    names = [
        name
        for name, model in config.models.items()
        if model.driver is LLAMA_CPP and not find_program(model, directory, os.environ)
    ]
    listed = format_names(names, _MAX_NAMED)
    return f"{listed} cannot start here: {installation.NOT_INSTALLED}" if names else None
