"""From a file to a Config, or to every mistake in it: the line, the key and what is valid."""

import codecs
import difflib
import os
from collections.abc import Sequence
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from fma_ray.config.document import Document, DocumentError, KeyPath, dotted
from fma_ray.config.schema import Config, NestedError
from fma_ray.errors import FmaError

_MAX_BYTES = 4 * 2**20
_SECTIONS = {
    "budgets",
    "launchers",
    "autoscaling",
    "engines",
    "vllm",
    "torch",
    "replicas",
    "env",
    "args",
    "aliases",
    "cors_origins",
}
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


def from_arguments(arguments: Sequence[str]) -> tuple[Config, Path]:
    """Read one config file, or models named in its place. Also say where relative paths start."""
    first = Path(arguments[0])
    exists = os.access(first, os.F_OK)  # Which, unlike Path.exists, never raises.
    is_file = first.suffix in (".yaml", ".yml", ".json") or (exists and not first.is_dir())
    if is_file and first.suffix != ".gguf":
        if len(arguments) > 1:
            raise ConfigError("Give one config file, or the names of models, but not both.")
        return load(first), first.absolute().parent
    return from_data({"models": {name: name for name in arguments}}), Path.cwd()


def from_data(data: object) -> Config:
    try:
        return Config.model_validate(data)
    except ValidationError as error:
        raise ConfigError("\n".join(why for _, why in _problems(error))) from None


def from_text(text: str) -> Config:
    try:
        return from_data(_without_empty_sections(Document.parse(text).data))
    except DocumentError as error:
        raise ConfigError(f"The config {error}.") from None


def load(path: Path) -> Config:
    try:
        document = Document.parse(_read(path))
    except DocumentError as error:
        raise ConfigError(f"{path}:{error.line}: {error}") from None
    try:
        return Config.model_validate(_without_empty_sections(document.data))
    except ValidationError as error:
        problems = sorted((document.line_of(key), why) for key, why in _problems(error))
        raise ConfigError("\n".join(f"{path}:{line}: {why}" for line, why in problems)) from None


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


def _without_empty_sections(data: object) -> object:
    """`budgets:` with all of its lines commented out means the defaults."""
    if not isinstance(data, dict):
        return {} if data is None else data
    return {
        key: _without_empty_sections(value) if isinstance(value, dict) else value
        for key, value in data.items()
        if value is not None or key not in _SECTIONS
    }


def _problems(error: ValidationError) -> list[tuple[KeyPath, str]]:
    # That one only follows from another.
    return [explain(p) for p in error.errors() if p["type"] != "default_factory_not_called"]


def explain(problem: ErrorDetails) -> tuple[KeyPath, str]:
    path = tuple(step for step in problem["loc"] if step != "[key]")
    kind, value = problem["type"], problem["input"]
    cause = problem.get("ctx", {}).get("error")
    if kind == "extra_forbidden":
        valid = _keys_at(path[:-1])
        near = difflib.get_close_matches(str(path[-1]), valid, n=1)
        guess = f" Did you mean {near[0]}?" if near else ""
        why = f"unknown key.{guess} Valid keys: {', '.join(valid)}"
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
        if isinstance(value, str) and "env" not in path[2:]:  # Which may hold a token.
            why += f" (found {value[:80]!r})"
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
