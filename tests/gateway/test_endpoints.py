"""The routes that the gateway answers itself, and the spellings of paths that it accepts."""

import pytest

from testkit.stack import instant, stack

pytestmark = pytest.mark.asyncio(loop_scope="module")

ODD_NAME = "org/モデル ../<b>%2F?&#"


async def test_any_name_works_everywhere(tmp_path):
    models = {"smol": instant(aliases=["gpt-4o-mini"]), ODD_NAME: instant()}
    async with stack(tmp_path, models) as server:
        listed = [model["id"] for model in (await server.http.get("/v1/models")).json()["data"]]
        assert listed == ["smol", "gpt-4o-mini", ODD_NAME]
        quoted = "".join(f"%{byte:02X}" for byte in ODD_NAME.encode())
        assert (await server.http.get(f"/v1/models/{quoted}")).json()["id"] == ODD_NAME
        assert (await server.ask(ODD_NAME)).json()["model"] == ODD_NAME
        assert f"instant engine for {ODD_NAME}" in await server.log(ODD_NAME)
        stopped = await server.http.post("/fma/v1/stop", json={"model": ODD_NAME})
        assert stopped.json()["state"] == "stopped"


@pytest.mark.parametrize(
    "path", ["/health", "/metrics", "/v1/models", "/v1/models/smol", "/ui", "/fma/v1/status"]
)
async def test_head_works_wherever_get_does(server, path):
    head, get = await server.http.head(path), await server.http.get(path)
    assert (head.status_code, head.content) == (200, b"")
    assert head.headers["content-type"] == get.headers["content-type"]
    assert (await server.http.delete(path)).headers["allow"] == "GET, HEAD"


@pytest.mark.parametrize("spelling", ["/v1/{}/", "//v1//{}", "/{}", "/{}/", "/v1/v1/{}"])
async def test_a_base_url_may_have_a_slash_or_v1_too_many_or_too_few(server, spelling):
    def url(route):
        return str(server.http.base_url) + spelling.format(route)

    assert (await server.http.get(url("models"))).json()["object"] == "list"
    assert (await server.http.get(url("models/smol"))).json()["id"] == "smol"
    for route in ("chat/completions", "messages"):
        response = await server.http.post(url(route), json={"model": "smol", "echo": 1})
        assert response.json()["path"] == f"/v1/{route}"


@pytest.mark.parametrize("path", ["/", "//", "/ui/", "/ui//", "//ui"])
async def test_the_root_leads_to_the_status_page(server, path):
    response = await server.http.get(str(server.http.base_url) + path, follow_redirects=True)
    assert (response.status_code, response.url.path) == (200, "/ui")


@pytest.mark.parametrize("path", ["/v1/completions", "/completions/", "/fma/v1/wake"])
async def test_a_post_route_refuses_get_and_says_what_it_takes(server, path):
    response = await server.http.get(path)
    assert (response.status_code, response.headers["allow"]) == (405, "POST")
    assert response.json()["error"]["code"] == "method_not_allowed"


@pytest.mark.parametrize("path", ["/health%0A", "/ui/missing.js", "/fma/v1/missing"])
async def test_an_unknown_path_is_not_found(server, path):
    response = await server.http.get(path)
    assert (response.status_code, response.json()["error"]["code"]) == (404, "not_found")
