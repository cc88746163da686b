"""How the names of adapters and presets lead to their base's engine."""

import gzip
import json
from urllib.parse import unquote

import pytest
import pytest_asyncio

from fma_ray import asgi
from fma_ray.config import Config
from fma_ray.protocol.engine_http import ADAPTER_HEADER
from testkit.stack import instant, stack

pytestmark = pytest.mark.asyncio(loop_scope="module")

ADAPTER = "org/sql é%"
# The instant engine takes no adapters, so only the gateway is told of them.
NAMED = {
    "model": "org/base",
    "aliases": ["alias"],
    "args": "--enable-lora --lora-modules flag=./flag",
    "adapters": {ADAPTER: "./sql"},
    "presets": {"cold": {"temperature": 0}, "cold-sql": {"model": ADAPTER, "temperature": 0}},
}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def server(tmp_path_factory):
    names = Config.model_validate({"models": {"base": NAMED}}).names()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Config, "names", lambda _: names)
        async with stack(tmp_path_factory.mktemp("targets"), {"base": instant()}) as running:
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
