"""The keys of a model that has a `command`, and the placeholders in them.

A *template* is a word as it is once a config has been read. `${PORT}` and `${MODEL}` are the only
references left in it, and `$${` stands for the text `${`.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

PORT = "PORT"
MODEL = "MODEL"
PLACEHOLDERS = (PORT, MODEL)
DEFAULT_HEALTH = "/health"
NO_HEALTH = "none"  # The server is healthy once it accepts connections.

_ESCAPE_OR_PLACEHOLDER = re.compile(rf"\$\$\{{|\$\{{({PORT}|{MODEL})\}}")


@dataclass(frozen=True, kw_only=True)
class CommandSettings:
    """What the command engine is to run. It travels to the engine as `EngineSpec.args`."""

    words: Sequence[str]  # Templates: the command, followed by the model's `args`.
    health: str
    model_name: str  # A template for the name that the server expects, or "" for the model's own.

    def to_args(self) -> list[str]:
        return [self.health, self.model_name, *self.words]

    @classmethod
    def from_args(cls, args: Sequence[str]) -> Self:
        health, model_name, *words = args
        return cls(words=words, health=health, model_name=model_name)


def uses(placeholder: str, templates: Iterable[str]) -> bool:
    """Return whether any of the templates has the placeholder with this name."""
    return any(placeholder in _ESCAPE_OR_PLACEHOLDER.findall(template) for template in templates)


def fill(template: str, values: Mapping[str, str]) -> str:
    """Return the text that a template stands for, given a value for each of its placeholders."""
    return _ESCAPE_OR_PLACEHOLDER.sub(
        lambda found: values[found[1]] if found[1] else "${", template
    )
