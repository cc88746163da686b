"""Everything that a page refers to exists: links, commands, make targets, modules and paths."""

import os
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from testkit.processes import ROOT
from tests.docs.cli import COMMANDS
from tests.docs.pages import (
    DOCS,
    PAGES,
    README,
    anchors,
    code_blocks,
    code_spans,
    links,
    scripts,
    tokens,
    uses_of,
)

# These look like paths in the repository, and are not.
NOT_PATHS = {"echo.py", "dp/", "dual-pods.llm-d.ai/"}


@cache
def repository_paths():
    """Return every file and directory of the repository, written as `/a/b.py/` and `/a/`."""
    paths = []
    for parent, directories, files in os.walk(ROOT):
        directories[:] = [name for name in directories if name == ".ci" or not name.startswith(".")]
        paths += [f"/{Path(parent, name).relative_to(ROOT)}/" for name in (*directories, *files)]
    return paths


def broken_links(page):
    for link in links(page):
        if "://" in link:
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


def wrong_fma_commands(page):
    for (name, *arguments), is_pasted in uses_of("fma", page):
        if name == "--version":
            continue
        if name == "keys":
            if not arguments:
                continue
            name = f"keys {arguments.pop(0)}"
        if name not in COMMANDS:
            yield name
            continue
        try:
            COMMANDS[name].make_context(name, arguments)
        except Exception as error:  # Typer does not export Click's exception classes.
            # A sentence may name a command or an option without its arguments.
            if is_pasted or not re.match("Missing |.* requires an arg", error.format_message()):
                yield error.format_message()


def unknown_make_words(page):
    makefile = (ROOT / "Makefile").read_text()
    for words, _ in uses_of("make", page):
        for word in words:
            name, is_variable, _ = word.partition("=")
            if (f"$({name})" if is_variable else f"\n{name}:") not in makefile:
                yield word


def unknown_modules(page):
    for arguments, _ in uses_of("python", page):
        if arguments[0] == "-m" and not find_spec(arguments[1]):
            yield arguments[1]


def missing_paths(page):
    """Yield the paths that match nothing. A path may leave out the directories above it."""
    for word in re.split(r"[\s=]", " ".join(code_spans(page) + scripts(page))):
        if word in NOT_PATHS or not re.fullmatch(r"[\w.-]+(/[\w.-]+)*/?", word):
            continue
        starts_at_root = "/" in word and f"/{word.partition('/')[0]}/" in repository_paths()
        ends_like_ours = re.search(r"(/.*\.(yaml|json)|\.(py|txt|toml|md)|/)$", word)
        exists = any(path.endswith(f"/{word.strip('/')}/") for path in repository_paths())
        if (starts_at_root or ends_like_ours) and not exists:
            yield word


def broken_python(page):
    """Yield syntax errors. This also covers the blocks that test_examples.py cannot run."""
    for block in code_blocks(page, "python"):
        try:
            compile(block, page.name, "exec")
        except SyntaxError as error:
            yield error.msg


def pages_missing_from_table(readme, pages):
    rows = "\n".join(re.findall(r"^\|.*", readme, re.M))
    return [page.name for page in pages if f"](docs/{page.name})" not in rows]


# For each check: a page that it should accept, and pages that it should refuse.
CHECKS = {
    broken_links: (
        "# Ray's `own` GPUs?\n[a](#rays-own-gpus) [b](page.md#rays-own-gpus) ![c](page.md)",
        ["[a](#gone)", "[a](gone.md)", "[a](page.md#gone)", "![a](gone.png)", '<img src="a.svg">'],
    ),
    wrong_fma_commands: (
        "`fma` `fma serve --address` `fma logs MODEL [-f]`\n```sh\nfma status # --no\n```",
        [
            "`fma start`",
            "`fma status\n[--yaml]`",
            "`fma serve --port many`",
            "`fma wake a b`",
            "```sh\nfma serve\n```",
            "```console\n$ fma wake\nsmol is awake\n```",
            "```sh\ncd a && A=b .venv/bin/fma check a.yaml \\\n  --gpu 1\n```",
        ],
    ),
    unknown_make_words: (
        '`make install test ARGS="-k a"`',
        ["`make tests`", "```sh\nmake run CONFIGS=a\n```"],
    ),
    unknown_modules: ("`python -m charts.generate`", ["`python -m charts.gone`"]),
    missing_paths: (
        "`.ci/run` `gateway/app.py` `scheduling/` `/v1/models` `Qwen/Qwen3-8B` `models.yaml`",
        ["`tests/gone`", "`gone.py`", "`gone/`", "`templates/a.yaml`", "```sh\nA=configs/a\n```"],
    ),
    broken_python: ("```python\nprint()\n```", ["```python\nprint(\n```"]),
}


@pytest.mark.parametrize("check", CHECKS)
def test_everything_that_the_pages_refer_to_exists(check):
    faults = {page.name: list(check(page)) for page in PAGES}
    assert {name: found for name, found in faults.items() if found} == {}


@pytest.mark.parametrize("check", CHECKS)
def test_each_check_can_fail(check, tmp_path):
    def faults(text):
        (tmp_path / "page.md").write_text(text)
        tokens.cache_clear()
        return list(check(tmp_path / "page.md"))

    right, wrong = CHECKS[check]
    assert faults(right) == []
    assert [text for text in wrong if not faults(text)] == []


def test_the_readme_has_a_table_row_for_every_page():
    assert pages_missing_from_table(README.read_text(), DOCS) == []
    only_in_a_sentence = "[The API](docs/api.md)"
    assert pages_missing_from_table(only_in_a_sentence, [Path("api.md")]) == ["api.md"]
