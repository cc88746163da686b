"""Expands `${NAME}` and `${NAME:-default}` in a config's strings.

Only the command that reads a config expands them. The server and its stored state hold the results,
so a value that itself contains `${` stays as it is.
"""

import re
from collections.abc import Collection, Mapping
from copy import copy
from typing import Self

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
# This matches the escape `$${`, a whole reference, or else a stray `${`, which is an error. A
# default may hold one more pair of braces, for another variable or a JSON object.
REFERENCE = re.compile(
    rf"\$\$\{{|\$\{{(?P<name>{_NAME})(?::-(?P<default>(?:[^{{}}]|\{{[^{{}}]*\}})*))?\}}|\$\{{"
)
# This matches `$NAME`, which is refused, and its escape `$$NAME`.
_BARE_REFERENCE = re.compile(rf"(?<![\w$])(?P<escape>\$?)\$(?P<bare>{_NAME})(?![\w$])")
_ANY_REFERENCE = re.compile(f"{REFERENCE.pattern}|{_BARE_REFERENCE.pattern}")
# Kubernetes writes `$(NAME)`, Windows `%NAME%`, and LiteLLM `os.environ/NAME`.
_FOREIGN_REFERENCE = re.compile(r"\$\(([A-Z][A-Z0-9_]+)\)|%([A-Z][A-Z0-9_]+)%|os\.environ/(\w+)")
# People who write these are unlikely to mean a variable of the environment.
_ADVICE_BY_NAME = {
    "PORT": "fma-ray fills it in only in a model's command, as in `env PORT=${PORT} my-server`",
    "port": "For the port that fma-ray chooses, write ${PORT}",
    "MODEL_ID": "fma-ray has no macros, so write the model's name",
}
_MAX_QUOTED_LENGTH = 80


def quoted(text: str) -> str:
    """Quote `text` for an error message. It is shortened, and a URL's password is masked."""
    return repr(re.sub(r"://[^/\s]*@", "://***@", text)[:_MAX_QUOTED_LENGTH])


class Variables:
    """Expands the references in one config from `env`.

    A value may be a secret. So it remembers what each result was written as, and `hide_values` puts
    that back into error messages.
    """

    def __init__(self, env: Mapping[str, str], advice_if_unset: str = "Set it") -> None:
        self._env = env
        self._advice_if_unset = advice_if_unset
        self._written_by_result: dict[str, str] = {}
        self._placeholders: Collection[str] = ()

    def keeping(self, placeholders: Collection[str]) -> Self:
        """Return a view of these variables that leaves the references to some names in place.

        Its results are expanded once more, so any other `${` in them is written as `$${`.
        """
        view = copy(self)
        view._placeholders = placeholders
        return view

    def expand(self, text: str) -> str:
        """Replace each reference. Raise ValueError for `$NAME`, which would not be expanded."""
        _refuse_foreign_reference(text)
        result = _ANY_REFERENCE.sub(self._replace_any, text)
        self.remember(result, written=text)
        return result

    def expand_word(self, text: str) -> str:
        """Replace each reference in a word of `args`. The check of the flags handles `$NAME`."""
        _refuse_foreign_reference(text)
        result = REFERENCE.sub(self._replace, text)
        self.remember(result, written=text)
        return result

    def remember(self, result: str, *, written: str) -> None:
        """Make `hide_values` show `written` in place of `result`, if a variable went into it."""
        if result != written and "${" in written:
            self._written_by_result[quoted(result)] = quoted(written)

    def hide_values(self, message: str) -> str:
        """Return `message`, with each expanded value that it quotes as it was written."""
        for result, written in self._written_by_result.items():
            message = message.replace(result, written)
        return message

    def _replace(self, reference: re.Match[str]) -> str:
        if reference[0] == "$${":
            return self._as_text("${")
        name = reference["name"]
        if name is None:
            # llama-swap writes ${env.NAME}.
            if foreign := re.match(rf"env\.({_NAME})\}}", reference.string[reference.end() :]):
                raise ValueError(f"write ${{{foreign[1]}}} for the variable {foreign[1]}")
            raise ValueError(
                "holds a ${ that is not ${NAME} or ${NAME:-default}. For text, write $${"
            )
        if name in self._placeholders:
            return f"${{{name}}}"
        if reference["default"] is not None:
            value = self._as_text(self._env.get(name, ""))
            return value or REFERENCE.sub(self._replace, reference["default"])
        if name not in self._env:
            advice = f"{self._advice_if_unset}, or write ${{{name}:-default}}"
            advice = _ADVICE_BY_NAME.get(name, advice)
            raise ValueError(f"the variable {name} is not set. {advice}")
        return self._as_text(self._env[name])

    def _as_text(self, text: str) -> str:
        return text.replace("${", "$${") if self._placeholders else text

    def _replace_any(self, reference: re.Match[str]) -> str:
        name = reference["bare"]
        if name is None:
            return self._replace(reference)
        if not (name.isupper() or name in self._env):
            return reference[0]  # It is not meant as a variable. It may be part of a password.
        if reference["escape"]:
            return f"${name}"
        raise ValueError(f"write ${{{name}}} for the variable {name}, or $${name} for that text")


def _refuse_foreign_reference(text: str) -> None:
    """Raise ValueError if the whole of `text` names a variable in another tool's syntax."""
    if reference := _FOREIGN_REFERENCE.fullmatch(text):
        name = next(filter(None, reference.groups()))
        raise ValueError(f"write ${{{name}}} for the variable {name}")
