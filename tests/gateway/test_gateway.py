import httpx
import pytest
import pytest_asyncio

from fma_ray import asgi
from fma_ray.protocol.engine_http import INFERENCE_PATHS, SECRET_HEADER
from testkit.stack import instant, stack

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
async def test_bad_input_gets_an_error_in_openais_shape(s, path, body, status, said):
    reply = await s.http.post(path, content=body)
    assert reply.status_code == status
    assert reply.json()["error"].keys() == {"message", "type", "param", "code"}
    assert said in reply.json()["error"]["message"]


async def test_an_awake_model_costs_no_call_to_the_controller(s, monkeypatch):
    await s.ask("smol")
    await s.ask("smol")
    monkeypatch.setattr(s.controller.routing, "acquire", None)
    assert [(await s.ask("smol")).status_code for _ in range(20)] == [200] * 20


async def test_an_engines_port_refuses_whoever_lacks_the_right_secret(s):
    await s.ask("smol")
    route = (await s.controller.routing.routes(None)).routes["smol"][0]
    async with httpx.AsyncClient(base_url=route.url) as engine:
        for path in ("/v1/completions", "/sleep", "/health"):
            assert (await engine.post(path)).status_code == 401
        engine.headers[SECRET_HEADER] = route.secret
        for path in ("/sleep", "/fma/gate/open", "/collective_rpc"):
            assert (await engine.post(path)).status_code == 403
        await s.controller.admin.sleep("smol")
        assert (await engine.post("/v1/completions")).status_code == 503
    assert route.secret not in (await s.http.get("/fma/v1/status")).text + await s.log("smol")


async def test_a_log_is_followed_without_repeats_across_engines(s):
    await s.ask("smol")
    query = {"model": "smol"}
    query["cursor"] = (await s.http.get("/fma/v1/logs", params=query)).json()["cursor"]
    assert (await s.http.get("/fma/v1/logs", params=query)).json()["text"] == ""
    await s.controller.admin.stop("smol")
    await s.ask("smol")
    text = (await s.http.get("/fma/v1/logs", params=query)).json()["text"]
    assert text.count("instant engine for smol") == 1


@pytest.mark.parametrize("filename", ["a; name=model;.wav", 'a"; name="model', "model"])
async def test_a_files_name_is_never_taken_for_the_model_field(s, filename):
    files = [("file", (filename, b"RIFF")), ("model", (None, "smol")), ("more", (filename, b"x"))]
    assert (await s.http.post("/v1/audio/transcriptions", files=files)).json()["model"] == "smol"


@pytest.mark.parametrize(
    ("content_type", "parts", "said"),
    [
        ('Multipart/Form-Data; charset=utf-8; Boundary="b"', ["name=model"], '"model": "smol"'),
        ("multipart/form-data; boundary=b", ['name=model; filename="a"'], "no `model` field"),
        ("multipart/form-data; boundary=b", ["name=a; filename=a"] * 1001, "over 1000 parts"),
        ("multipart/form-data; boundary=other", ["name=model"], "form"),
        ("multipart/form-data", ["name=model"], "No boundary"),
    ],
)
async def test_forms_as_other_clients_write_them(s, content_type, parts, said):
    body = "".join(f"--b\r\nContent-Disposition: form-data; {p}\r\n\r\nsmol\r\n" for p in parts)
    reply = await s.http.post(
        "/v1/audio/translations", content=f"{body}--b--", headers={"content-type": content_type}
    )
    assert said in reply.text


@pytest.mark.parametrize("ids", ["[1, 2]", "[[1, 2], [3]]", "[\n [ ],\n [ 7 ]\n]"])
@pytest.mark.parametrize("path", ["/v1/embeddings", "/embeddings/"])
async def test_token_ids_are_embedded_only_if_they_are_said_to_be_the_models_own(s, path, ids):
    body = f'{{"input": {ids}, "model": "smol"}}'
    refused = await s.http.post(path, content=body)
    assert refused.status_code == 400
    assert "check_embedding_ctx_length=False" in refused.text
    assert "x-fma-token-ids: model" in refused.text
    own = await s.http.post(path, content=body, headers={"x-fma-token-ids": "model"})
    assert own.status_code == 200


@pytest.mark.parametrize("fields", [{"input": "[1]"}, {"input": ["1", "[2]"]}, {"messages": [1]}])
async def test_text_that_looks_like_token_ids_is_embedded(s, fields):
    assert (await s.http.post("/v1/embeddings", json={"model": "smol"} | fields)).status_code == 200


@pytest.mark.parametrize(
    "path", ["/health", "/metrics", "/v1/models", "/v1/models/smol", "/ui", "/fma/v1/status"]
)
async def test_head_works_wherever_get_does(s, path):
    head, get = await s.http.head(path), await s.http.get(path)
    assert (head.status_code, head.content) == (200, b"")
    assert head.headers["content-type"] == get.headers["content-type"]
    assert (await s.http.delete(path)).headers["allow"] == "GET, HEAD"


@pytest.mark.parametrize("spelling", ["/v1/{}/", "//v1//{}", "/{}", "/{}/", "/v1/v1/{}"])
async def test_a_base_url_may_have_a_slash_or_v1_too_many_or_too_few(s, spelling):
    def url(route):
        return str(s.http.base_url) + spelling.format(route)

    assert (await s.http.get(url("models"))).json()["object"] == "list"
    assert (await s.http.get(url("models/smol"))).json()["id"] == "smol"
    for route in ("chat/completions", "messages"):
        reply = await s.http.post(url(route), json={"model": "smol", "echo": 1})
        assert reply.json()["path"] == f"/v1/{route}"


@pytest.mark.parametrize("path", ["/", "//", "/ui/", "/ui//", "//ui"])
async def test_the_root_leads_to_the_status_page(s, path):
    reply = await s.http.get(str(s.http.base_url) + path, follow_redirects=True)
    assert (reply.status_code, reply.url.path) == (200, "/ui")
