"""The docs' examples work, what they name exists, and their lists are whole."""

import json
import os
import re
import shlex
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import jsonschema
import pytest
import typer
import yaml
from markdown_it import MarkdownIt

from fma_ray import status
from fma_ray.config import json_schema, load
from fma_ray.errors import HTTP_STATUS
from fma_ray.gateway import admin
from fma_ray.protocol.engine_http import INFERENCE_PATHS
from fma_ray.simulation import trace
from fma_ray.simulation.summary import Summary
from k8s_bridge.commands import app
from testkit.processes import ROOT
from testkit.stack import stack

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SCHEMA = json.loads((ROOT / "configs/schema.json").read_text())
CLI = typer.main.get_command(app)
# They look like the repository's paths, and are not.
OTHER_NAMES = {"echo.py", "dp/", "dual-pods.llm-d.ai/"}


@cache
def tokens(page):
    parsed = MarkdownIt().enable("table").parse((ROOT / page).read_text())
    return [token for outer in parsed for token in (outer, *(outer.children or ()))]


def blocks(page, language):
    return [t.content for t in tokens(page) if t.type == "fence" and t.info == language]


def spans(page):
    return [token.content for token in tokens(page) if token.type == "code_inline"]


def commands(page, program):
    """Each use of `program`: its arguments, and whether it is meant to be pasted."""
    for whole, texts in ((True, blocks(page, "sh")), (False, spans(page))):
        for text in texts:
            for part in re.split(r"[\n|;&]", re.sub(r"\\\n|(^|\s)#.*", " ", text)):
                if found := re.match(rf"\s*(?:\w+=\S*\s+)*(?:\S*/bin/)?{program}\s+(\S.*)", part):
                    yield shlex.split(found[1] if whole else re.sub(r"[][]", "", found[1])), whole


def links(page):
    for token in tokens(page):
        yield from filter(None, map(token.attrGet, ("href", "src")))
        if token.type.startswith("html"):
            yield from re.findall(r'(?:href|src|srcset)="([^"]*)"', token.content)


def anchors(page):
    found = tokens(page)
    titles = (found[i + 1].content for i, t in enumerate(found) if t.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@cache
def repository():
    """Its files and folders, as `/a/b.py/` and `/a/`."""
    paths = []
    for folder, folders, files in os.walk(ROOT):
        folders[:] = [name for name in folders if name == ".ci" or not name.startswith(".")]
        paths += [f"/{Path(folder, name).relative_to(ROOT)}/" for name in (*folders, *files)]
    return paths


def broken_links(page):
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if "://" not in link and not (
            target.exists() and (not anchor or anchor in anchors(target))
        ):
            yield link


def wrong_fma_commands(page):
    for (name, *arguments), whole in commands(page, "fma"):
        if name not in CLI.commands:
            yield name
            continue
        try:
            CLI.commands[name].make_context(name, arguments)
        except Exception as error:  # Typer keeps Click's classes to itself.
            # A sentence may name a command or an option without what it takes.
            if whole or not re.match("Missing |.* requires an arg", error.format_message()):
                yield error.format_message()


def unknown_make_words(page):
    makefile = (ROOT / "Makefile").read_text()
    for words, _ in commands(page, "make"):
        for word in words:
            name, is_variable, _ = word.partition("=")
            if (f"$({name})" if is_variable else f"\n{name}:") not in makefile:
                yield word


def unknown_modules(page):
    return (w[1] for w, _ in commands(page, "python") if w[0] == "-m" and not find_spec(w[1]))


def missing_paths(page):
    """A path may leave out the folders above it."""
    for word in re.split(r"[\s=]", " ".join(spans(page) + blocks(page, "sh"))):
        if word in OTHER_NAMES or not re.fullmatch(r"[\w.-]+(/[\w.-]+)*/?", word):
            continue
        is_ours = "/" in word and f"/{word.partition('/')[0]}/" in repository()
        is_ours = is_ours or re.search(r"(/.*\.(yaml|json)|\.(py|txt|toml|md)|/)$", word)
        if is_ours and not any(path.endswith(f"/{word.strip('/')}/") for path in repository()):
            yield word


def broken_python(page):
    for block in blocks(page, "python"):
        try:
            compile(block, page.name, "exec")
        except SyntaxError as error:
            yield error.msg


def unlisted(readme, pages):
    rows = "\n".join(re.findall(r"^\|.*", readme, re.M))
    return [page.name for page in pages if f"](docs/{page.name})" not in rows]


# Each check, with what it should let pass, and then what it should not.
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
def test_all_that_the_pages_name_is_there(check):
    assert {page.name: faults for page in PAGES if (faults := list(check(page)))} == {}


@pytest.mark.parametrize("check", CHECKS)
def test_each_check_can_fail(check, tmp_path):
    def faults(text):
        (tmp_path / "page.md").write_text(text)
        tokens.cache_clear()
        return list(check(tmp_path / "page.md"))

    right, wrong = CHECKS[check]
    assert faults(right) == []
    assert [text for text in wrong if not faults(text)] == []


def test_the_readmes_table_has_every_page():
    readme, *pages = PAGES
    assert unlisted(readme.read_text(), pages) == []
    assert unlisted("[Only in a sentence](docs/api.md)", [Path("api.md")]) == ["api.md"]


def test_the_json_schema_is_current():
    assert json.loads(json_schema.render()) == SCHEMA, "Run `make format`."


def test_every_config_loads_and_fits_the_json_schema(tmp_path):
    examples = [path.read_text() for path in (ROOT / "configs").glob("*.yaml")]
    for text in examples + [block for page in PAGES for block in blocks(page, "yaml")]:
        (tmp_path / "c.yaml").write_text(text)
        load(tmp_path / "c.yaml")
        jsonschema.validate(yaml.safe_load(text), SCHEMA)


def test_every_config_key_is_described():
    page = (ROOT / "docs/configuration.md").read_text()
    keys = {key for section in (SCHEMA, *SCHEMA["$defs"].values()) for key in section["properties"]}
    assert [key for key in keys if f"`{key}`" not in page] == []


def test_every_command_option_route_field_and_error_is_described():
    parameters = [parameter for command in CLI.commands.values() for parameter in command.params]
    options = [name for parameter in parameters for name in parameter.opts if name.startswith("-")]
    classes = [
        kind for name, kind in vars(status).items() if name.endswith(("Status", "Event", "Change"))
    ]
    fields = [f"`{field}" for kind in (*classes, Summary) for field in kind.model_fields]
    names = [*(f"fma {name}" for name in CLI.commands), *options, *fields]
    page = (ROOT / "docs/api.md").read_text()
    assert [
        n for n in (*names, *INFERENCE_PATHS, *admin.METHODS, *HTTP_STATUS) if n not in page
    ] == []


def test_every_alert_is_described():
    [group] = yaml.safe_load((ROOT / "charts/fma-ray/files/alerts.yaml").read_text())["groups"]
    described = {span for span in spans("docs/monitoring.md") if span.startswith("Fma")}
    assert described == {rule["alert"] for rule in group["rules"]}


def test_the_example_trace_loads(tmp_path):
    (tmp_path / "t.csv").write_text(blocks("docs/scheduling.md", "csv")[0])
    assert trace.read(tmp_path / "t.csv", {}, 50) == [(0, "qwen", 3.2), (1.5, "smol", 0.8)]


async def test_the_example_engine_serves(tmp_path):
    (tmp_path / "echo.py").write_text(blocks("docs/engines.md", "python")[0])
    async with stack(tmp_path, **yaml.safe_load(blocks("docs/engines.md", "yaml")[0])) as s:
        assert (await s.ask("echo")).json() == {"model": "echo", "route": "/v1/completions"}
        assert await s.controller.admin.sleep("echo") == "asleep"
