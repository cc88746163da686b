"""How the gateway finds the model in a multipart form, and checks an embedding's input."""

import pytest

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def test_an_audio_form_is_routed_by_its_model_field(server):
    decoy = b'Content-Disposition: form-data; name="model"\r\n\r\nother\r\n'
    files = [("file", ("model", decoy + bytes(range(256)))), ("model", (None, "smol"))]
    assert (await server.http.post("/v1/audio/transcriptions", files=files)).json()[
        "model"
    ] == "smol"
    response = await server.http.post("/v1/audio/transcriptions", files=files[:1])
    assert "no `model` field" in response.json()["error"]["message"]


@pytest.mark.parametrize("filename", ["a; name=model;.wav", 'a"; name="model', "model"])
async def test_a_files_name_is_never_taken_for_the_model_field(server, filename):
    files = [("file", (filename, b"RIFF")), ("model", (None, "smol")), ("more", (filename, b"x"))]
    assert (await server.http.post("/v1/audio/transcriptions", files=files)).json()[
        "model"
    ] == "smol"


@pytest.mark.parametrize(
    ("content_type", "parts", "expected"),
    [
        ('Multipart/Form-Data; charset=utf-8; Boundary="b"', ["name=model"], '"model": "smol"'),
        ("multipart/form-data; boundary=b", ['name=model; filename="a"'], "no `model` field"),
        ("multipart/form-data; boundary=b", ["name=a; filename=a"] * 1001, "over 1000 parts"),
        ("multipart/form-data; boundary=other", ["name=model"], "form"),
        ("multipart/form-data", ["name=model"], "No boundary"),
    ],
)
async def test_forms_as_other_clients_write_them(server, content_type, parts, expected):
    body = "".join(f"--b\r\nContent-Disposition: form-data; {p}\r\n\r\nsmol\r\n" for p in parts)
    response = await server.http.post(
        "/v1/audio/translations", content=f"{body}--b--", headers={"content-type": content_type}
    )
    assert expected in response.text


@pytest.mark.parametrize("ids", ["[1, 2]", "[[1, 2], [3]]", "[\n [ ],\n [ 7 ]\n]"])
@pytest.mark.parametrize("path", ["/v1/embeddings", "/embeddings/"])
async def test_token_ids_are_embedded_only_if_they_are_said_to_be_the_models_own(server, path, ids):
    body = f'{{"input": {ids}, "model": "smol"}}'
    refused = await server.http.post(path, content=body)
    assert refused.status_code == 400
    assert "check_embedding_ctx_length=False" in refused.text
    assert "x-fma-token-ids: model" in refused.text
    own = await server.http.post(path, content=body, headers={"x-fma-token-ids": "model"})
    assert own.status_code == 200


@pytest.mark.parametrize("fields", [{"input": "[1]"}, {"input": ["1", "[2]"]}, {"messages": [1]}])
async def test_text_that_looks_like_token_ids_is_embedded(server, fields):
    assert (
        await server.http.post("/v1/embeddings", json={"model": "smol"} | fields)
    ).status_code == 200
