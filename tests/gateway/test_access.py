import pytest

from fma_ray.errors import FmaError, http_status
from fma_ray.gateway import admin
from fma_ray.gateway.access import Access
from tests.support.stack import instant, stack

BOTH = {"FMA_API_KEY": "infer-key", "FMA_ADMIN_KEY": "admin-key\n"}


def status(check, **headers):
    headers = {"host": "127.0.0.1:8000"} | headers
    try:
        check([(k.replace("_", "-").encode(), v.encode()) for k, v in headers.items()])
    except FmaError as error:
        return http_status(error)
    return 200


@pytest.mark.parametrize(
    ("variables", "key", "inference", "administration"),
    [
        ([], "", 200, 200),
        (["FMA_API_KEY"], "", 401, 401),
        (["FMA_API_KEY"], "infer-key", 200, 200),
        (["FMA_ADMIN_KEY"], "", 200, 401),
        (BOTH, "infer-key", 200, 403),
        (BOTH, "admin-key", 200, 200),
        (BOTH, "admin-ke", 401, 401),
        (BOTH, "é", 401, 401),
    ],
)
def test_what_each_key_opens(variables, key, inference, administration):
    access = Access.from_env({name: BOTH[name] for name in variables})
    for sent in ({"authorization": f"Bearer {key}"}, {"x_api_key": key}):
        assert status(access.check_inference, **sent) == inference
        assert status(access.check_administration, **sent) == administration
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
    assert status(Access().check_administration, **headers) == expected


def test_with_a_key_our_own_page_works_behind_a_proxy_that_changes_the_host():
    check = Access.from_env(BOTH).check_administration
    sent = {"x_api_key": "admin-key", "host": "fma-serve-svc", "origin": "https://fma.example"}
    assert status(check, **sent, sec_fetch_site="same-origin") == 200
    assert status(check, **sent, sec_fetch_site="cross-site") == 403


async def test_every_route_that_tells_or_does_anything_takes_its_key(tmp_path):
    async with stack(tmp_path, {"a": instant()}, keys=BOTH) as s:
        assert (await s.http.get("/health")).status_code == 200
        for path in ("/v1/models", "/v1/models/a", "/metrics", "/v1/completions", *admin.METHODS):
            assert (await s.http.get(path)).status_code == 401
        s.http.headers["authorization"] = "Bearer infer-key"
        assert (await s.ask("a")).status_code == 200
        for path, method in admin.METHODS.items():
            assert (await s.http.request(method, path, json={"model": "a"})).status_code == 403
        s.http.headers["authorization"] = "Bearer admin-key"
        assert (await s.http.post("/fma/v1/stop", json={"model": "a"})).status_code == 200
