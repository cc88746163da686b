"""Checks a model's `command` for mistakes that would otherwise show only when it is run.

A command is split as `args` are, and never reaches a shell. So a pipe or a redirection would become
an argument of the server, which would then fail for no clear reason, or not at all.
"""

import re
from collections.abc import Sequence

from fma_ray.cli_flags import flag_value
from fma_ray.config.variables import quoted
from fma_ray.config.vllm_args import CURLY_QUOTES, TYPOGRAPHIC_DASH
from fma_ray.engines.command.port import HOST
from fma_ray.engines.command.settings import DEFAULT_HEALTH, NO_HEALTH, PORT, uses

_NO_SHELL = "but the command does not run in a shell"
# Only a whole word counts. A `|` or a `<` inside one may be in a pattern or in a special token.
_OPERATOR = re.compile(r"\|[|&]?|&&?|;|<+|[\d&]?>>?([\w&$~./]\S*)?")
_SUBSTITUTION = re.compile(r"(--?[\w-]+=)?(\$\(|`)")
_BARE_VARIABLE = re.compile(r"(?:--?[\w-]+=)?\$([A-Z_][A-Z0-9_]+)(/|$)")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=")
_SHELL_BUILT_INS = ("cd", "exec", "export", "source", ".")


def check(words: Sequence[str]) -> None:
    """Raise ValueError if the words of a command hold a shell's syntax, or name no program."""
    program = words[0]
    if assignment := _ASSIGNMENT.match(program):
        name = assignment[1]
        advice = f"Write `env: {{{name}: VALUE}}`"
        if uses(PORT, [program]):
            advice = "Put the program `env` before it"
        raise ValueError(f"begins by setting {name}, {_NO_SHELL}. {advice}")
    if program in _SHELL_BUILT_INS:
        raise ValueError(f"begins with `{program}`, {_NO_SHELL}. Begin with the server's program")
    if re.search(r"\s--?[A-Za-z]", program):
        raise ValueError("has flags in its first word. Write a string, or a list of single words")
    if not program or program.startswith("-"):
        raise ValueError("should begin with the server's program")
    check_arguments(words)


def check_arguments(words: Sequence[str]) -> None:
    """Raise ValueError if the words that a server is to get hold a shell's syntax."""
    for word in words:
        if _OPERATOR.fullmatch(word) or _SUBSTITUTION.match(word):
            raise ValueError(
                f"holds {quoted(word)}, {_NO_SHELL}. The server's output goes to `fma logs`. For "
                "anything more, run a script of your own"
            )
        if TYPOGRAPHIC_DASH.match(word):
            raise ValueError(f"{quoted(word)} begins with a typographic dash. Type plain hyphens")
        if word.startswith(tuple(CURLY_QUOTES)):
            raise ValueError(f"{quoted(word)} begins with a curly quote. Type plain ones")
        if variable := _BARE_VARIABLE.match(word):
            raise ValueError(f"write ${{{variable[1]}}} for the variable {variable[1]}")


def why_not_listening(words: Sequence[str]) -> str | None:
    """Return what keeps a server that is given these words from listening where it should."""
    if not uses(PORT, words):
        return "should hold ${PORT}. fma-ray chooses the port, so write a flag like --port ${PORT}"
    # A server in a container has to listen on all interfaces, and its port is mapped to loopback.
    if flag_value(words, "--host") in ("0.0.0.0", "::") and not any(HOST in word for word in words):
        return (
            "would listen on all interfaces, where anyone could reach it without going through "
            f"fma-ray. Write --host {HOST}"
        )
    return None


def check_health(health: str) -> str:
    if health != NO_HEALTH and not re.fullmatch(r"/[!-~]*", health):
        raise ValueError(f"should be a path such as {DEFAULT_HEALTH}, or {NO_HEALTH}")
    return health
