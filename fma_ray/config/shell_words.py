"""Splits a model's `args` or `command` into words, as people paste them from a shell or a manifest.

Quotes, comments and continued lines work as in a shell. Unlike in a shell or in `shlex`, JSON stays
one word without quotes around it. Nothing is ever run.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from fma_ray.config.variables import REFERENCE, Variables

# Between words come spaces, comments, and the backslashes of continued lines. YAML may fold such a
# line into the next one, so the backslash can be followed by a space instead of a line break.
_GAP = re.compile(r"(?:\s+|#.*|\\(?=\s|$))*")
_WORD_END = re.compile(r"\s|\Z|\\(?=[ \t]*(?:[\r\n]|\Z)|\s+--?[A-Za-z])")
# A word is made of pieces. `=` and `$` end a piece, because JSON or a variable may begin there.
_PIECE_WITH_QUOTING = re.compile(
    r"""'(?P<single>[^']*)'|"(?P<double>(?:[^"\\]|\\.)*)"|\\(?P<escaped>.)|[^\s'"\\=$]+|[=$]""",
    re.DOTALL,
)
_PIECE_WITHOUT_QUOTING = re.compile(r"[^\s\\=]+|[\\=]")
_LINE_CONTINUATION = re.compile(r"\\[ \t]*\r?\n")
_FLAG = r"--?[A-Za-z][^\s=]*"
_FLAGS_OR_NOTHING = re.compile(rf"\s*({_FLAG}|\Z)")
# The items of a list that are split. Any other item is one word, even if it has spaces.
_ITEM_TO_SPLIT = re.compile(
    rf"""\s*(vllm\ serve\s    # A whole command.
        | \#\s*{_FLAG}        # A flag that is commented out.
        | {_FLAG}(\s|\Z)      # A flag, perhaps with more after a space.
        # A flag whose value is quoted, is JSON, or is followed by a flag, comment or backslash.
        | {_FLAG}=(['"] | \{{\s*" | [^\s{{]*\s+({_FLAG}|[\#\\])))""",
    re.VERBOSE,
)


def split(text: str, variables: Variables | None = None, *, quoting: bool = True) -> list[str]:
    """Split a command line into words. Without `quoting`, quotes and backslashes are plain text.

    Given `variables`, it expands them. A variable's value stays within one word, unless the
    variable stands alone and holds flags or nothing. Raise ValueError for an unclosed quote.
    """
    words = []
    for written, word in _scan(text, _PIECE_WITH_QUOTING if quoting else _PIECE_WITHOUT_QUOTING):
        if variables is None:
            words.append(word)
            continue
        expanded = variables.expand_word(word)
        if REFERENCE.fullmatch(written) and _FLAGS_OR_NOTHING.match(expanded):
            for inner_word in split(expanded):
                variables.remember(inner_word, written=written)
                words.append(inner_word)
        else:
            words.append(expanded)
    return words


def split_items(items: Sequence[str], variables: Variables) -> list[str]:
    """Turn a list's items into words. An item is split only if it starts with a flag: `-tp 2`."""
    words = []
    for item in items:
        if _ITEM_TO_SPLIT.match(item) or REFERENCE.fullmatch(item):
            words += split(item, variables)
        else:
            words.append(variables.expand_word(item))
    return words


def _scan(text: str, piece_pattern: re.Pattern[str]) -> Iterator[tuple[str, str]]:
    """Yield each word twice: as it was written, and without its quotes."""
    # Digits stand in for each variable, so that JSON which holds one still parses as JSON.
    json_text = REFERENCE.sub(lambda reference: "1" * len(reference[0]), text)
    start = _skip_gap(text, 0)
    while start < len(text):
        word = ""
        position = start
        while not _WORD_END.match(text, position):
            may_start_json = position == start or text[position - 1] == "="
            json_end = _json_end(json_text, position) if may_start_json else None
            if json_end is not None:
                word += text[position:json_end]
                position = json_end
            elif reference := REFERENCE.match(text, position):
                word += reference[0]
                position = reference.end()
            elif piece := piece_pattern.match(text, position):
                word += _unquote(piece)
                position = piece.end()
            else:
                raise ValueError(
                    f"No closing quotation for a {text[position]}. If a # follows it, write "
                    "`args: |` or `command: |`, or YAML takes the rest for a comment"
                )
        yield text[start:position], word
        start = _skip_gap(text, position)


def _skip_gap(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    assert gap is not None  # The pattern also matches nothing.
    return gap.end()


def _json_end(text: str, start: int) -> int | None:
    """Return where the JSON object or array at `start` ends, or None if there is none."""
    if text[start] in "{[":
        with suppress(ValueError, RecursionError):
            _, end = json.JSONDecoder().raw_decode(text, start)
            return end
    return None


def _unquote(piece: re.Match[str]) -> str:
    if piece.lastgroup is None:
        return piece[0]
    text = _LINE_CONTINUATION.sub(" ", piece[piece.lastgroup])
    return re.sub(r'\\([\\"])', r"\1", text) if piece.lastgroup == "double" else text
