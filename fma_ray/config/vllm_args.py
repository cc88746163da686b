"""Mistakes in vLLM's flags that vLLM itself would accept, or would report only as it starts.

These checks are for what a user hands in. A stored record is not put through them, so that a new
one cannot make it unreadable. The torch engine takes a few of the same flags, so they suit it too.
"""

import json
import re
from collections.abc import Sequence

from fma_ray.config.variables import quoted
from fma_ray.engines.vllm import flags

ENGINES = ("auto", "vllm", "torch")  # Any other judges its own arguments.
_DASH = re.compile(r"-?[\u2010-\u2015\u2212]+-?[A-Za-z]")
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d\u201e"
_TRUTH_VALUES = {"true", "false", "yes", "no", "on", "off", "0", "1"}


def check(args: Sequence[str]) -> None:
    """Raise ValueError for a stray word, a missing or damaged value, or a second node."""
    for word in args:
        if _DASH.match(word):
            raise ValueError(f"{quoted(word)} begins with a typographic dash. Type plain hyphens")
    leading, given = flags.parse(args)
    if leading:
        raise ValueError(
            f"{quoted(leading[0])} is not a flag. Write only flags here, such as "
            "--max-model-len 8192, and put the model in `model`"
        )
    for flag in given:
        if not re.fullmatch(r"--?\w[\w-]*(\.\S+)?", flag.written):
            raise ValueError(f"{quoted(flag.written)} is not a flag's name. Write --name value")
        if flag.name in flags.OWNED_FLAGS:
            raise ValueError(flags.why_owned([flag.name]))
        for value in flag.values[:1]:
            _check_value(flag, value)
        _check_count(flag)
    if spreading := flags.spreading(given):
        raise ValueError(
            f"cannot hold {spreading}: the engine would use GPUs that fma-ray does not count. An "
            "engine runs on one node. Leave the flag out, and set `gpu` or `replicas` for more GPUs"
        )


def _check_value(flag: flags.Flag, value: str) -> None:
    if flag.name == "--chat-template":  # Any text.
        return
    if value.startswith(tuple(_CURLY_QUOTES)) or re.match(rf"[{{\[]\s*[{_CURLY_QUOTES}]", value):
        raise ValueError(f"the value of {flag.written} has curly quotes. Type plain ones")
    if variable := re.match(r"\$([A-Z_][A-Z0-9_]+)(/|$)", value):
        raise ValueError(
            f"write ${{{variable[1]}}} for the variable in the value of {flag.written}"
        )
    if re.match(r"'?\{", value) and "." not in flag.written:
        try:
            json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError(
                f"the value of {flag.written} is not valid JSON. Write it like "
                '{"name": "text", "other": true}'
            ) from None


def _check_count(flag: flags.Flag) -> None:
    fewest, most = flag.value_counts
    if len(flag.values) < fewest:
        raise ValueError(f"{flag.written} needs a value")
    if len(flag.values) <= most:
        return
    stray = flag.values[int(most)]
    if flag.name == "--hf-token":
        raise ValueError(f"a stray word follows the value of {flag.written}. Take it out")
    if most:
        advice = "takes one value. Quote a value that has spaces, or take the word out"
    elif stray.lower() in _TRUTH_VALUES:
        advice = "takes no value. Write it alone to turn it on, or leave it out"
    else:
        advice = "takes no value. Take the word out"
    raise ValueError(f"{quoted(stray)} is a stray word: {flag.written} {advice}")
