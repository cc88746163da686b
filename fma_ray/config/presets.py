"""Reads and checks the values of presets, which are the only ones that the schema cannot type.

A preset may hold any field of a request, so each value is typed by how it is written.
"""

import json
import re
from collections.abc import Mapping

from pydantic import JsonValue

from fma_ray.config.values import CrossKeyError

_WHOLE_NUMBER = re.compile(r"[-+]?(0|[1-9][0-9]{0,99})")
_DECIMAL = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_CONSTANTS = {"true": True, "false": False, "null": None}
# One version of YAML reads these as booleans, and another as text. `no` is also a language.
_SWITCH_WORDS = ("yes", "no", "on", "off")
_OTHER_NUMBER = re.compile(r"[-+]?([0-9][0-9_]*|0x[0-9a-f]+|0o[0-7]+|\.inf|\.nan)")

REFUSED_FIELDS = {
    "stream": "cannot have a default, because the client has to know what kind of response it gets",
    "messages": "cannot have a default, because every chat request has its own",
}
# For these fields, quotes are a mistake that an engine may not report. A template takes the text
# "false" for true.
_NEVER_TEXT = frozenset(
    """
    enable_thinking frequency_penalty max_completion_tokens max_output_tokens max_tokens min_p n
    presence_penalty repetition_penalty seed temperature top_k top_p
    """.split()  # noqa: SIM905
)


def parse_unquoted(text: str) -> JsonValue:
    """Return the JSON value of a YAML scalar that has no quotes. Raise ValueError if in doubt."""
    word = text.lower()
    if word in _CONSTANTS:
        return _CONSTANTS[word]
    if _WHOLE_NUMBER.fullmatch(word):
        return int(word)
    if _OTHER_NUMBER.fullmatch(word):
        raise ValueError("should be a plain number such as 1000, or text in quotes")
    if word in _SWITCH_WORDS:
        raise ValueError("should be true or false, or text in quotes")
    return float(word) if _DECIMAL.fullmatch(word) else text


def check(defaults: Mapping[str, JsonValue]) -> None:
    """Raise ValueError if one preset's defaults could not be sent, or would mislead."""
    for field, value in defaults.items():
        if field in REFUSED_FIELDS:
            raise CrossKeyError((field,), REFUSED_FIELDS[field])
        if field == "extra_body":  # vLLM would ignore it, with all that it holds.
            reason = "is only an argument of OpenAI's client. Write its fields beside the others"
            raise CrossKeyError((field,), reason)
        try:
            json.dumps([field, value], allow_nan=False, ensure_ascii=False).encode()
        except ValueError:
            raise CrossKeyError((field,), "holds a value that JSON cannot express") from None
    _check_fields(defaults, ())
    if isinstance(template_options := defaults.get("chat_template_kwargs"), dict):
        _check_fields(template_options, ("chat_template_kwargs",))


def _check_fields(fields: Mapping[str, JsonValue], path: tuple[str, ...]) -> None:
    for field, value in fields.items():
        # YAML takes `{seed:1}` for the key "seed:1", and vLLM would ignore that.
        if not field.isidentifier():
            reason = "is not a field's name. Write it like `max_tokens: 100`, with the space"
            raise CrossKeyError((*path, field), reason)
        if field in _NEVER_TEXT and isinstance(value, str):
            expected = (
                "true or false" if field == "enable_thinking" else "a number such as 1 or 0.5"
            )
            raise CrossKeyError((*path, field), f"should be {expected}, without quotes")
