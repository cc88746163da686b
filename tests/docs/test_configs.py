"""The example configs and the example trace load, and the config's JSON Schema is current."""

import json

import jsonschema
import yaml

from fma_ray.config import json_schema, load
from fma_ray.simulation import trace
from testkit.processes import ROOT
from tests.docs.pages import PAGES, code_blocks

SCHEMA = json.loads((ROOT / "configs/schema.json").read_text())


def test_the_json_schema_is_current():
    assert json.loads(json_schema.render()) == SCHEMA, "Run `make format`."


def test_every_example_config_loads_and_fits_the_json_schema(tmp_path):
    in_files = [path.read_text() for path in (ROOT / "configs").glob("*.yaml")]
    in_pages = [block for page in PAGES for block in code_blocks(page, "yaml")]
    for text in in_files + in_pages:
        (tmp_path / "config.yaml").write_text(text)
        load(tmp_path / "config.yaml")
        jsonschema.validate(yaml.safe_load(text), SCHEMA)


def test_the_example_trace_loads(tmp_path):
    [text] = code_blocks("docs/simulator.md", "csv")
    (tmp_path / "trace.csv").write_text(text)
    assert trace.read(tmp_path / "trace.csv", {}, 50) == [(0, "qwen", 3.2), (1.5, "smol", 0.8)]
