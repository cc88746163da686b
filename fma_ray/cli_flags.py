"""Reading an engine's command-line flags without its parser."""

from collections.abc import Sequence


def flag_name(argument: str) -> str:
    """Return `--max-len` for `--max_len=8`, and nothing for what is not a long flag."""
    return argument.partition("=")[0].replace("_", "-") if argument.startswith("--") else ""


def flag_value(args: Sequence[str], name: str, short: str | None = None) -> str | None:
    """Return the last value given for the flag `name`, or its `short` form."""
    found = None
    for argument, following in zip(args, [*args[1:], ""], strict=False):
        if flag_name(argument) == name or argument.partition("=")[0] == short:
            found = argument.partition("=")[2] if "=" in argument else following
    return found
