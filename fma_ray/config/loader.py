"""Reads a config from a file, the command line, a mapping or Helm's values.

Each public function returns a valid config, or raises one ConfigError that lists every mistake.

An adapter that is given as a model is moved under its base. A repository that is not in the hub's
cache is known to be one only with `ask_hub`, without which nothing here uses the network.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fma_ray.config import names
from fma_ray.config.adapter_lookup import find_adapters
from fma_ray.config.adapter_models import join_bases
from fma_ray.config.model_schema import USER_INPUT
from fma_ray.config.normalize import Normalizer
from fma_ray.config.problems import ConfigError, ConfigProblem, problems_in
from fma_ray.config.schema import Config
from fma_ray.config.variables import Variables
from fma_ray.config.yaml_document import Document, DocumentError, decode, dotted
from fma_ray.model_files import adapter, locations, validation

_MAX_FILE_MIB = 4
MAX_FILE_BYTES = _MAX_FILE_MIB * 2**20
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
_HELM_ADVICE = "Helm's values have no variables. Write the value, set it in a worker group's env"


@dataclass(frozen=True, kw_only=True)
class LoadedConfig:
    """A config that was given on the command line, and where it came from."""

    config: Config
    directory: Path  # Its relative paths start here.
    file: Path | None  # It is None if models were named in place of a file.


class _InvalidConfigError(Exception):
    """The mistakes in a config, before they are given line numbers."""

    def __init__(self, problems: list[ConfigProblem]) -> None:
        super().__init__("\n".join(problem.message for problem in problems))
        self.problems = problems


def read_document(path: Path) -> Document:
    """Read a config file's YAML, without expanding or checking it."""
    try:
        return Document.parse(_read_text(path))
    except DocumentError as error:
        raise ConfigError(f"{path}:{error.line}: {error}") from None


def load(path: Path, *, ask_hub: bool = False, env: Mapping[str, str] = os.environ) -> Config:
    """Read a config file, and expand its variables from `env`."""
    document = read_document(path)
    try:
        directory = path.absolute().parent
        return _normalize_and_validate(document.data, Variables(env), directory, ask_hub)
    except _InvalidConfigError as error:
        located = sorted(
            (document.line_of(problem.path), problem.message) for problem in error.problems
        )
        raise ConfigError("\n".join(f"{path}:{line}: {text}" for line, text in located)) from None


def from_arguments(arguments: Sequence[str], *, ask_hub: bool = False) -> LoadedConfig:
    """Read a command's arguments, which are one config file or the names of models."""
    if not _is_config_file(arguments[0]):
        models = {name.strip(): name for name in arguments}
        config = from_mapping({"models": models}, ask_hub=ask_hub)
        return LoadedConfig(config=config, directory=Path.cwd(), file=None)
    if len(arguments) > 1:
        raise ConfigError("Give one config file, or the names of models, but not both.")
    path = Path(arguments[0])
    config = load(path, ask_hub=ask_hub)
    return LoadedConfig(config=config, directory=path.absolute().parent, file=path.absolute())


def from_mapping(data: Mapping[str, Any], *, ask_hub: bool = False) -> Config:
    """Read a mapping as if it were a file in the working directory."""
    try:
        return _normalize_and_validate(dict(data), Variables(os.environ), Path.cwd(), ask_hub)
    except _InvalidConfigError as error:
        raise ConfigError(str(error)) from None


def from_text(text: str, *, ask_hub: bool = False) -> Config:
    """Read the YAML text of the config in Helm's values.

    It gets no variables, because this runs on Ray's head, whose environment has the server's keys.
    """
    variables = Variables({}, advice_if_unset=_HELM_ADVICE)
    try:
        return _normalize_and_validate(Document.parse(text).data, variables, None, ask_hub)
    except DocumentError as error:
        raise ConfigError(f"The config {error}.") from None
    except _InvalidConfigError as error:
        raise ConfigError(str(error)) from None


def from_data(data: object, *, ask_hub: bool = False) -> Config:
    """Validate a config that another process has already read. Nothing in it is expanded again."""
    try:
        return _with_adapters_joined(Config.model_validate(data, context=USER_INPUT), None, ask_hub)
    except _InvalidConfigError as error:
        raise ConfigError(str(error)) from None
    except ValidationError as error:
        raise ConfigError("\n".join(problem.message for problem in problems_in(error))) from None


def _is_config_file(argument: str) -> bool:
    path = Path(argument)
    if locations.exists(path):
        return not (
            path.is_dir() or validation.is_model_file(path) or path.name == adapter.CONFIG_FILE
        )
    # A misspelt file should be reported as missing, and not be looked up on the hub.
    return path.suffix in _CONFIG_SUFFIXES and "://" not in argument


def _normalize_and_validate(
    data: object, variables: Variables, directory: Path | None, ask_hub: bool
) -> Config:
    normalizer = Normalizer(variables, directory)
    normalized = normalizer.normalize(data)
    problems = [ConfigProblem(path, message) for path, message in normalizer.errors.items()]
    try:
        config = Config.model_validate(normalized, context=USER_INPUT)
    except ValidationError as error:
        # That a key is unknown says more than any problem with its value.
        unknown = [each["loc"] for each in error.errors() if each["type"] == "extra_forbidden"]
        problems = [
            problem
            for problem in problems
            if not any(problem.path[: len(key)] == key for key in unknown)
        ]
        reported = {problem.path for problem in problems}
        problems += [
            ConfigProblem(problem.path, variables.hide_values(problem.message))
            for problem in problems_in(error)
            if problem.path not in reported  # One error for each key is enough.
        ]
    if problems:
        raise _InvalidConfigError(problems)
    return _with_adapters_joined(config, directory, ask_hub)


def _with_adapters_joined(config: Config, directory: Path | None, ask_hub: bool) -> Config:
    adapters = find_adapters(config.models, directory, ask_hub=ask_hub)
    models, problems = join_bases(config.models, adapters, directory)
    # A preset may be for an adapter that has only just joined its model.
    problems = problems or [
        ConfigProblem(path, f"{dotted(path)}: {reason}")
        for path, reason in names.unknown_parents(models)
    ]
    if problems:
        raise _InvalidConfigError(problems)
    return config.model_copy(update={"models": models})


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{path}: over {_MAX_FILE_MIB} MiB, which is too large for a config.")
    return decode(data)
