"""Reads the values of vLLM's flags that decide a model's kind and its memory.

A value that vLLM would refuse raises ValueError here.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from fma_ray.engines.vllm import flags

_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,15})?)([kmgtKMGT]?)")


class ModelOptions:
    """A model's flags, by their full long names. As in vLLM, the last of a name counts."""

    def __init__(self, args: Sequence[str]) -> None:
        self.args = args
        self._flags = flags.parse(args)[1]
        self._values = {flag.name: "".join(flag.values) for flag in self._flags}

    def has(self, *names: str) -> bool:
        return any(name in self._values for name in names)

    def text(self, name: str, default: str = "auto") -> str:
        return self._values.get(name, default)

    def is_on(self, name: str) -> bool:
        """Return whether a switch is given, and not undone by its `--no-` form."""
        forms = (name, name.replace("--", "--no-", 1))
        return [flag.name for flag in self._flags if flag.name in forms][-1:] == [name]

    def size(self, name: str) -> int:
        """Return a number, in which 8k is 8000 and 8K is 8192. It is 0 if vLLM is to choose."""
        value = self.text(name)
        if value.lower() in ("auto", "-1", "none"):
            return 0
        if not (match := _SIZE.fullmatch(value)):
            raise ValueError(f"{name} is not a number")
        number, suffix = match.groups()
        power = "kmgt".index(suffix.lower()) + 1 if suffix else 0
        return int(float(number) * (1024 if suffix.isupper() else 1000) ** power)

    def json(self, name: str) -> dict[str, Any]:
        """Return a flag's JSON object, which may also be given by field, as `--name.field 1`."""
        result: dict[str, Any] = {}
        for flag in self._flags:
            if flag.name == name:
                text = "".join(flag.values)
                # A list may be given as `--name.field+ a,b`.
                value = text.split(",") if flag.written.endswith("+") else _decode(text)
                for field in reversed(flag.written.removesuffix("+").split(".")[1:]):
                    value = {field: value}
                if not isinstance(value, dict):
                    raise ValueError(f"{name} is not a JSON object")
                result = merged(result, value)
        return result


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` with `changes`. An object that both have is merged in turn."""
    result = dict(base)
    for key, value in changes.items():
        are_objects = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if are_objects else value
    return result


def _decode(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
