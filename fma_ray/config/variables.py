"""`${NAME}` in a config's strings.

Only the command that reads a config expands it. The server and its stored records hold the results,
so a value that itself contains `${` stays as it is.
"""

import re
from collections.abc import Mapping

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
# A default may hold one more pair of braces: another variable, or a JSON object.
REFERENCE = re.compile(
    rf"\$\$\{{|\$\{{(?P<name>{_NAME})(?::-(?P<default>(?:[^{{}}]|\{{[^{{}}]*\}})*))?\}}|\$\{{"
)
_BARE = re.compile(rf"(?<![\w$])(?P<escape>\$?)\$(?P<bare>{_NAME})(?![\w$])")
# How Kubernetes, Windows and LiteLLM name a variable. As a whole value, it is meant as one.
_OTHER_SYNTAX = re.compile(r"\$\(([A-Z][A-Z0-9_]+)\)|%([A-Z][A-Z0-9_]+)%|os\.environ/(\w+)")
_EITHER = re.compile(f"{REFERENCE.pattern}|{_BARE.pattern}")


def quoted(text: str) -> str:
    """Return `text` as an error shows it: short, and without a URL's password."""
    return repr(re.sub(r"://[^/\s]*@", "://***@", text)[:80])


def _refuse_other_syntax(text: str) -> None:
    if other := _OTHER_SYNTAX.fullmatch(text):
        name = other[other.lastindex or 0]
        raise ValueError(f"write ${{{name}}} for the variable {name}")


class Variables:
    """Expands references from `env`, and keeps their values out of errors.

    `advice` says what to do about a variable that is not set.
    """

    def __init__(self, env: Mapping[str, str], advice: str = "Set it") -> None:
        self._env, self._advice = env, advice
        self._written: dict[str, str] = {}

    def expand(self, text: str) -> str:
        """Replace each reference. Raise ValueError for `$NAME`, which would stay as it is."""
        _refuse_other_syntax(text)
        return self.note(_EITHER.sub(self._replace_either, text), text)

    def expand_word(self, text: str) -> str:
        """Replace each reference, and leave `$NAME` for the engine's own check."""
        _refuse_other_syntax(text)
        return self.note(REFERENCE.sub(self._replace, text), text)

    def note(self, result: str, written: str) -> str:
        """Return `result`, and have errors show `written` in its place."""
        if result != written and "${" in written:
            self._written[quoted(result)] = quoted(written)
        return result

    def hide_values(self, message: str) -> str:
        for result, written in self._written.items():
            message = message.replace(result, written)
        return message

    def _replace(self, reference: re.Match[str]) -> str:
        name, default = reference["name"], reference["default"]
        if reference[0] == "$${":
            return "${"
        if name is None:
            raise ValueError(
                "holds a ${ that is not ${NAME} or ${NAME:-default}. For text, write $${"
            )
        if default is not None:
            return self._env.get(name) or REFERENCE.sub(self._replace, default)
        if name not in self._env:
            raise ValueError(
                f"the variable {name} is not set. {self._advice}, or write ${{{name}:-default}}"
            )
        return self._env[name]

    def _replace_either(self, reference: re.Match[str]) -> str:
        if (name := reference["bare"]) is None:
            return self._replace(reference)
        if not (name.isupper() or name in self._env):  # Such as a password with a dollar sign.
            return reference[0]
        if reference["escape"]:
            return f"${name}"
        raise ValueError(f"write ${{{name}}} for the variable {name}, or $${name} for that text")
