"""Finds mistakes in a model's `args` that vLLM would accept, or would report only as it starts.

The checks apply to a config that a user gives. A stored config skips them, so that a new check
cannot make it unreadable. The torch engine takes a subset of vLLM's flags, so they apply to it too.
"""

import json
import re
from collections.abc import Sequence

from fma_ray.config.variables import quoted
from fma_ray.engines.vllm import flags

# The values of `engine` that take vLLM's flags. A custom engine checks its own arguments.
ENGINES = ("auto", "vllm", "torch")
# Word processors and web pages put these in place of hyphens and straight quotes.
TYPOGRAPHIC_DASH = re.compile(r"-?[\u2010-\u2015\u2212]+-?[A-Za-z]")
CURLY_QUOTES = "\u2018\u2019\u201c\u201d\u201e"
_BOOLEAN_WORDS = {"true", "false", "yes", "no", "on", "off", "0", "1"}
_MEMORY_FLAGS = {flags.MEMORY_FLAG, flags.CACHE_SIZE_FLAG, "--num-gpu-blocks-override"}


def sets_memory(args: Sequence[str]) -> bool:
    """Return whether the flags say how much memory the engine takes, or how large its cache is."""
    return any(flags.is_given(args, flag) for flag in _MEMORY_FLAGS)


def check(args: Sequence[str]) -> None:
    """Raise ValueError for a stray word, a bad or missing value, or a flag that is not allowed."""
    for word in args:
        if TYPOGRAPHIC_DASH.match(word):
            raise ValueError(f"{quoted(word)} begins with a typographic dash. Type plain hyphens")
    leading_words, given_flags = flags.parse(args)
    if leading_words:
        raise ValueError(
            f"{quoted(leading_words[0])} is not a flag. Write only flags here, such as "
            "--max-model-len 8192, and put the model in `model`"
        )
    for flag in given_flags:
        if not re.fullmatch(r"--?\w[\w-]*(\.\S+)?", flag.written):
            raise ValueError(f"{quoted(flag.written)} is not a flag's name. Write --name value")
        if flag.name in flags.OWNED_FLAGS:
            raise ValueError(flags.owned_flags_error([flag.name]))
        if flag.values:
            _check_value(flag, flag.values[0])
        _check_value_count(flag)
    if multi_node_flag := flags.multi_node_flag(given_flags):
        raise ValueError(
            f"cannot hold {multi_node_flag}: the engine would use GPUs that fma-ray does not "
            "count. An engine runs on one node. Leave the flag out, and set `gpu` or `replicas` "
            "for more GPUs"
        )


def _check_value(flag: flags.Flag, value: str) -> None:
    if flag.name == "--chat-template":  # Its value may be any text.
        return
    if value.startswith(tuple(CURLY_QUOTES)) or re.match(rf"[{{\[]\s*[{CURLY_QUOTES}]", value):
        raise ValueError(f"the value of {flag.written} has curly quotes. Type plain ones")
    if variable := re.match(r"\$([A-Z_][A-Z0-9_]+)(/|$)", value):
        raise ValueError(
            f"write ${{{variable[1]}}} for the variable in the value of {flag.written}"
        )
    # A flag with a dot, such as `-cc.mode`, sets one field of a JSON object, to any text.
    if re.match(r"'?\{", value) and "." not in flag.written:
        try:
            json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError(
                f"the value of {flag.written} is not valid JSON. Write it like "
                '{"name": "text", "other": true}'
            ) from None


def _check_value_count(flag: flags.Flag) -> None:
    min_values, max_values = flag.value_counts
    if len(flag.values) < min_values:
        raise ValueError(f"{flag.written} needs a value")
    if len(flag.values) <= max_values:
        return
    stray = flag.values[int(max_values)]
    if flag.name == "--hf-token":  # The word may be a part of the token, so it is not shown.
        raise ValueError(f"a stray word follows the value of {flag.written}. Take it out")
    if max_values:
        advice = "takes one value. Quote a value that has spaces, or take the word out"
    elif stray.lower() in _BOOLEAN_WORDS:
        advice = "takes no value. Write it alone to turn it on, or leave it out"
    else:
        advice = "takes no value. Take the word out"
    raise ValueError(f"{quoted(stray)} is a stray word: {flag.written} {advice}")
