"""Finding the secrets in an engine's settings, and hiding them in text that people see."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from urllib.parse import unquote

MASK = "***"
LEAST_LENGTH = 4

_NAME = (
    r"[\w.-]{0,64}(?:(?:secret|passw|passphrase|credential)[\w.-]{0,64}"
    r"|token|keys?|(?<![a-z])(?:pass|pw|pat|auth)|[_.-]pwd|authorization|cookie|signature|dsn)"
)
_SECRET_NAME = re.compile(_NAME, re.I)
# A secret inside a longer value: a URL's password or lone token, a field of JSON, a parameter, or
# the credential of an Authorization header.
_INSIDE = (
    re.compile(r"(?:^|://)[^\s/:@]*:([^\s/]+)@"),
    re.compile(r"://([^\s/:@]{16,})@"),
    re.compile(rf"""(?<![\w.-]){_NAME}["']\s*:\s*["']([^"']+)""", re.I),
    re.compile(rf"(?:^|[?&;,\s])(?:{_NAME}|sig)=(?!bearer\b|basic\b)([^\s&;,]+)", re.I),
    re.compile(r"""\b(?:bearer|basic)(?: +|%20)([^\s&;,"']+)""", re.I),
)
# Hiding these wherever they stand would only garble a log.
_TOO_COMMON = re.compile(
    rf".{{0,{LEAST_LENGTH - 1}}}|\d{{0,7}}|true|false|none|null|auto", re.I | re.S
)


def secrets_in(env: Mapping[str, str], args: Sequence[str]) -> set[str]:
    """Return the texts to hide in the output of a process that has these settings."""
    flags = [(flag, value) for flag, value in pairwise(args) if flag.startswith("--")]
    flags += [(arg.partition("=")[0], arg.partition("=")[2]) for arg in args]
    found = {
        value.strip()
        for name, value in (*env.items(), *flags)
        if _SECRET_NAME.fullmatch(name) and not value.startswith("--")
    }
    found.update(*(_secrets_inside(value) for value in (*env.values(), *args)))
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
    return [
        MASK if _names_a_secret(flag) and not arg.startswith("--") else _mask_arg(arg)
        for flag, arg in pairwise(["", *args])
    ]


def _names_a_secret(flag: str) -> bool:
    return flag.startswith("--") and bool(_SECRET_NAME.fullmatch(flag))


def _mask_arg(arg: str) -> str:
    flag, has_value, _ = arg.partition("=")
    return f"{flag}={MASK}" if has_value and _names_a_secret(flag) else mask_value(arg)


def _without_group(match: re.Match[str]) -> str:
    start, end = (place - match.start() for place in match.span(1))
    return match[0][:start] + MASK + match[0][end:]


def _secrets_inside(value: str) -> Iterator[str]:
    for pattern in _INSIDE:
        for match in pattern.finditer(value):
            yield from (match[1], unquote(match[1]))
            if _TOO_COMMON.fullmatch(match[1]):  # It is still hidden where its setting is printed.
                yield match[0].removeprefix("://").removesuffix("@")
