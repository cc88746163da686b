"""From a file to a Config, or to every mistake in it: the line, the key and what is valid."""

import codecs
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from fma_ray.config import hints, sources
from fma_ray.config.schema import USER_INPUT, Config, NestedError
from fma_ray.config.typed import Reader
from fma_ray.config.variables import Variables, quoted
from fma_ray.config.yaml_document import Document, DocumentError, KeyPath, dotted
from fma_ray.errors import FmaError

_MAX_BYTES = 4 * 2**20
_HELM_ADVICE = "Helm's values have no variables. Write the value, set it in a worker group's env"
_WORDING = {
    "bool_parsing": "should be true or false",
    "bool_type": "should be true or false",
    "dict_type": "should be a mapping of `name: value` lines",
    "int_parsing": "should be a whole number",
    "int_type": "should be a whole number",
    "string_type": "should be text",
    "string_too_short": "should not be empty",
    "too_short": "should not be empty",
}


class ConfigError(FmaError):
    def __init__(self, message: str) -> None:
        super().__init__("invalid_config", message)
        self.args = (message,)


class _InvalidError(Exception):
    def __init__(self, problems: list[tuple[KeyPath, str]]) -> None:
        super().__init__("\n".join(why for _, why in problems))
        self.problems = problems


def from_arguments(arguments: Sequence[str]) -> tuple[Config, Path]:
    """Read one config file, or models named in its place. Also say where relative paths start."""
    if not (path := file_among(arguments)):
        return from_mapping({"models": {name.strip(): name for name in arguments}}), Path.cwd()
    if len(arguments) > 1:
        raise ConfigError("Give one config file, or the names of models, but not both.")
    return load(Path(arguments[0])), path.parent


def file_among(arguments: Sequence[str]) -> Path | None:
    """Return the config file's absolute path, unless the arguments are the names of models."""
    first = Path(arguments[0])
    if os.access(first, os.F_OK):  # Which, unlike Path.exists, never raises.
        is_config = not (first.is_dir() or sources.is_model_file(first))
    else:
        is_config = first.suffix in (".yaml", ".yml", ".json") and "://" not in arguments[0]
    return first.absolute() if is_config else None


def from_data(data: object) -> Config:
    """Validate a config that another process has read and sent. Nothing in it is expanded."""
    try:
        return Config.model_validate(data, context=USER_INPUT)
    except ValidationError as error:
        raise ConfigError("\n".join(why for _, why in _problems(error))) from None


def from_mapping(data: Mapping[str, Any]) -> Config:
    """Read a mapping as if it were a file in the working folder."""
    try:
        return _from_typed(dict(data), Variables(os.environ), Path.cwd())
    except _InvalidError as error:
        raise ConfigError(str(error)) from None


def from_text(text: str) -> Config:
    """Read the config in Helm's values.

    No variable is set for it: this process is Ray's head, whose variables are the server's keys.
    """
    try:
        return _from_typed(Document.parse(text).data, Variables({}, _HELM_ADVICE), None)
    except DocumentError as error:
        raise ConfigError(f"The config {error}.") from None
    except _InvalidError as error:
        raise ConfigError(str(error)) from None


def load(path: Path) -> Config:
    """Read a config file, with this process's variables."""
    try:
        document = Document.parse(_read(path))
    except DocumentError as error:
        raise ConfigError(f"{path}:{error.line}: {error}") from None
    try:
        return _from_typed(document.data, Variables(os.environ), path.absolute().parent)
    except _InvalidError as error:
        problems = sorted((document.line_of(key), why) for key, why in error.problems)
        raise ConfigError("\n".join(f"{path}:{line}: {why}" for line, why in problems)) from None


def _from_typed(data: object, variables: Variables, directory: Path | None) -> Config:
    reader = Reader(variables, directory)
    plain, problems = reader.read(data), list(reader.problems.items())
    try:
        config = Config.model_validate(plain, context=USER_INPUT)
    except ValidationError as error:
        found = ((key, why) for key, why in _problems(error) if key not in reader.problems)
        problems += [(key, variables.hide_values(why)) for key, why in found]
    if problems:
        raise _InvalidError(problems)
    return config


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}.") from None
    if len(data) > _MAX_BYTES:
        raise ConfigError(f"{path}: over {_MAX_BYTES >> 20} MiB, which is too large for a config.")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DocumentError(line, "not UTF-8 text; save the file as UTF-8") from None


def _problems(error: ValidationError) -> list[tuple[KeyPath, str]]:
    # That one only follows from another.
    return [explain(p) for p in error.errors() if p["type"] != "default_factory_not_called"]


def explain(problem: ErrorDetails) -> tuple[KeyPath, str]:
    path = tuple(step for step in problem["loc"] if step != "[key]")
    kind, value = problem["type"], problem["input"]
    cause = problem.get("ctx", {}).get("error")
    if kind == "extra_forbidden":
        valid = _keys_at(path[:-1])
        hint = hints.for_unknown_key(path, valid)
        why = " ".join(filter(None, ["unknown key.", hint, f"Valid keys: {', '.join(valid)}"]))
    elif kind == "missing":
        why = "is required"
    elif value is None and kind != "model_type":
        why = "has no value"
    elif isinstance(cause, NestedError):
        path, why = path + cause.path, str(cause)
    elif kind == "model_type":
        short = "a hub name, a folder or " if path[:-1] == ("models",) else ""
        why = f"should be {short}a mapping with the keys {', '.join(_keys_at(path))}"
    else:
        why = str(cause or _WORDING.get(kind) or problem["msg"].removeprefix("Input "))
        if isinstance(value, str) and not {"env", "args"} & set(path[2:]):  # Those may hold tokens.
            why += f" (found {quoted(value)})"
    return path, f"{dotted(path) or 'the file'}: {why}"


def _keys_at(path: KeyPath) -> list[str]:
    section: Any = Config
    for step in path:
        is_mapping = get_origin(section) is dict
        section = get_args(section)[1] if is_mapping else section.model_fields[step].annotation
        if get_origin(section) is UnionType:  # A section that may be absent.
            section = get_args(section)[0]
    assert issubclass(section, BaseModel)
    return list(section.model_fields)
