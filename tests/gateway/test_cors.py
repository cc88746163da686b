"""Which web pages may call the gateway."""

from contextlib import asynccontextmanager

import httpx
import pytest
import pytest_asyncio

from fma_ray.gateway.app import Gateway
from fma_ray.gateway.auth import Access
from testkit.stack import instant, stack

pytestmark = pytest.mark.asyncio(loop_scope="module")

SITE = "https://example.com"
BODY = '{"model": "a"}'
PREFLIGHT = {
    "access-control-request-method": "POST",
    "access-control-request-headers": "authorization,x-stainless-os",
}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def s(tmp_path_factory):
    async with stack(tmp_path_factory.mktemp("cors"), {"a": instant()}) as running:
        yield running


@asynccontextmanager
async def page(s, origin, keys=None, cors_origins=(), url="http://127.0.0.1:8000", insecure=False):
    access = Access.from_env(keys or {}, insecure)
    gateway = Gateway(
        s.controller.routing, s.controller.admin, s.config.names(), access, cors_origins
    )
    headers = {"origin": origin, "content-type": "text/plain"}
    try:
        transport = httpx.ASGITransport(gateway)
        yield httpx.AsyncClient(transport=transport, base_url=url, headers=headers)
    finally:
        await gateway.close()


@pytest.mark.parametrize(
    ("origin", "server"),
    [
        ("http://localhost:3000", {}),
        ("http://127.0.0.1:5173", {}),
        ("http://[::1]:3000", {}),
        ("http://tauri.localhost", {}),
        (SITE, {"cors_origins": [SITE]}),
        (SITE, {"cors_origins": ["*"]}),
        (SITE, {"keys": {"FMA_API_KEY": "k"}}),
    ],
)
async def test_an_allowed_page_may_infer_and_read_errors_but_never_administer(s, origin, server):
    async with page(s, origin, **server) as http:
        preflight = await http.options("/v1/completions", headers=PREFLIGHT)
        assert preflight.status_code == 204
        assert preflight.headers["access-control-allow-headers"] == "authorization,x-stainless-os"
        keyless = await http.post("/v1/completions", content="{")
        assert keyless.status_code == (401 if "keys" in server else 400)
        http.headers["authorization"] = "Bearer k"
        served = await http.post("/v1/completions", content=BODY)
        assert served.status_code == 200
        for reply in (preflight, keyless, served, await http.get("/v1/models")):
            assert reply.headers["access-control-allow-origin"] == origin
        exposed = served.headers["access-control-expose-headers"].split(", ")
        assert {"x-request-id", *(h for h in served.headers if h[:6] == "x-fma-")} <= {*exposed}
        for method in ("OPTIONS", "GET"):
            refused = await http.request(method, "/fma/v1/status")
            assert refused.status_code == 403
            assert "access-control-allow-origin" not in refused.headers


@pytest.mark.parametrize(
    ("origin", "server"),
    [
        (SITE, {}),
        (SITE, {"insecure": True}),
        (SITE, {"keys": {"FMA_ADMIN_KEY": "k"}}),  # Inference has no key to guard it.
        (f"{SITE}.other.example", {"cors_origins": [SITE]}),
        ("http://localhost.example.com", {}),
        ("http://127.0.0.1.example.com", {}),
        ("null", {}),
        ("http://rebound.example:8000", {"url": "http://rebound.example:8000"}),
    ],
)
async def test_any_other_page_is_refused(s, origin, server):
    async with page(s, origin, **server) as http:
        for reply in (
            await http.options("/v1/completions", headers=PREFLIGHT),
            await http.post("/completions/", content=BODY),
            await http.get("/metrics"),
        ):
            assert (reply.status_code, "cors_origins" in reply.text) == (403, True)
            assert "access-control-allow-origin" not in reply.headers


async def test_a_host_name_works_for_programs_and_for_our_own_page(s):
    own = "http://host.docker.internal:8000"
    async with page(s, own, url=own, insecure=True) as http:
        assert (await http.post("/v1/completions", content=BODY)).status_code == 200
    async with page(s, own, url=own, keys={"FMA_ADMIN_KEY": "k"}) as http:
        assert (await http.get("/ui/main.js")).status_code == 200
        reply = await http.post("/v1/completions", content=BODY, headers={"x-api-key": "k"})
        assert reply.status_code == 200
        del http.headers["origin"]
        assert (await http.post("/v1/completions", content=BODY)).status_code == 200
