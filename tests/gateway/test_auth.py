"""Which credential opens which route, and what each kind of caller may see."""

from functools import partial

import httpx
import pytest

from fma_ray.errors import FmaError, http_status
from fma_ray.gateway import admin
from fma_ray.gateway.app import Gateway
from fma_ray.gateway.auth import Access
from testkit.stack import instant, stack

API_KEY = {"FMA_API_KEY": "infer-key"}
ADMIN_KEY = {"FMA_ADMIN_KEY": "admin-key\n"}  # A key from a file often ends in a line break.
BOTH_KEYS = API_KEY | ADMIN_KEY


def status_of(check, **headers):
    """Return the HTTP status that `check` gives a request with these headers."""
    headers = {"host": "127.0.0.1:8000"} | headers
    try:
        check([(k.replace("_", "-").encode(), v.encode()) for k, v in headers.items()])
    except FmaError as error:
        return http_status(error)
    return 200


SETUPS = {
    "no key": Access.from_env({}, local_token="local-key"),
    "api key": Access.from_env(API_KEY, local_token="local-key"),
    "admin key": Access.from_env(ADMIN_KEY, local_token="local-key"),
    "both": Access.from_env(BOTH_KEYS, local_token="local-key", on_loopback=False),
    "insecure": Access.from_env({}, insecure=True, local_token="local-key", on_loopback=False),
}


@pytest.mark.parametrize(
    ("setup", "key", "inference", "administration", "apply"),
    [
        ("no key", "", 200, 200, 401),
        ("no key", "wrong", 200, 200, 401),
        ("no key", "local-key", 200, 200, 200),
        ("api key", "", 401, 401, 401),
        ("api key", "infer-key", 200, 403, 403),
        ("api key", "local-key", 200, 200, 200),
        ("admin key", "", 200, 401, 401),
        ("admin key", "local-key", 200, 200, 200),
        ("both", "infer-key", 200, 403, 403),
        ("both", "admin-key", 200, 200, 200),
        ("both", "admin-ke", 401, 401, 401),
        ("both", "é", 401, 401, 401),
        ("insecure", "", 200, 401, 401),
        ("insecure", "local-key", 200, 200, 200),
    ],
)
def test_what_each_credential_opens(setup, key, inference, administration, apply):
    access = SETUPS[setup]
    behind_a_proxy = {"authorization": "Basic dTpwdw==", "x_api_key": key}
    for sent in ({"authorization": f"Bearer {key}"}, {"x_api_key": key}, behind_a_proxy):
        assert status_of(access.check_inference, **sent) == inference
        assert status_of(access.check_administration, **sent) == administration
        assert status_of(partial(access.check_administration, is_apply=True), **sent) == apply
    assert "-key" not in repr(access)


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"origin": "http://127.0.0.1:8000"}, 200),
        ({"origin": "http://localhost:1", "host": "localhost:1"}, 200),
        ({"host": "[::1]:8000"}, 200),
        ({"origin": "https://other.example"}, 403),
        ({"origin": "http://127.0.0.1:9999", "sec_fetch_site": "same-site"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "rebound.example:8000"}, 403),  # A page's own GET has no Origin.
        ({"host": "localhost.rebound.example", "sec_fetch_site": "same-origin"}, 403),
    ],
)
def test_another_sites_page_cannot_administer_a_server_without_keys(headers, expected):
    assert status_of(Access().check_administration, **headers) == expected


def test_with_a_key_our_own_page_works_behind_a_proxy_that_changes_the_host():
    check = Access.from_env(BOTH_KEYS).check_administration
    sent = {"x_api_key": "admin-key", "host": "fma-serve-svc", "origin": "https://fma.example"}
    assert status_of(check, **sent, sec_fetch_site="same-origin") == 200
    assert status_of(check, **sent, sec_fetch_site="cross-site") == 403


async def test_every_route_but_the_public_ones_needs_its_key(tmp_path):
    async with stack(tmp_path, {"a": instant()}, keys=BOTH_KEYS) as server:
        assert (await server.http.get("/health")).status_code == 200
        for path in (
            "/v1/models",
            "/v1/models/a",
            "/models",
            "/metrics",
            "/completions",
            *admin.METHODS,
        ):
            assert (await server.http.get(path)).status_code == 401
        server.http.headers["authorization"] = "Bearer infer-key"
        assert (await server.ask("a")).status_code == 200
        for path, method in admin.METHODS.items():
            for spelled in (path, f"{path}/", path.replace("/v1/", "//v1//")):
                response = await server.http.request(method, spelled, json={"model": "a"})
                assert (response.status_code, "FMA_ADMIN_KEY" in response.text) == (403, True)
        server.http.headers["authorization"] = "Bearer admin-key"
        assert (await server.http.post("/fma/v1/stop", json={"model": "a"})).status_code == 200


async def test_apply_is_never_open_however_it_is_spelled(tmp_path):
    async with stack(tmp_path, {"a": instant()}) as server:
        for path in ("/fma/v1/apply", "/fma//v1/apply/", "/fma/v1/%61pply"):
            body = {"config": {"models": {"b": instant()}}}
            response = await server.http.post(path, json=body, headers={"authorization": ""})
            assert (response.status_code, "FMA_ADMIN_KEY" in response.text) == (401, True)
        assert await server.states() == {"a": "stopped"}


@pytest.mark.parametrize(
    ("path", "root_path"), [("/fma/v1/status%0A", ""), ("/prefix/fma/v1/status", "/prefix")]
)
async def test_the_router_matches_no_path_that_the_access_check_did_not(tmp_path, path, root_path):
    async with stack(tmp_path, {"a": instant()}) as server:
        controller = server.controller
        gateway = Gateway(controller.routing, controller.admin, {}, Access.from_env(ADMIN_KEY))
        http = httpx.AsyncClient(transport=httpx.ASGITransport(gateway, root_path=root_path))
        response = await http.get(f"http://127.0.0.1{path}")
        await gateway.close()
    assert response.status_code == 404


@pytest.mark.parametrize("code", ["engine_start_failed", "engine_failed"])
async def test_only_administrators_see_an_errors_detail(tmp_path, monkeypatch, code):
    async def fail(*_):
        raise FmaError(code, "It died.", detail="another user's prompt")

    async with stack(tmp_path, {"a": instant()}) as server:
        monkeypatch.setattr(server.controller.routing, "acquire", fail)
        monkeypatch.setattr(server.controller.admin, "wake", fail)
        response = await server.ask("a")
        assert response.json()["error"]["message"] == "It died."
        assert response.headers["x-should-retry"] == "false"
        response = await server.http.post("/fma/v1/wake", json={"model": "a"})
        assert response.json()["error"]["message"] == "It died.\nanother user's prompt"
