"""Splitting `args` into words, as people paste them from a shell or a manifest.

The rules are a shell's, for quotes, comments and continued lines. Unlike a shell's, they keep JSON
whole without quotes around it. Nothing is ever run.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from fma_ray.config.variables import REFERENCE, Variables

# YAML folds a continued line into the next, which leaves its backslash before a space.
_GAP = re.compile(r"(?:\s+|#.*|\\(?=\s|$))*")
_WORD_END = re.compile(r"\s|\Z|\\(?=[ \t]*(?:[\r\n]|\Z)|\s+--?[A-Za-z])")
_SHELL_PIECE = re.compile(
    r"""'(?P<single>[^']*)'|"(?P<double>(?:[^"\\]|\\.)*)"|\\(?P<escaped>.)|[^\s'"\\=$]+|[=$]""",
    re.S,
)
_PLAIN_PIECE = re.compile(r"[^\s\\=]+|[\\=]")
_CONTINUATION = re.compile(r"\\[ \t]*\r?\n")
_CUT_SHORT = "If a # follows it, write `args: |`, or YAML takes the rest for a comment"
_FLAG = r"--?[A-Za-z][^\s=]*"
# Any other item of a list is one word, spaces and all.
_SEVERAL_WORDS = re.compile(
    rf"""\s*(vllm\ serve\s
        | \#\s*{_FLAG}
        | {_FLAG}(\s|\Z)
        | {_FLAG}=(['"] | \{{\s*" | [^\s{{]*\s+({_FLAG}|[\#\\])))""",
    re.X,
)


def split(text: str, variables: Variables | None = None, *, quoting: bool = True) -> list[str]:
    """Split a command line. Without `quoting`, quotes and backslashes are ordinary characters.

    A variable's value stays one word, unless the variable stands alone and holds flags or nothing.
    """
    words = []
    for written, word in _words(text, _SHELL_PIECE if quoting else _PLAIN_PIECE):
        if variables is None:
            words.append(word)
            continue
        value = variables.expand_word(word)
        if REFERENCE.fullmatch(written) and re.match(rf"\s*({_FLAG}|\Z)", value):
            words += [variables.note(part, written) for part in split(value)]
        else:
            words.append(value)
    return words


def split_items(items: Sequence[str], variables: Variables) -> list[str]:
    """Split those items of a list that begin with a flag and go on, such as `-tp 2`."""
    words = []
    for item in items:
        if _SEVERAL_WORDS.match(item) or REFERENCE.fullmatch(item):
            words += split(item, variables)
        else:
            words.append(variables.expand_word(item))
    return words


def _words(text: str, pieces: re.Pattern[str]) -> Iterator[tuple[str, str]]:
    """Yield each word as it was written, and without its quotes."""
    # A number stands in for each variable, so that JSON which holds one is still seen as JSON.
    masked = REFERENCE.sub(lambda reference: "1" * len(reference[0]), text)
    at = 0
    while (gap := _GAP.match(text, at)) and (at := gap.end()) < len(text):
        start, word = at, ""
        while not _WORD_END.match(text, at):
            end = _json_end(masked, at) if at == start or text[at - 1] == "=" else None
            if end is None and (reference := REFERENCE.match(text, at)):
                end = reference.end()
            if end is not None:
                word, at = word + text[at:end], end
            elif piece := pieces.match(text, at):
                word, at = word + _unquoted(piece), piece.end()
            else:
                raise ValueError(f"No closing quotation for a {text[at]}. {_CUT_SHORT}")
        yield text[start:at], word


def _json_end(text: str, start: int) -> int | None:
    if text[start] in "{[":
        with suppress(ValueError, RecursionError):
            return json.JSONDecoder().raw_decode(text, start)[1]
    return None


def _unquoted(piece: re.Match[str]) -> str:
    if piece.lastgroup is None:
        return piece[0]
    text = _CONTINUATION.sub(" ", piece[piece.lastgroup])
    return re.sub(r'\\([\\"])', r"\1", text) if piece.lastgroup == "double" else text
