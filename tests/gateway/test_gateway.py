import httpx
import pytest
import pytest_asyncio

from fma_ray import asgi
from fma_ray.engines.gate import INFERENCE_PATHS, SECRET_HEADER
from tests.support.stack import instant, stack

pytestmark = pytest.mark.asyncio(loop_scope="module")

ODD_NAME = "org/モデル ../<b>%2F?&#"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def s(tmp_path_factory):
    models = {"smol": instant(aliases=["gpt-4o-mini"]), ODD_NAME: instant()}
    async with stack(tmp_path_factory.mktemp("gateway"), models) as running:
        yield running


@pytest.mark.parametrize("name", ["smol", "gpt-4o-mini"])
async def test_the_body_passes_byte_for_byte(s, name):
    body = f'{{ "n": 1.10e0, "x": {{"model": 1}},\n"model":"{name}", "echo": true, "é": "\\u00e9"}}'
    reply = (await s.http.post("/v1/completions?a=%2F", content=body)).json()
    assert (reply["body"].encode("latin-1"), reply["query"]) == (body.encode(), "a=%2F")
    assert reply["spec"]["names"] == ["smol", "gpt-4o-mini"]


async def test_the_clients_credentials_stop_at_the_gateway(s):
    sent = {"authorization": "Bearer k", "traceparent": "t", SECRET_HEADER: "forged"}
    reply = await s.http.post("/v1/completions", json={"model": "smol", "echo": 1}, headers=sent)
    seen = reply.json()["headers"]
    assert (seen.get("authorization"), seen["traceparent"]) == (None, "t")


@pytest.mark.parametrize("path", sorted(INFERENCE_PATHS))
async def test_each_inference_route_reaches_the_engine(s, path):
    assert (await s.http.post(path, json={"model": "smol", "echo": 1})).json()["path"] == path


async def test_an_audio_form_is_routed_by_its_model_field(s):
    decoy = b'Content-Disposition: form-data; name="model"\r\n\r\nother\r\n'
    files = [("file", ("model", decoy + bytes(range(256)))), ("model", (None, "smol"))]
    assert (await s.http.post("/v1/audio/transcriptions", files=files)).json()["model"] == "smol"
    reply = await s.http.post("/v1/audio/transcriptions", files=files[:1])
    assert "no `model` field" in reply.json()["error"]["message"]


async def test_the_engines_own_errors_pass_through(s):
    reply = await s.ask("smol", status=422)
    assert (reply.status_code, reply.json()["model"]) == (422, "smol")
    assert "x-fma-start" in reply.headers


async def test_a_stream_is_unbuffered_and_its_first_event_comes_at_once(s, tmp_path):
    request = {"model": "smol", "stream": True, "hold": str(tmp_path / "go")}
    async with s.http.stream("POST", "/v1/completions", json=request) as reply:
        assert reply.headers["x-accel-buffering"] == "no"
        assert reply.headers["cache-control"] == "no-cache"
        lines = reply.aiter_lines()
        assert (await anext(lines)).startswith("data: {")
        (tmp_path / "go").touch()
        assert "data: [DONE]" in [line async for line in lines]


async def test_any_name_works_everywhere(s):
    listed = [model["id"] for model in (await s.http.get("/v1/models")).json()["data"]]
    assert listed == ["smol", "gpt-4o-mini", ODD_NAME]
    quoted = "".join(f"%{byte:02X}" for byte in ODD_NAME.encode())
    assert (await s.http.get(f"/v1/models/{quoted}")).json()["id"] == ODD_NAME
    assert (await s.ask(ODD_NAME)).json()["model"] == ODD_NAME
    assert f"instant engine for {ODD_NAME}" in await s.log(ODD_NAME)
    assert (await s.http.post("/fma/v1/stop", json={"model": ODD_NAME})).json()[
        "state"
    ] == "stopped"


@pytest.mark.parametrize(
    ("path", "body", "status", "said"),
    [
        ("/v1/completions", b'{"model": "SMOLL"}', 404, "Did you mean smol?"),
        ("/v1/completions", b'{"model": "zzzzzz"}', 404, "The models are smol, gpt-4o-mini"),
        ("/fma/v1/wake", b'{"model": "4o"}', 404, "Did you mean gpt-4o-mini?"),
        ("/v1/completions", b'{"model": "smol",', 400, "not valid JSON"),
        ("/v1/completions", b'{"model": "smol", "x": tru}', 400, "not valid JSON"),
        ("/v1/completions", b'{"model": "\xff"}', 400, "not valid JSON"),
        ("/v1/completions", b"", 400, "not valid JSON"),
        ("/v1/completions", b"[]", 400, "JSON object"),
        ("/v1/completions", b"{}", 400, "missing required field `model`"),
        ("/v1/completions", b'{"model": 1}', 400, "Expected `str`"),
        ("/v1/completions", b'{"x":' + b"[" * 10**6, 400, "nested too deeply"),
        ("/v1/completions", b" " * (asgi.MAX_BODY_BYTES + 1), 413, "64 MiB"),
        ("/chat/completions", b"{}", 404, "should end in /v1"),
        ("/v1/models", b"{}", 405, "takes GET"),
        ("/sleep", b'{"model": "smol"}', 404, "no route"),
        ("/v1/completions/%2e%2e/%2e%2e/sleep", b'{"model": "smol"}', 404, "no route"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_bad_input_gets_an_error_in_openais_shape(s, path, body, status, said):
    reply = await s.http.post(path, content=body)
    assert reply.status_code == status
    assert reply.json()["error"].keys() == {"message", "type", "param", "code"}
    assert said in reply.json()["error"]["message"]


async def test_an_awake_model_costs_no_call_to_the_controller(s, monkeypatch):
    await s.ask("smol")
    await s.ask("smol")
    monkeypatch.setattr(s.controller, "acquire", None)
    assert [(await s.ask("smol")).status_code for _ in range(20)] == [200] * 20


async def test_an_engines_port_refuses_whoever_lacks_the_right_secret(s):
    await s.ask("smol")
    route = (await s.controller.routes(None)).routes["smol"][0]
    async with httpx.AsyncClient(base_url=route.url) as engine:
        for path in ("/v1/completions", "/sleep", "/health"):
            assert (await engine.post(path)).status_code == 401
        engine.headers[SECRET_HEADER] = route.secret
        for path in ("/sleep", "/fma/gate/open", "/collective_rpc"):
            assert (await engine.post(path)).status_code == 403
        await s.controller.sleep("smol")
        assert (await engine.post("/v1/completions")).status_code == 503
    assert route.secret not in (await s.http.get("/fma/v1/status")).text + await s.log("smol")


async def test_a_log_is_followed_without_repeats_across_engines(s):
    await s.ask("smol")
    query = {"model": "smol"}
    query["cursor"] = (await s.http.get("/fma/v1/logs", params=query)).json()["cursor"]
    assert (await s.http.get("/fma/v1/logs", params=query)).json()["text"] == ""
    await s.controller.stop("smol")
    await s.ask("smol")
    text = (await s.http.get("/fma/v1/logs", params=query)).json()["text"]
    assert text.count("instant engine for smol") == 1
