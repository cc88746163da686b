"""Reads the manual's pages: their code blocks, links, headings and shell sessions."""

import re
import shlex
from dataclasses import dataclass
from functools import cache

from markdown_it import MarkdownIt

from testkit.processes import ROOT

README = ROOT / "README.md"
DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [README, ROOT / "CHANGELOG.md", *DOCS]


@dataclass(frozen=True, kw_only=True)
class Example:
    """A command of a `console` block, with the output that the page shows for it."""

    command: str
    output: str


@cache
def tokens(page):
    """Return the page's Markdown tokens, with the inline ones flattened into the list."""
    parsed = MarkdownIt().enable("table").parse((ROOT / page).read_text())
    return [token for outer in parsed for token in (outer, *(outer.children or ()))]


def code_blocks(page, language):
    return [t.content for t in tokens(page) if t.type == "fence" and t.info == language]


def code_spans(page):
    return [token.content for token in tokens(page) if token.type == "code_inline"]


def examples_in(console_block):
    """Split a `console` block at its `$` prompts. A command goes on after a line's backslash."""
    parts = re.findall(r"(?m)^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", console_block)
    return [Example(command=command, output=output) for command, output in parts]


def examples(page):
    return [example for block in code_blocks(page, "console") for example in examples_in(block)]


def scripts(page):
    """Return the shell text that the page asks its reader to paste."""
    return code_blocks(page, "sh") + [example.command for example in examples(page)]


def uses_of(program, page):
    """Yield the arguments of each use of `program`, and whether that use is meant to be pasted.

    A use in a sentence is not: it may leave arguments out, or put optional ones in brackets.
    """
    call = re.compile(rf"\s*(?:\w+=\S*\s+)*(?:\S*/bin/)?{program}\s+(\S.*)")
    for is_pasted, texts in ((True, scripts(page)), (False, code_spans(page))):
        for text in texts:
            without_comments = re.sub(r"\\\n|(^|\s)#.*", " ", text)
            for command in re.split(r"[\n|;&]", without_comments):
                if found := call.match(command):
                    arguments = found[1] if is_pasted else re.sub(r"[][]", "", found[1])
                    yield shlex.split(arguments), is_pasted


def links(page):
    for token in tokens(page):
        yield from filter(None, map(token.attrGet, ("href", "src")))
        if token.type.startswith("html"):
            yield from re.findall(r'(?:href|src|srcset)="([^"]*)"', token.content)


def anchors(page):
    """Return the anchors that GitHub gives the page's headings."""
    found = tokens(page)
    titles = (found[i + 1].content for i, t in enumerate(found) if t.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
