"""How the names of adapters and presets lead to their base's engine."""

import gzip
import json
from collections import Counter
from urllib.parse import unquote

import pytest
import pytest_asyncio
from prometheus_client.parser import text_string_to_metric_families

from fma_ray import asgi
from fma_ray.config import Config
from fma_ray.protocol.engine_http import ADAPTER_HEADER
from testkit.stack import instant, stack

pytestmark = pytest.mark.asyncio(loop_scope="module")

ADAPTER = "org/sql é%"
NAMED = {
    "aliases": ["alias"],
    "adapters": {ADAPTER: "./sql"},
    "presets": {"cold": {"temperature": 0}, "cold-sql": {"model": ADAPTER, "temperature": 0}},
}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def server(tmp_path_factory):
    # The instant engine has no --lora-modules, so the names are taken from a model of vLLM's.
    on_vllm = {"model": "org/base", "args": "--lora-modules flag=./flag", **NAMED}
    names = Config.model_validate({"models": {"base": on_vllm}}).names()
    models = {"base": instant(**NAMED)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Config, "names", lambda _: names)
        async with stack(tmp_path_factory.mktemp("targets"), models) as running:
            yield running


async def seen(server, body, **headers):
    response = await server.http.post("/v1/completions", content=body, headers=headers)
    return response.json()


@pytest.mark.parametrize(("name", "header"), [(ADAPTER, ADAPTER), ("base", ""), ("flag", "")])
async def test_only_the_gateway_names_the_adapter_and_the_body_is_untouched(server, name, header):
    body = f'{{ "echo": 1.0,\n "model": "{name}" }}'.encode()
    echo = await seen(server, body, **{ADAPTER_HEADER: "from-the-client"})
    assert echo["body"].encode("latin-1") == body
    assert unquote(echo["headers"].get(ADAPTER_HEADER, "")) == header


@pytest.mark.parametrize(("name", "header"), [("cold", ""), ("cold-sql", ADAPTER)])
async def test_a_preset_fills_even_a_compressed_body(server, name, header):
    body = gzip.compress(json.dumps({"model": name, "echo": 1}).encode())
    echo = await seen(server, body, **{"content-encoding": "gzip"})
    received = echo["body"].encode("latin-1")
    assert json.loads(received) == {"model": header or "base", "echo": 1, "temperature": 0}
    assert int(echo["headers"]["content-length"]) == len(received)
    assert unquote(echo["headers"].get(ADAPTER_HEADER, "")) == header


async def test_the_limit_on_a_body_includes_its_defaults(server, monkeypatch):
    body = json.dumps({"model": "cold", "prompt": "a" * 2**20}).encode()
    monkeypatch.setattr(asgi, "MAX_BODY_BYTES", len(body))
    assert (await seen(server, body))["error"]["code"] == "body_too_large"


async def test_the_metrics_count_a_request_for_its_base_and_for_its_own_names(server):
    async def counts():
        families = text_string_to_metric_families((await server.http.get("/metrics")).text)
        return Counter(
            {
                (sample.name, *sorted(sample.labels.values())): sample.value
                for family in families
                for sample in family.samples
                if sample.name.endswith("requests_total")
            }
        )

    before = await counts()
    await server.ask("cold-sql")
    assert await counts() - before == {
        ("fma_requests_total", "base", "ok"): 1,
        ("fma_adapter_requests_total", "base", "ok", ADAPTER): 1,
        ("fma_preset_requests_total", "base", "cold-sql", "ok"): 1,
    }


async def test_each_name_is_listed_with_its_parent(server):
    listed = (await server.http.get("/v1/models")).json()["data"]
    assert {model["id"]: model["parent"] for model in listed} == {
        "base": None,
        "alias": None,
        ADAPTER: "base",
        "flag": "base",
        "cold": "base",
        "cold-sql": ADAPTER,
    }


@pytest.mark.parametrize("name", [ADAPTER, "cold"])
async def test_a_command_acts_on_the_base(server, name):
    response = await server.http.post("/fma/v1/wake", json={"model": name})
    assert response.json().items() >= {"model": "base", "state": "awake"}.items()
