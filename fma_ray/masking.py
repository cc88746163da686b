"""This module finds the secrets in an engine's settings, and masks them in text that people see.

A value is taken for a secret because of its name, such as HF_TOKEN or --api-key, or because of its
place inside a longer value, such as the password in a URL. There are two ways to use this:

- To mask a process's output, collect the secrets with `secrets_in` and pass them to `mask`.
- To show the settings themselves, as a config's diff does, use `mask_value` and `mask_args`.
"""

import json
import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from urllib.parse import unquote

MASK = "***"
MIN_SECRET_LENGTH = 4

# A name is a secret's if it contains one of the first group of words, or ends with any other one.
_NAME = (
    r"[\w.-]{0,64}(?:(?:secret|passw|passphrase|credential)[\w.-]{0,64}"
    r"|token|keys?|(?<![a-z])(?:pass|pw|pat|auth)|[_.-]pwd|authorization|cookie|signature|dsn)"
)
_SECRET_NAME = re.compile(_NAME, re.I)
# Each of these patterns finds a secret inside a longer value, and has it as its only group.
_EMBEDDED_SECRETS = (
    # A password in a URL.
    re.compile(r"""(?:^|://)[^\s/:@"]*:([^\s/"]+)@"""),
    # The same, where the password or the user has a / or an @ that should have been escaped.
    re.compile(r"""(?:^|://)[^\s/:"]*:(?!//|\d+/)((?:(?!://)[^\s"])+)@"""),
    # A token in place of a URL's user.
    re.compile(r"://([^\s/:@]{16,})@"),
    # A field of JSON or of a Python dict: in double quotes, in single quotes, a number or a list.
    re.compile(rf'(?<![\w.-]){_NAME}"\s*:\s*"((?:[^"\\]|\\.)+)', re.I),
    re.compile(rf"(?<![\w.-]){_NAME}'\s*:\s*'([^']+)", re.I),
    re.compile(rf"""(?<![\w.-]){_NAME}["']\s*:\s*(\d{{8,}}|\[[^\]]+\])""", re.I),
    # A URL's parameter, or an HTTP header.
    re.compile(
        rf"""(?:^|[?&;,\s])(?:{_NAME}|sig)(?:=|: +)["']?(?!bearer\b|basic\b)([^\s&;,"']+)""", re.I
    ),
    # A flag in a command line that is itself one word, as after `sh -c`.
    re.compile(rf"""\s--{_NAME} +["']?([^\s"'-][^\s"']*)""", re.I),
    # The credentials in an Authorization header.
    re.compile(r"""\b(?:bearer|basic)(?: +|%20)([^\s&;,"']+)""", re.I),
)
_QUOTED_LIST_ITEM = re.compile(r"""["']([^"',]+)["']""")
# Masking these values wherever they occur would only make a log unreadable.
_TOO_COMMON_TO_MASK = re.compile(
    rf".{{0,{MIN_SECRET_LENGTH - 1}}}|\d{{0,7}}|true|false|none|null|auto", re.I | re.S
)
_NEEDS_NO_QUOTES = re.compile(r"\*{3}|([\w@%+=:,./-]|\$\{\w+\})+", re.ASCII)
_SHORT_TOKEN_FLAG = "-hft"  # llama.cpp's short form of --hf-token.
_SHORT_FLAG = re.compile(r"-[A-Za-z]{1,3}\d?")  # Such as -q, -tp or -O3.


def secrets_in(env: Mapping[str, str], args: Sequence[str]) -> set[str]:
    """Return the texts to mask in the output of a process that has these variables and flags."""
    named_values = [*env.items(), *_pair_with_flags(args), *map(_split_assignment, args)]
    secrets = {value.strip() for name, value in named_values if _is_secret_name(name)}
    for value in (*env.values(), *args):
        secrets.update(_embedded_secrets(value))
    # Programs print their settings as Python or as JSON, both of which escape some characters.
    secrets |= {quote(secret)[1:-1] for secret in secrets for quote in (repr, json.dumps)}
    return {secret for secret in secrets if not _TOO_COMMON_TO_MASK.fullmatch(secret)}


def mask(text: str, secrets: Iterable[str]) -> str:
    """Replace each of `secrets` in `text` with MASK."""
    # The longest goes first, because one secret may contain another.
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return text


def maskable_length(text: str, secrets: Collection[str]) -> int:
    """Return how much of a stream's `text` can be masked at once, whatever text comes next.

    The rest may be the beginning of a secret, so the caller has to wait for more of the stream.
    """
    cut = _start_of_unfinished_secret(text, secrets)
    # What looks like the beginning of one secret may be the end of a whole one, which must not be
    # cut in two.
    starts_across_cut = (
        text.find(secret, max(0, cut - len(secret) + 1), cut + len(secret) - 1)
        for secret in secrets
    )
    return min((start for start in starts_across_cut if start >= 0), default=cut)


def mask_value(value: str) -> str:
    """Mask the secrets that are embedded in one setting's value, however short they are."""
    for pattern in _EMBEDDED_SECRETS:
        value = pattern.sub(_mask_group, value)
    return value


def mask_args(args: Sequence[str]) -> list[str]:
    """Mask the values of flags that have a secret's name, and the secrets embedded in the rest."""
    return [
        MASK if _is_secret_name(flag) else _mask_arg(arg) for flag, arg in _pair_with_flags(args)
    ]


def mask_command(words: Sequence[str]) -> str:
    """Return a command line as a config would spell it, with its secrets masked."""
    return " ".join(
        word if _NEEDS_NO_QUOTES.fullmatch(word) else shlex.quote(word) for word in mask_args(words)
    )


def _pair_with_flags(args: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield `(flag, arg)` for each flag's value, and `("", arg)` for every other argument."""
    flag = ""
    for arg in args:
        if arg.startswith("--") or _SHORT_FLAG.fullmatch(arg):
            flag = "" if "=" in arg else arg
            yield "", arg
        else:
            yield flag, arg


def _split_assignment(arg: str) -> tuple[str, str]:
    name, _, value = arg.partition("=")
    return name, value


def _is_secret_name(name: str) -> bool:
    # A dotted flag, such as --kv-transfer-config.extra.token, may be too long for the pattern.
    _, _, last_key = name.rpartition(".")
    is_secret = _SECRET_NAME.fullmatch(name) or _SECRET_NAME.fullmatch(last_key)
    return bool(is_secret) or name == _SHORT_TOKEN_FLAG


def _mask_arg(arg: str) -> str:
    flag, equals_sign, _ = arg.partition("=")
    if equals_sign and flag.startswith("--") and _is_secret_name(flag):
        return f"{flag}={MASK}"
    return mask_value(arg)


def _mask_group(match: re.Match[str]) -> str:
    """Return the text of the match, with MASK in place of its group."""
    before = match.string[match.start() : match.start(1)]
    after = match.string[match.end(1) : match.end()]
    return before + MASK + after


def _embedded_secrets(value: str) -> Iterator[str]:
    """Yield each secret inside `value`, in every form in which a program may print it."""
    for pattern in _EMBEDDED_SECRETS:
        for match in pattern.finditer(value):
            secret = match[1]
            yield secret
            yield unquote(secret)
            yield from _QUOTED_LIST_ITEM.findall(secret)
            with suppress(ValueError):
                yield json.loads(f'"{secret}"')
            if _TOO_COMMON_TO_MASK.fullmatch(secret):
                # It cannot be masked alone, but it can be with its surroundings, such as `user:pw`.
                yield match[0].removeprefix("://").removesuffix("@")


def _start_of_unfinished_secret(text: str, secrets: Collection[str]) -> int:
    """Return the first index from which the rest of `text` begins a secret, or else its length."""
    longest = max(map(len, secrets), default=0)
    for start in range(max(0, len(text) - longest), len(text)):
        rest = text[start:]
        if any(secret.startswith(rest) and secret != rest for secret in secrets):
            return start
    return len(text)
