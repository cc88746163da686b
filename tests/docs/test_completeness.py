"""The reference pages describe every public name: keys, commands, routes, fields and alerts."""

import json
import re

import pytest
import yaml
from pydantic import BaseModel

from fma_ray import status
from fma_ray.errors import HTTP_STATUS
from fma_ray.gateway import admin
from fma_ray.protocol.engine_http import INFERENCE_PATHS
from fma_ray.simulation.summary import SimulationSummary
from testkit.processes import ROOT
from tests.docs.cli import COMMANDS
from tests.docs.pages import code_spans


def undescribed(names, spans):
    """Return the names that no code span holds whole, as opposed to inside a longer name."""
    text = "\n".join(spans)
    return [
        name for name in names if not re.search(rf"(?<![\w/-]){re.escape(name)}(?![\w/-])", text)
    ]


def commands():
    return [f"fma {name}" for name in COMMANDS]


def options():
    parameters = [parameter for command in COMMANDS.values() for parameter in command.params]
    return [name for parameter in parameters for name in parameter.opts if name.startswith("-")]


def routes():
    return [*INFERENCE_PATHS, *admin.METHODS]


def json_fields():
    classes = [value for value in vars(status).values() if isinstance(value, type)]
    models = [model for model in classes if BaseModel in model.__mro__[1:]]
    return [field for model in (*models, SimulationSummary) for field in model.model_fields]


def error_codes():
    return list(HTTP_STATUS)


@pytest.mark.parametrize("names", [commands, options, routes, json_fields, error_codes])
def test_the_api_page_describes_all(names):
    assert names()
    assert undescribed(names(), code_spans("docs/api.md")) == []


def test_a_name_inside_a_longer_name_does_not_count_as_described():
    spans = ["POST /v1/score", "/v1/messages/count_tokens", "--gpus-per-node", "state_s", "[-f]"]
    inside_others = ["/score", "/v1/messages", "--gpus", "-g", "state"]
    assert undescribed(inside_others, spans) == inside_others
    assert undescribed(["/v1/score", "--gpus-per-node", "state_s", "-f"], spans) == []


def test_the_configuration_page_describes_every_key():
    schema = json.loads((ROOT / "configs/schema.json").read_text())
    sections = (schema, *schema["$defs"].values())
    keys = {key for section in sections for key in section.get("properties", ())}
    assert keys - set(code_spans("docs/configuration.md")) == set()


def test_the_monitoring_page_describes_exactly_the_alerts_that_exist():
    [group] = yaml.safe_load((ROOT / "charts/fma-ray/files/alerts.yaml").read_text())["groups"]
    described = {span for span in code_spans("docs/monitoring.md") if span.startswith("Fma")}
    assert described == {rule["alert"] for rule in group["rules"]}
