"""The docs' examples work, and their lists are whole."""

import json
import re

import jsonschema
import pytest
import typer
import yaml

from fma_ray import status
from fma_ray.config import json_schema, load
from fma_ray.engines.gate import INFERENCE_PATHS
from fma_ray.errors import HTTP_STATUS
from fma_ray.gateway import admin
from fma_ray.simulation import trace
from fma_ray.simulation.summary import Summary
from k8s_bridge.commands import app
from tests.support.processes import ROOT
from tests.support.stack import stack

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SCHEMA = json.loads((ROOT / "configs/schema.json").read_text())


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def test_the_json_schema_is_current():
    assert json.loads(json_schema.render()) == SCHEMA, "Run `make format`."


def test_every_config_loads_and_fits_the_json_schema(tmp_path):
    examples = [path.read_text() for path in (ROOT / "configs").glob("*.yaml")]
    for text in examples + [block for page in PAGES for block in blocks(page, "yaml")]:
        (tmp_path / "c.yaml").write_text(text)
        load(tmp_path / "c.yaml")
        jsonschema.validate(yaml.safe_load(text), SCHEMA)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]+)#?([^):]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / path).read_text(), re.M)
        assert anchor in [
            "",
            *(heading.lower().replace(" ", "-").strip("?`") for heading in headings),
        ]


def test_every_config_key_is_described():
    page = (ROOT / "docs/configuration.md").read_text()
    keys = {key for section in (SCHEMA, *SCHEMA["$defs"].values()) for key in section["properties"]}
    assert [key for key in keys if f"`{key}`" not in page] == []


def test_every_command_option_route_field_and_error_is_described():
    commands = typer.main.get_command(app).commands
    options = [o for c in commands.values() for p in c.params for o in p.opts if o.startswith("-")]
    classes = [
        kind for name, kind in vars(status).items() if name.endswith(("Status", "Event", "Change"))
    ]
    fields = [f"`{field}" for kind in (*classes, Summary) for field in kind.model_fields]
    names = [*(f"fma {name}" for name in commands), *options, *fields]
    page = (ROOT / "docs/api.md").read_text()
    assert [
        n for n in (*names, *INFERENCE_PATHS, *admin.METHODS, *HTTP_STATUS) if n not in page
    ] == []


def test_the_example_trace_loads(tmp_path):
    (tmp_path / "t.csv").write_text(blocks("docs/scheduling.md", "csv")[0])
    assert trace.read(tmp_path / "t.csv", {}, 50) == [(0, "qwen", 3.2), (1.5, "smol", 0.8)]


async def test_the_example_engine_serves(tmp_path):
    (tmp_path / "echo.py").write_text(blocks("docs/engines.md", "python")[0])
    async with stack(tmp_path, **yaml.safe_load(blocks("docs/engines.md", "yaml")[0])) as s:
        assert (await s.ask("echo")).json() == {"model": "echo", "route": "/v1/completions"}
        assert await s.controller.sleep("echo") == "asleep"
