"""Reads an engine's command-line flags without the engine's own parser.

That parser may be slow to import, or be installed only under another interpreter. These helpers
are not about the options of the `fma` command.
"""

from collections.abc import Sequence
from itertools import pairwise


def flag_name(argument: str) -> str:
    """Return `--max-len` for `--max_len=8`, and an empty string for anything but a long flag."""
    if not argument.startswith("--"):
        return ""
    return argument.partition("=")[0].replace("_", "-")


def flag_value(args: Sequence[str], name: str, short: str | None = None) -> str | None:
    """Return the last value given for the flag `name` or its `short` form, or None if it is absent.

    The value follows an equals sign, or else is the next argument.
    """
    value = None
    for argument, following in pairwise([*args, ""]):
        written, equals, attached = argument.partition("=")
        if flag_name(argument) == name or written == short:
            value = attached if equals else following
    return value


def without_flag(args: Sequence[str], name: str) -> list[str]:
    """Return `args` without the flag `name` and its value."""
    return [
        word
        for previous, word in pairwise(["", *args])
        if previous != name and flag_name(word) != name
    ]
