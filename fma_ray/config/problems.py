"""Turns pydantic's validation errors into messages that name the key and say what is valid."""

from types import UnionType
from typing import Any, NamedTuple, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from fma_ray.config import key_hints
from fma_ray.config.schema import Config
from fma_ray.config.values import CrossKeyError
from fma_ray.config.variables import quoted
from fma_ray.config.yaml_document import KeyPath, dotted
from fma_ray.errors import FmaError

# Pydantic words these errors in terms of Python's types, so they are reworded.
_WORDING_BY_ERROR_TYPE = {
    "bool_parsing": "should be true or false",
    "bool_type": "should be true or false",
    "dict_type": "should be a mapping of `name: value` lines",
    "int_parsing": "should be a whole number",
    "int_type": "should be a whole number",
    "invalid-json-value": "should be a value that JSON can express",
    "string_type": "should be text",
    "string_too_short": "should not be empty",
    "too_short": "should not be empty",
}


class ConfigError(FmaError):
    """A config that cannot be used. The message has a line for each mistake."""

    def __init__(self, message: str) -> None:
        super().__init__("invalid_config", message)
        self.args = (message,)  # For pickle, these must match this constructor.


class ConfigProblem(NamedTuple):
    """One mistake in a config."""

    path: KeyPath
    message: str  # It starts with the key, as in "models.a.gpu: should be ...".


def problems_in(error: ValidationError) -> list[ConfigProblem]:
    """Explain each mistake that pydantic has found."""
    return [
        explain(details)
        for details in error.errors()
        # This error only follows from another one, in a key that a default depends on.
        if details["type"] != "default_factory_not_called"
    ]


def explain(details: ErrorDetails) -> ConfigProblem:
    """Explain one of pydantic's errors."""
    path = tuple(step for step in details["loc"] if step != "[key]")
    error_type = details["type"]
    cause = details.get("ctx", {}).get("error")
    if error_type == "extra_forbidden":
        reason = _explain_unknown_key(path)
    elif error_type == "missing":
        is_model = len(path) == 3 and path[2] == "model"
        reason = "is required, unless there is a command" if is_model else "is required"
    elif error_type == "model_type":
        reason = _explain_wrong_section(path)
    elif details["input"] is None:
        reason = "has no value"
    elif isinstance(cause, CrossKeyError):
        path += cause.path
        reason = str(cause)
    else:
        pydantics_reason = details["msg"].removeprefix("Input ")
        reason = str(cause or _WORDING_BY_ERROR_TYPE.get(error_type, pydantics_reason))
        may_be_secret = not {"env", "args", "command"}.isdisjoint(path[2:])
        if isinstance(details["input"], str) and not may_be_secret:
            reason += f" (found {quoted(details['input'])})"
    return ConfigProblem(path, f"{dotted(path) or 'the file'}: {reason}")


def _explain_unknown_key(path: KeyPath) -> str:
    valid = _valid_keys(path[:-1])
    hint = key_hints.for_unknown_key(path, valid)
    return " ".join(filter(None, ["unknown key.", hint, f"Valid keys: {', '.join(valid)}"]))


def _explain_wrong_section(path: KeyPath) -> str:
    mapping = f"a mapping with the keys {', '.join(_valid_keys(path))}"
    if path[:-1] == ("models",):
        return f"should be a hub name, a directory or {mapping}"
    return f"should be {mapping}"


def _valid_keys(path: KeyPath) -> list[str]:
    """List the keys of the section at `path`, by following the schema's type annotations."""
    section: Any = Config
    for step in path:
        if get_origin(section) is dict:  # The step is a name that the user has chosen.
            _, section = get_args(section)
        else:
            section = section.model_fields[step].annotation
        if get_origin(section) is UnionType:  # The section is optional.
            section = get_args(section)[0]
    assert issubclass(section, BaseModel)
    return list(section.model_fields)
