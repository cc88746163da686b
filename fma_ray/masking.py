"""Finding the secrets in an engine's settings, and hiding them in text that people see."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from urllib.parse import unquote

MASK = "***"
LEAST_LENGTH = 4

_NAME = (
    r"[\w.-]{0,64}(?:(?:secret|passw|passphrase|credential)[\w.-]{0,64}"
    r"|token|keys?|(?<![a-z])(?:pass|pw|pat|auth)|[_.-]pwd|authorization|cookie|signature|dsn)"
)
_SECRET_NAME = re.compile(_NAME, re.I)
# A secret inside a longer value. Each pattern has it as its one group.
_INSIDE = (
    # A URL's password, first as it should be written, and then with an unescaped / or @ before it.
    re.compile(r"""(?:^|://)[^\s/:@"]*:([^\s/"]+)@"""),
    re.compile(r"""(?:^|://)[^\s/:"]*:(?!//|\d+/)((?:(?!://)[^\s"])+)@"""),
    re.compile(r"://([^\s/:@]{16,})@"),  # A token in place of a URL's user.
    # A field of JSON or of a Python dict.
    re.compile(rf'(?<![\w.-]){_NAME}"\s*:\s*"((?:[^"\\]|\\.)+)', re.I),
    re.compile(rf"(?<![\w.-]){_NAME}'\s*:\s*'([^']+)", re.I),
    re.compile(rf"""(?<![\w.-]){_NAME}["']\s*:\s*(\d{{8,}}|\[[^\]]+\])""", re.I),
    # A URL's parameter, or a header.
    re.compile(
        rf"""(?:^|[?&;,\s])(?:{_NAME}|sig)(?:=|: +)["']?(?!bearer\b|basic\b)([^\s&;,"']+)""", re.I
    ),
    re.compile(r"""\b(?:bearer|basic)(?: +|%20)([^\s&;,"']+)""", re.I),
)
# Hiding these wherever they stand would only garble a log.
_TOO_COMMON = re.compile(
    rf".{{0,{LEAST_LENGTH - 1}}}|\d{{0,7}}|true|false|none|null|auto", re.I | re.S
)


def secrets_in(env: Mapping[str, str], args: Sequence[str]) -> set[str]:
    """Return the texts to hide in the output of a process that has these settings."""
    settings = [*env.items(), *_with_flags(args), *(arg.partition("=")[::2] for arg in args)]
    found = {value.strip() for name, value in settings if _is_secret_name(name)}
    found.update(*(_secrets_inside(value) for value in (*env.values(), *args)))
    # Programs print their settings as Python or as JSON, with escapes.
    found |= {spell(secret)[1:-1] for secret in found for spell in (repr, json.dumps)}
    return {secret for secret in found if not _TOO_COMMON.fullmatch(secret)}


def mask(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):  # One may be a part of another.
        text = text.replace(secret, MASK)
    return text


def safe_end(text: str, secrets: Collection[str]) -> int:
    """Return how much of a stream's `text` can be masked now, whatever comes after it."""
    window = max(0, len(text) - max(map(len, secrets), default=0))
    starts = (
        start
        for start in range(window, len(text))
        if any(s.startswith(text[start:]) and s != text[start:] for s in secrets)
    )
    end = next(starts, len(text))
    # The beginning of one secret may be the end of a whole one, which must not be cut in two.
    across = (text.find(s, max(0, end - len(s) + 1), end + len(s) - 1) for s in secrets)
    return min([end, *(start for start in across if start >= 0)])


def mask_value(value: str) -> str:
    """Hide the secrets inside one setting, however short they are."""
    for pattern in _INSIDE:
        value = pattern.sub(_without_group, value)
    return value


def mask_args(args: Sequence[str]) -> list[str]:
    return [MASK if _is_secret_name(flag) else _mask_arg(arg) for flag, arg in _with_flags(args)]


def _with_flags(args: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each word after the flag whose value it is. That is empty for a flag itself."""
    flag = ""
    for arg in args:
        if arg.startswith("--") or re.fullmatch(r"-[A-Za-z]{1,3}\d?", arg):
            flag = "" if "=" in arg else arg
            yield "", arg
        else:
            yield flag, arg


def _is_secret_name(name: str) -> bool:
    return any(_SECRET_NAME.fullmatch(part) for part in (name, name.rpartition(".")[2]))


def _mask_arg(arg: str) -> str:
    flag, has_value, _ = arg.partition("=")
    is_secret = has_value and flag.startswith("--") and _is_secret_name(flag)
    return f"{flag}={MASK}" if is_secret else mask_value(arg)


def _without_group(match: re.Match[str]) -> str:
    start, end = (place - match.start() for place in match.span(1))
    return match[0][:start] + MASK + match[0][end:]


def _secrets_inside(value: str) -> Iterator[str]:
    for pattern in _INSIDE:
        for match in pattern.finditer(value):
            yield from (match[1], unquote(match[1]))
            yield from re.findall(r"""["']([^"',]+)["']""", match[1])  # The items of a list.
            with suppress(ValueError):
                yield json.loads(f'"{match[1]}"')
            if _TOO_COMMON.fullmatch(match[1]):  # It is still hidden where its setting is printed.
                yield match[0].removeprefix("://").removesuffix("@")
