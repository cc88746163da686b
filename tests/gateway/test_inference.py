"""What an engine receives through the gateway, and what the client gets back."""

import httpx
import pytest

from fma_ray import asgi
from fma_ray.protocol.engine_http import INFERENCE_PATHS, SECRET_HEADER, TICKET_HEADER

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.mark.parametrize("name", ["smol", "gpt-4o-mini"])
async def test_the_body_passes_byte_for_byte(server, name):
    body = f'{{ "n": 1.10e0, "x": {{"model": 1}},\n"model":"{name}", "echo": true, "é": "\\u00e9"}}'
    seen = (await server.http.post("/v1/completions?a=%2F", content=body)).json()
    assert (seen["body"].encode("latin-1"), seen["query"]) == (body.encode(), "a=%2F")
    assert seen["spec"]["names"] == ["smol", "gpt-4o-mini"]


async def test_the_clients_credentials_stop_at_the_gateway(server):
    private = {"authorization": "Bearer k", "x-api-key": "k", "cookie": "c=1", TICKET_HEADER: "2"}
    sent = private | {"traceparent": "t", SECRET_HEADER: "forged"}
    response = await server.http.post(
        "/v1/completions", json={"model": "smol", "echo": 1}, headers=sent
    )
    seen = response.json()["headers"]
    assert seen["traceparent"] == "t"
    assert not private.items() & seen.items()
    assert "authorization" not in seen


@pytest.mark.parametrize("path", sorted(INFERENCE_PATHS))
async def test_each_inference_route_reaches_the_engine(server, path):
    assert (await server.http.post(path, json={"model": "smol", "echo": 1})).json()["path"] == path


async def test_the_engines_own_errors_pass_through(server):
    response = await server.ask("smol", status=422)
    assert (response.status_code, response.json()["model"]) == (422, "smol")
    assert "x-fma-start" in response.headers


async def test_a_stream_is_unbuffered_and_its_first_event_comes_at_once(server, tmp_path):
    request = {"model": "smol", "stream": True, "hold": str(tmp_path / "go")}
    async with server.http.stream("POST", "/v1/completions", json=request) as response:
        assert response.headers["x-accel-buffering"] == "no"
        assert response.headers["cache-control"] == "no-cache"
        lines = response.aiter_lines()
        assert (await anext(lines)).startswith("data: {")
        (tmp_path / "go").touch()
        assert "data: [DONE]" in [line async for line in lines]


@pytest.mark.parametrize(
    ("path", "body", "status", "expected"),
    [
        ("/v1/completions", b'{"model": "SMOLL"}', 404, "Did you mean smol?"),
        ("/v1/completions", b'{"model": "zzzzzz"}', 404, "The models are smol, gpt-4o-mini"),
        ("/fma/v1/wake", b'{"model": "4o"}', 404, "Did you mean gpt-4o-mini?"),
        ("/v1/completions", b'{"model": "smol",', 400, "not valid JSON"),
        ("/v1/completions", b'{"model": "smol", "x": tru}', 400, "not valid JSON"),
        ("/v1/completions", b'{"model": "\xff"}', 400, "not valid JSON"),
        ("/v1/completions", rb'{"model": "smol", "x": "\ud83d"}', 400, "half of a surrogate pair"),
        ("/v1", b"{}", 404, "That is the base URL"),
        ("/v1/completions", b"", 400, "not valid JSON"),
        ("/v1/completions", b"[]", 400, "JSON object"),
        ("/v1/completions", b"{}", 400, "missing required field `model`"),
        ("/v1/completions", b'{"model": 1}', 400, "Expected `str`"),
        ("/v1/completions", b'{"x":' + b"[" * 10**6, 400, "nested too deeply"),
        ("/v1/completions", b" " * (asgi.MAX_BODY_BYTES + 1), 413, "64 MiB"),
        ("/api/chat", b"{}", 404, "should end in /v1"),
        ("/v1/models", b"{}", 405, "takes GET"),
        ("/sleep", b'{"model": "smol"}', 404, "no route"),
        ("/v1/completions/%2e%2e/%2e%2e/sleep", b'{"model": "smol"}', 404, "no route"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_bad_input_gets_an_error_in_openais_shape(server, path, body, status, expected):
    response = await server.http.post(path, content=body)
    assert response.status_code == status
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    assert expected in response.json()["error"]["message"]


async def test_an_awake_model_costs_no_call_to_the_controller(server, monkeypatch):
    await server.ask("smol")
    await server.ask("smol")
    monkeypatch.setattr(server.controller.routing, "acquire", None)
    assert [(await server.ask("smol")).status_code for _ in range(20)] == [200] * 20


async def test_an_engines_port_refuses_a_caller_without_the_right_secret(server):
    await server.ask("smol")
    route = (await server.controller.routing.routes(None)).routes["smol"][0]
    async with httpx.AsyncClient(base_url=route.url, timeout=60, verify=False) as engine:
        for path in ("/v1/completions", "/sleep", "/health"):
            assert (await engine.post(path)).status_code == 401
        engine.headers[SECRET_HEADER] = route.secret
        for path in ("/sleep", "/fma/gate/open", "/collective_rpc"):
            assert (await engine.post(path)).status_code == 403
        await server.controller.admin.sleep("smol")
        assert (await engine.post("/v1/completions")).status_code == 503
    assert route.secret not in (await server.http.get("/fma/v1/status")).text + await server.log(
        "smol"
    )
